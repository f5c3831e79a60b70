/* A copy of a job's optimizer state in host memory, as stepwell_fetch_optimizer_state() gives it.
 */
#pragma once

#include "client/core/state_tensor.h"
#include "common/model/optimizer_state.h"
#include "common/shm/shm.h"

struct optimizer_copy {
    /* A caller releases every stepwell_memory alike, so this one has the form of shared memory,
     * though no other process maps it. shm_release() frees the copy. */
    struct shm memory;
    struct message *state; /* holds the tensors' names and shapes */
    size_t count;
    struct state_tensor tensors[];
};

/* Returns a copy whose elements have yet to be written, or NULL on failure. */
struct optimizer_copy *optimizer_copy_new(const Wire__OptimizerState *state, struct status *status);
