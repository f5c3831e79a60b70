/* The lead's core: it keeps each job's membership, decides each round, and answers State calls.
 * It holds no weights; shard 0 follows it over a link like any other shard.
 *
 * It does no I/O and has no thread. Its owner hands it links, and polls it with the time, at least
 * every tenth of a second. */
#pragma once

#include "common/link.h"
#include "common/log.h"
#include "common/system.h"

struct lead_setup {
    uint32_t shards;
    uint64_t lease_ms; /* a trainer that is silent for this long is put out of its job */
    struct log log;
    struct entropy entropy;
};

enum lead_call {
    LEAD_CONTROL,
    LEAD_FOLLOW,
    LEAD_GET_STATUS,
    LEAD_LIST_TENSORS,
    LEAD_READ_TENSOR,
    LEAD_DELETE_JOB,
};

struct lead;

/* NULL if out of memory. */
struct lead *lead_new(const struct lead_setup *setup);
void lead_free(struct lead *lead);

/* Takes a new call. */
void lead_accept(struct lead *lead, struct link *link, enum lead_call call);

/* Does a bounded amount of work. While it returns true, poll again without waiting. */
bool lead_poll(struct lead *lead, uint64_t now_ms);
