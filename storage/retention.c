#include "storage/retention.h"

#include <math.h>
#include <string.h>

static bool is_ranked(const struct candidate *candidate)
{
    return candidate->metric && !isnan(candidate->value);
}

/* Both are in one array, so their addresses tell which is the earlier. */
static bool beats(const struct candidate *rival, const struct candidate *candidate)
{
    if (!is_ranked(rival) || strcmp(rival->metric, candidate->metric) != 0 ||
        rival->larger_is_better != candidate->larger_is_better)
        return false;
    if (rival->value == candidate->value)
        return rival < candidate;
    return (rival->value > candidate->value) == candidate->larger_is_better;
}

void retention_apply_rule(struct retention counts, struct candidate *candidates, size_t count)
{
    for (struct candidate *candidate = candidates; candidate < candidates + count; candidate++) {
        bool ranked = is_ranked(candidate);
        struct retention ahead = {0};
        for (const struct candidate *rival = candidates; rival < candidates + count; rival++) {
            bool same_trial = strcmp(rival->trial, candidate->trial) == 0;
            bool better = ranked && beats(rival, candidate);
            /* A job that starts afresh has the name, and so the trial, of the one that was deleted.
             */
            bool bygone = rival->retired && !candidate->retired;
            ahead.experiment_best += better;
            ahead.trial_best += same_trial && better && !bygone;
            ahead.trial_latest += same_trial && rival > candidate;
        }
        candidate->keep = ahead.trial_latest < counts.trial_latest ||
                          (ranked && (ahead.trial_best < counts.trial_best ||
                                      ahead.experiment_best < counts.experiment_best));
    }
}

void retention_spare(struct candidate *candidates, size_t count)
{
    bool any_kept = false;
    for (size_t i = 0; i < count; i++) {
        size_t later = i + 1;
        while (later < count && strcmp(candidates[later].job, candidates[i].job) != 0)
            later++;
        candidates[i].keep |= later == count && !candidates[i].retired;
        any_kept |= candidates[i].keep;
    }
    if (count > 0 && !any_kept)
        candidates[count - 1].keep = true;
}
