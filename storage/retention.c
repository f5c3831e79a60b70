#include "storage/retention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* How many newer checkpoints of the same trial go on from a checkpoint, along the branch that has
 * the most. `at_least[level]` counts only descendants of at least that health. */
struct descendant_counts {
    uint64_t at_least[HEALTH_LEVELS];
};

static bool is_same_experiment(const struct summary *a, const struct summary *b)
{
    return strcmp(a->experiment, b->experiment) == 0;
}

/* Returns whether two checkpoints compete for one trial's places. They must be of one history, so
 * that another run under the same name never takes a place from this one. */
static bool is_same_trial(const struct summary *a, const struct summary *b)
{
    return a->lineage->history == b->lineage->history && strcmp(a->job, b->job) == 0 &&
           strcmp(a->trial, b->trial) == 0 && is_same_experiment(a, b);
}

/* Returns whether a checkpoint is sure to stay. Another lead's newest save may look whole and yet
 * be withdrawn (see commit.c). So a checkpoint is trusted only if it is the one just saved, or if
 * its writer has saved again since. */
static bool is_confirmed(struct summaries whole, const struct summary *summary,
                         const struct summary *saved)
{
    for (const struct summary *later = summary + 1; later < whole.items + whole.count; later++)
        if (later->name.writer == summary->name.writer)
            return true;
    return summary == saved;
}

/* Returns whether a confirmed checkpoint that is at least as healthy goes on from this one. Only
 * then may this one be deleted, whatever the counts say. */
static bool is_superseded(struct summaries whole, const struct summary *summary,
                          const struct summary *saved)
{
    for (const struct summary *later = summary + 1; later < whole.items + whole.count; later++)
        if (later->health >= summary->health && history_descends(later, summary) &&
            strcmp(later->job, summary->job) == 0 && is_same_experiment(later, summary) &&
            is_confirmed(whole, later, saved))
            return true;
    return false;
}

/* Finds the index of a checkpoint's nearest stored ancestor in the same trial. */
static bool find_parent(struct summaries whole, size_t child, size_t *parent)
{
    const struct summary *summary = &whole.items[child];
    for (size_t i = child; i-- > 0;) {
        if (history_descends(summary, &whole.items[i]) && is_same_trial(summary, &whole.items[i])) {
            *parent = i;
            return true;
        }
    }
    return false;
}

/* Fills the zeroed counts. It goes from the newest to the oldest, so that a child's count is final
 * before it is passed to its parent. */
static void count_descendants(struct summaries whole, struct descendant_counts *descendants)
{
    for (size_t child = whole.count; child-- > 0;) {
        size_t parent;
        if (!find_parent(whole, child, &parent))
            continue;
        for (enum health level = 0; level < HEALTH_LEVELS; level++) {
            uint64_t count = descendants[child].at_least[level];
            if (whole.items[child].health >= level)
                count++;
            if (count > descendants[parent].at_least[level])
                descendants[parent].at_least[level] = count;
        }
    }
}

static bool has_metric(const struct summary *summary)
{
    return summary->metric && !isnan(summary->value);
}

/* Returns whether `rival` has a better value of the same metric, and is at least as healthy. */
static bool beats(const struct summary *rival, const struct summary *summary)
{
    if (!has_metric(rival) || rival->health < summary->health ||
        strcmp(rival->metric, summary->metric) != 0 ||
        rival->larger_is_better != summary->larger_is_better || !is_same_experiment(rival, summary))
        return false;
    if (rival->value != summary->value)
        return (rival->value > summary->value) == summary->larger_is_better;

    /* A tie goes to the earlier. Within a job the ids decide, since a clock can go back. */
    if (strcmp(rival->job, summary->job) != 0) {
        int by_time = strcmp(rival->time, summary->time);
        if (by_time != 0)
            return by_time < 0;
    }
    return rival < summary;
}

static bool is_among_the_best(struct retention counts, struct summaries whole,
                              const struct summary *summary)
{
    if (!has_metric(summary))
        return false;
    uint64_t better_in_experiment = 0;
    uint64_t better_in_trial = 0;
    for (const struct summary *rival = whole.items; rival < whole.items + whole.count; rival++) {
        if (!beats(rival, summary))
            continue;
        better_in_experiment++;
        if (is_same_trial(rival, summary))
            better_in_trial++;
    }
    return better_in_trial < counts.trial_best || better_in_experiment < counts.experiment_best;
}

bool retention_decide(struct retention counts, struct summaries whole, const struct summary *saved,
                      bool *deletable)
{
    struct descendant_counts *descendants = calloc(whole.count, sizeof *descendants);
    if (!descendants)
        return false;
    count_descendants(whole, descendants);
    for (size_t i = 0; i < whole.count; i++) {
        const struct summary *summary = &whole.items[i];
        bool may_be_displaced = !summary->retired && is_same_experiment(summary, saved) &&
                                summary->health <= saved->health;
        bool is_among_the_latest = descendants[i].at_least[summary->health] < counts.trial_latest;
        deletable[i] = may_be_displaced && !is_among_the_latest &&
                       is_superseded(whole, summary, saved) &&
                       !is_among_the_best(counts, whole, summary);
    }
    free(descendants);
    return true;
}
