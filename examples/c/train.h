/* One trainer, from joining to leaving. Every call to Stepwell is in train.c. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct plan {
    uint32_t rank;
    uint32_t world_size; /* 0 leaves both to RANK and WORLD_SIZE */
    uint32_t steps;
    const char *transport; /* NULL for the fastest */
};

/* Prints its progress, and on failure the cause. */
bool train(const struct plan *plan);
