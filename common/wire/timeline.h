/* A timeline records what trainers and shards do in each step, in a file of Chrome's trace format.
 *
 * A core only reports its current phase. The core's owner asks for that before and after each poll,
 * and passes the answer to timeline_note(), all on one thread. Any number of timelines may append
 * to one file. */
#pragma once

#include <stddef.h>

#include "common/base/log.h"
#include "common/wire/frame.h"

enum trace_phase {
    /* A trainer's phases. */
    TRACE_COMPUTING,
    TRACE_JOINING,
    TRACE_RENDEZVOUSING,
    TRACE_PLANNING,
    TRACE_REDUCING,
    TRACE_PUSHING,
    TRACE_WAITING,
    TRACE_COLLECTING,
    TRACE_ALL_GATHERING,
    /* A shard's phases. */
    TRACE_GATHERING,
    TRACE_MEASURING,
    TRACE_VOTED,
    TRACE_APPLYING,
};

/* What a core is doing for one job. */
struct trace_state {
    const char *job;          /* valid until the next poll */
    struct round_id round_id; /* its epoch is 0 while the core has no round */
    enum trace_phase phase;
};

enum timeline_role {
    TIMELINE_TRAINER,
    TIMELINE_SHARD,
};

struct timeline;

/* Opens the timeline of the trainer whose rank is `index`, or of the shard with that index. If the
 * file fills up or fails later, the timeline says so in `log` and stops, and training goes on. */
struct timeline *timeline_open(const char *path, enum timeline_role role, uint32_t index,
                               struct log log, struct status *status);

/* Records what the core is doing now, with one state for each of its jobs. The open spans of any
 * job that is not listed end here. */
void timeline_note(struct timeline *timeline, const struct trace_state *states, size_t count);

/* Ends all open spans and frees the timeline. NULL is allowed. */
void timeline_close(struct timeline *timeline);
