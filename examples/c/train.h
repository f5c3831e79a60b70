/* One trainer, from joining to leaving. Every call to Stepwell is in train.c. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct train_settings {
    uint32_t rank;
    uint32_t world_size; /* 0 leaves both to RANK and WORLD_SIZE */
    uint32_t steps;
    const char *transport; /* NULL for the fastest */
};

/* Trains one rank to the end. Prints its progress and, if it returns false, the cause. */
bool train(const struct train_settings *settings);
