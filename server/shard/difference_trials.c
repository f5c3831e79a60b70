#include "server/shard/difference_trials.h"

enum {
    /* A trial that overturns the choice may have met a hiccup, so the next comes soon. */
    LEAST_INTERVAL = 4,
    FIRST_INTERVAL = 64,
    MAX_INTERVAL = 1024,
    INTERVAL_GROWTH = 4,
};

/* Differences take processor time from the trainers too, so they must win by more than noise. */
#define WINNING_RATIO 0.9

struct difference_trials difference_trials_new(Wire__DifferenceMode mode)
{
    bool is_fixed = mode != WIRE__DIFFERENCE_MODE__DIFFERENCE_MODE_AUTO;
    return (struct difference_trials){
        .mode = mode,
        .phase = is_fixed ? DIFFERENCE_TRIAL_OVER : DIFFERENCE_TRIAL_WHOLE,
        .prefers_whole = is_fixed && mode != WIRE__DIFFERENCE_MODE__DIFFERENCE_MODE_ON,
        .interval = FIRST_INTERVAL / INTERVAL_GROWTH,
    };
}

bool difference_trials_choose(const struct difference_trials *trials)
{
    if (difference_trials_are_timing(trials))
        return trials->phase == DIFFERENCE_TRIAL_ENCODED;
    return !trials->prefers_whole;
}

void difference_trials_count(struct difference_trials *trials)
{
    if (trials->left > 0 && --trials->left == 0)
        trials->phase = DIFFERENCE_TRIAL_WHOLE;
}

void difference_trials_end(struct difference_trials *trials)
{
    if (!difference_trials_are_timing(trials))
        return;
    trials->left = trials->interval;
    trials->phase = DIFFERENCE_TRIAL_OVER;
}

void difference_trials_record(struct difference_trials *trials, uint64_t elapsed_ms, uint64_t bytes)
{
    if (!difference_trials_are_timing(trials) || bytes == 0)
        return;
    double ms_per_byte = (double)elapsed_ms / (double)bytes;
    if (trials->phase == DIFFERENCE_TRIAL_WHOLE) {
        trials->whole_ms_per_byte = ms_per_byte;
        trials->phase = DIFFERENCE_TRIAL_ENCODED;
        return;
    }
    bool prefers_whole = ms_per_byte >= WINNING_RATIO * trials->whole_ms_per_byte;
    if (prefers_whole != trials->prefers_whole)
        trials->interval = LEAST_INTERVAL;
    else if (trials->interval < MAX_INTERVAL)
        trials->interval *= INTERVAL_GROWTH;
    trials->prefers_whole = prefers_whole;
    difference_trials_end(trials);
}
