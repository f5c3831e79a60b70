/* Decides which checkpoints may be deleted once another has been saved. It does no I/O. The rules
 * are in docs/storage.md, under "Retention". */
#pragma once

#include "storage/history.h"

/* The counts that Determined calls save_experiment_best, save_trial_best and save_trial_latest. */
struct retention {
    uint64_t experiment_best;
    uint64_t trial_best;
    uint64_t trial_latest;
};

/* Sets `deletable[i]` for each checkpoint in `whole`. Those may be of several jobs, with each job's
 * together and in order of id. `saved` points to the one that has just been saved. Returns false if
 * out of memory. */
bool retention_decide(struct retention counts, struct summaries whole, const struct summary *saved,
                      bool *deletable);
