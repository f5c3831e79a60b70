/* Finds out whether differences are faster than whole weights, by timing a transfer of each kind.
 * That takes in all that matters: the link, both ends' processors, and how well the weights
 * compress. A job's first two transfers are such a *trial*, and later trials grow rarer for as long
 * as they agree. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "stepwell/v1/training.pb-c.h"

enum difference_trial_phase {
    DIFFERENCE_TRIAL_WHOLE,   /* the next transfer is whole, and is timed */
    DIFFERENCE_TRIAL_ENCODED, /* the next transfer is of differences, and is timed */
    DIFFERENCE_TRIAL_OVER,
};

struct difference_trials {
    Wire__DifferenceMode mode; /* there are trials only in AUTO */
    enum difference_trial_phase phase;
    double whole_ms_per_byte;
    bool prefers_whole;
    uint32_t interval; /* transfers between the last trial and the next */
    uint32_t left;     /* of those */
};

struct difference_trials difference_trials_new(Wire__DifferenceMode mode);

/* Returns whether the next transfer should be of differences. */
bool difference_trials_choose(const struct difference_trials *trials);

/* Returns whether the next transfer should be timed. */
static inline bool difference_trials_are_timing(const struct difference_trials *trials)
{
    return trials->phase != DIFFERENCE_TRIAL_OVER;
}

/* Counts a transfer that is about to begin, and so may begin a trial. */
void difference_trials_count(struct difference_trials *trials);

/* Ends any trial that is under way, and keeps the last choice until the next. */
void difference_trials_end(struct difference_trials *trials);

/* Takes the time of a trial's transfer, of weights that take `bytes` when whole. With no bytes, or
 * outside a trial, it does nothing. */
void difference_trials_record(struct difference_trials *trials, uint64_t elapsed_ms,
                              uint64_t bytes);
