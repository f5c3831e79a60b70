#include "storage/retention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* For each level of health: the most checkpoints of at least that health on one line that goes on
 * from a checkpoint, within its trial. */
struct depth {
    uint64_t by_health[HEALTH_LEVELS];
};

static bool is_same_experiment(const struct summary *a, const struct summary *b)
{
    return strcmp(a->experiment, b->experiment) == 0;
}

/* Another run of the same name never takes one of a run's places. */
static bool is_same_trial(const struct summary *a, const struct summary *b)
{
    return a->lineage->history == b->lineage->history && strcmp(a->job, b->job) == 0 &&
           strcmp(a->trial, b->trial) == 0 && is_same_experiment(a, b);
}

/* Another lead's newest save may look whole and yet be withdrawn (see storage/commit.c). So a
 * descendant counts only if it is the one just saved, or its writer has saved again since. */
static bool is_settled(struct summaries whole, const struct summary *summary,
                       const struct summary *saved)
{
    for (const struct summary *later = summary + 1; later < whole.items + whole.count; later++)
        if (later->name.writer == summary->name.writer)
            return true;
    return summary == saved;
}

static bool is_superseded(struct summaries whole, const struct summary *summary,
                          const struct summary *saved)
{
    for (const struct summary *later = summary + 1; later < whole.items + whole.count; later++)
        if (later->health >= summary->health && history_descends(later, summary) &&
            strcmp(later->job, summary->job) == 0 && is_same_experiment(later, summary) &&
            is_settled(whole, later, saved))
            return true;
    return false;
}

static void find_depths(struct summaries whole, struct depth *depths)
{
    for (size_t child = whole.count; child-- > 0;) {
        const struct summary *summary = &whole.items[child];
        size_t parent = child;
        bool found = false;
        while (!found && parent-- > 0)
            found = history_descends(summary, &whole.items[parent]) &&
                    is_same_trial(summary, &whole.items[parent]);
        for (enum health level = 0; found && level < HEALTH_LEVELS; level++) {
            uint64_t depth = depths[child].by_health[level] + (summary->health >= level);
            if (depth > depths[parent].by_health[level])
                depths[parent].by_health[level] = depth;
        }
    }
}

static bool is_ranked(const struct summary *summary)
{
    return summary->metric && !isnan(summary->value);
}

/* A tie goes to the earlier. Within a job the ids tell which that is, even if a clock went back. */
static bool beats(const struct summary *rival, const struct summary *summary)
{
    if (!is_ranked(rival) || rival->health < summary->health ||
        strcmp(rival->metric, summary->metric) != 0 ||
        rival->larger_is_better != summary->larger_is_better || !is_same_experiment(rival, summary))
        return false;
    if (rival->value != summary->value)
        return (rival->value > summary->value) == summary->larger_is_better;
    int order = strcmp(rival->job, summary->job) == 0 ? 0 : strcmp(rival->time, summary->time);
    return order ? order < 0 : rival < summary;
}

static bool is_among_the_best(struct retention counts, struct summaries whole,
                              const struct summary *summary)
{
    if (!is_ranked(summary))
        return false;
    struct retention ahead = {0};
    for (const struct summary *rival = whole.items; rival < whole.items + whole.count; rival++) {
        if (beats(rival, summary)) {
            ahead.experiment_best++;
            ahead.trial_best += is_same_trial(rival, summary);
        }
    }
    return ahead.trial_best < counts.trial_best || ahead.experiment_best < counts.experiment_best;
}

bool retention_decide(struct retention counts, struct summaries whole, const struct summary *saved,
                      bool *deletable)
{
    struct depth *depths = calloc(whole.count, sizeof *depths);
    if (!depths)
        return false;
    find_depths(whole, depths);
    for (size_t i = 0; i < whole.count; i++) {
        const struct summary *summary = &whole.items[i];
        deletable[i] = !summary->retired && is_same_experiment(summary, saved) &&
                       summary->health <= saved->health &&
                       depths[i].by_health[summary->health] >= counts.trial_latest &&
                       is_superseded(whole, summary, saved) &&
                       !is_among_the_best(counts, whole, summary);
    }
    free(depths);
    return true;
}
