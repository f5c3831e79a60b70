/* Which checkpoints may be deleted once another has been saved. It does no I/O. */
#pragma once

#include "storage/history.h"

/* The counts that Determined calls save_experiment_best, save_trial_best and save_trial_latest. */
struct retention {
    uint64_t experiment_best;
    uint64_t trial_best;
    uint64_t trial_latest;
};

/* Sets `deletable[i]` for each of `whole`, which has each job's checkpoints together and by id.
 * `saved` is one of them. False if out of memory. */
bool retention_decide(struct retention counts, struct summaries whole, const struct summary *saved,
                      bool *deletable);
