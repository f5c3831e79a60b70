/* The lead's core: it keeps each job's membership, decides each round, and answers State calls.
 * It holds no weights; shard 0 follows it over a link like any other shard.
 *
 * It does no I/O and has no thread. Its owner hands it links, and polls it with the time, at least
 * every tenth of a second. */
#pragma once

#include "common/base/log.h"
#include "common/base/system.h"
#include "common/wire/methods.h"
#include "server/lead/job/tuner.h"
#include "server/shared/storage.h"

struct lead_setup {
    uint32_t shards;
    uint64_t lease_ms; /* a trainer that is silent for this long is put out of its job */
    bool final; /* nobody restarts its processes, and no connection breaks while both ends live */
    struct log log;
    struct entropy entropy;
    struct dialler dialler; /* calls a shard; an empty address is this process's own */
    struct storage storage;
    /* 0 for never. If either is set, a job is also saved when its last trainer leaves. */
    uint64_t save_every_steps;
    uint64_t save_every_ms;
    uint32_t max_jobs; /* 0 for the most that there can be, here and below */
    uint32_t max_tensors;
    uint32_t max_name_bytes;
    struct tuner_setup tuner;
};

enum {
    LEAD_METHODS = 14
};

/* Each of those that the lead serves. */
const struct rpc_method *lead_method(size_t index);

struct lead;

/* NULL if out of memory. */
struct lead *lead_new(const struct lead_setup *setup);
void lead_free(struct lead *lead);

/* Takes a new call of one of its methods. */
void lead_accept(struct lead *lead, struct link *link, const struct rpc_method *method);

/* A GetStatusResponse, good until the next poll; NULL if out of memory. It also has each job
 * measure its next gradient, for whoever asks again. */
struct message *lead_observe(struct lead *lead);

/* Does a bounded amount of work. While it returns true, poll again without waiting. */
bool lead_poll(struct lead *lead, uint64_t now_ms);
