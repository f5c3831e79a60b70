/* A timeline: what trainers and shards do in each step, in a file of Chrome's trace format.
 *
 * A core only says what it is doing. Its owner asks before and after each poll, and notes the
 * answer here, all on one thread. Any number of timelines may append to one file. */
#pragma once

#include <stddef.h>

#include "common/base/log.h"
#include "common/wire/frame.h"

enum trace_phase {
    /* A trainer's. */
    TRACE_COMPUTING,
    TRACE_JOINING,
    TRACE_RENDEZVOUSING,
    TRACE_PLANNING,
    TRACE_REDUCING,
    TRACE_PUSHING,
    TRACE_WAITING,
    TRACE_COLLECTING,
    TRACE_ALL_GATHERING,
    /* A shard's. */
    TRACE_GATHERING,
    TRACE_MEASURING,
    TRACE_VOTED,
    TRACE_APPLYING,
};

/* What a core is doing for one job. */
struct trace_state {
    const char *job;          /* good until the next poll */
    struct round_id round_id; /* its epoch is 0 while the core has no round */
    enum trace_phase phase;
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
void timeline_note(struct timeline *timeline, const struct trace_state *states, size_t count);

/* NULL passes. */
void timeline_close(struct timeline *timeline);
