/* A timeline: what trainers and shards do in each step, in a file of Chrome's trace format.
 *
 * A core only says what it is doing. Its owner asks before and after each poll, and notes the
 * answer here, all on one thread. Any number of timelines may append to one file. */
#pragma once

#include <stddef.h>

#include "common/frame.h"
#include "common/log.h"

enum doing_phase {
    /* A trainer's. */
    DOING_COMPUTING,
    DOING_JOINING,
    DOING_MUSTERING,
    DOING_PLANNING,
    DOING_REDUCING,
    DOING_PUSHING,
    DOING_WAITING,
    DOING_COLLECTING,
    DOING_SPREADING,
    /* A shard's. */
    DOING_GATHERING,
    DOING_MEASURING,
    DOING_VOTED,
    DOING_APPLYING,
};

/* What a core is doing for one job. */
struct doing {
    const char *job;    /* good until the next poll */
    struct stamp stamp; /* its epoch is 0 while the core has no round */
    enum doing_phase phase;
};

enum timeline_role {
    TIMELINE_TRAINER,
    TIMELINE_SHARD,
};

struct timeline;

/* For the trainer of that rank, or the shard of that index. If the file fills up or fails later,
 * the timeline says so in `log` and stops, and training goes on. */
struct timeline *timeline_open(const char *path, enum timeline_role role, uint32_t index,
                               struct log log, struct status *status);

/* Takes all that the core is doing now. The spans of any other job end here. */
void timeline_note(struct timeline *timeline, const struct doing *doings, size_t count);

/* NULL passes. */
void timeline_close(struct timeline *timeline);
