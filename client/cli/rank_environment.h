/* Makes the environment of one rank: this program's own, and the variables that torchrun sets. */
#pragma once

#include <stdint.h>

struct rank_variables {
    uint32_t rank;
    uint32_t world_size;
    uint32_t restarts;
    uint32_t max_restarts;
    uint32_t threads;     /* for OMP_NUM_THREADS, unless the user has set that */
    uint16_t master_port; /* 0 leaves MASTER_ADDR and MASTER_PORT unset */
    uint64_t run;         /* for STEPWELL_RUN_ID, unless the user has set that */
};

/* Returns a list for exec, which the caller frees with one free(), or NULL if out of memory. */
char **rank_environment(const struct rank_variables *variables);
