/* How a job's checkpoints are related, and which one a resume takes. It does no I/O. The rules are
 * in docs/checkpoints.md. */
#pragma once

#include "common/model/lineage.h"
#include "storage/layout.h"

/* A checkpoint displaces only those that are no healthier than itself. */
enum health {
    HEALTH_NONFINITE,
    HEALTH_SKIPPING,
    HEALTH_SOUND,
    HEALTH_LEVELS,
};

/* What the rules need to know of a checkpoint whose manifest could be read. */
struct summary {
    struct checkpoint_name name; /* of its folder */
    uint64_t written_id; /* that it was saved under, if it has been renamed since; otherwise 0 */
    const Wire__Lineage *lineage;
    uint64_t step;
    enum health health;
    bool retired;

    /* For retention. */
    const char *job;
    const char *experiment;
    const char *trial;
    const char *time;
    const char *metric; /* its name, or NULL for none */
    double value;
    bool larger_is_better;
};

/* One job's checkpoints, by id. */
struct summaries {
    const struct summary *items;
    size_t count;
};

/* Whether the checkpoint goes on from the one with this name, if that is of its history. Those of
 * version 1 count as one line here. */
bool history_includes(const struct summary *summary, struct checkpoint_name name);

/* Whether `later`'s state goes on from `earlier`'s. */
bool history_descends(const struct summary *later, const struct summary *earlier);

/* Whether none of the others goes on from it. */
bool history_ends_at(struct summaries all, const struct summary *summary);

/* What a resume starts from. Both are as in StorageRequest, and are NULL or have an id of 0 for
 * none. */
struct resume {
    const Wire__Lineage *own;
    struct checkpoint_name after;
};

/* The checkpoint to try next; NULL if there is none. It ignores history_find_unrelated(). */
const struct summary *history_choose(struct summaries all, struct resume resume);

/* A checkpoint of another history than the first choice's, which no restore has decided against;
 * NULL if there is none. A resume is refused while there is one. */
const struct summary *history_find_unrelated(struct summaries all);

/* The best of the branches in `chosen`'s history that it does not go on from; NULL if none. */
const struct summary *history_find_other_branch(struct summaries all, const struct summary *chosen);

/* The newest checkpoint that someone else has saved since `saved`'s parent; NULL if none. */
const struct summary *history_find_rival(struct summaries all, const struct summary *saved);
