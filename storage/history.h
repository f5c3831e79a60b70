/* Works out how a job's checkpoints are related, and which one a resume takes. It does no I/O. The
 * rules are in docs/checkpoints.md, under "Histories". */
#pragma once

#include "common/model/lineage.h"
#include "storage/layout.h"

/* How fit a state is to go on from, worst first. Under retention, a checkpoint displaces only
 * checkpoints that are no healthier than itself. */
enum health {
    HEALTH_NONFINITE,
    HEALTH_SKIPPING, /* its last step was skipped */
    HEALTH_SOUND,
    HEALTH_LEVELS,
};

/* What the rules need to know of a checkpoint whose manifest could be read. It owns nothing that it
 * points to. */
struct summary {
    struct checkpoint_name name; /* of its folder */
    uint64_t written_id;         /* its id when it was saved, if it has been renamed; otherwise 0 */
    const Wire__Lineage *lineage;
    uint64_t step;
    enum health health;
    bool retired;

    /* Only retention uses the rest. */
    const char *job;
    const char *experiment;
    const char *trial;
    const char *time;
    const char *metric; /* the name of the first metric, or NULL if there is none */
    double value;       /* of that metric */
    bool larger_is_better;
};

/* One job's checkpoints, in order of id. Where a function below takes a summary beside these, the
 * summary must point into `items` unless the function says otherwise. */
struct summaries {
    const struct summary *items;
    size_t count;
};

/* Returns whether the checkpoint goes on from the one with this name, supposing that both are of
 * one history. Here all checkpoints of version 1 count as one line. */
bool history_includes(const struct summary *summary, struct checkpoint_name name);

/* Returns whether `later`'s state is known to go on from `earlier`'s. */
bool history_descends(const struct summary *later, const struct summary *earlier);

/* Returns whether the checkpoint ends a branch: no other goes on from it. */
bool history_ends_at(struct summaries all, const struct summary *summary);

/* What constrains a resume, from the fields `lineage` and `after` of a StorageRequest. */
struct resume {
    /* The state that the lead has lost, whose own checkpoints come before any others; or NULL. */
    const Wire__Lineage *own;
    /* A checkpoint that proved damaged, so that only those ranked below it are left; or id 0. */
    struct checkpoint_name after;
};

/* Returns the checkpoint to try next, or NULL if there is none. It chooses even among unrelated
 * histories, so a caller that must refuse those asks history_find_unrelated() first. */
const struct summary *history_choose(struct summaries all, struct resume resume);

/* Returns a checkpoint that is of another history than the first choice, and that no restore has
 * decided against; or NULL. A resume is refused while there is such a checkpoint. */
const struct summary *history_find_unrelated(struct summaries all);

/* Returns the best checkpoint of `chosen`'s history that is on another branch, or NULL. */
const struct summary *history_find_other_branch(struct summaries all, const struct summary *chosen);

/* Returns the newest checkpoint that another writer has saved since `saved`'s parent, or NULL.
 * `saved` need not point into `all`. */
const struct summary *history_find_rival(struct summaries all, const struct summary *saved);
