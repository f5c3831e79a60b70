/* The lead's core, which is the cluster's coordinator. It keeps each job's membership, decides each
 * round, and answers State calls. It holds no weights: shard 0, in the same process, registers over
 * a link like any other shard.
 *
 * The core does no I/O and has no thread. Its owner hands it links, and polls it with the time, at
 * least every tenth of a second.
 *
 * job/ holds a job's members and rounds (start at job/job.h), state/ pins, saves and loads its
 * state, and rpc/ handles the calls. */
#pragma once

#include "common/base/log.h"
#include "common/base/system.h"
#include "common/wire/methods.h"
#include "server/lead/job/tuner.h"
#include "server/shared/storage.h"

struct lead_setup {
    uint32_t shards;
    uint64_t lease_ms; /* a trainer that is silent for this long is removed from its job */
    /* The cluster belongs to one program on one machine. So nobody restarts its processes, and no
     * connection breaks while both ends live. */
    bool final;
    struct log log;
    struct entropy entropy;
    struct dialler dialler; /* calls a shard; an empty address is this process's own */
    struct storage storage;
    /* 0 for never. If either is set, a job is also saved when its last trainer leaves. */
    uint64_t save_every_steps;
    uint64_t save_every_ms;
    /* For each of these three, 0 means the built-in limit. */
    uint32_t max_jobs;
    uint32_t max_tensors;
    uint32_t max_name_bytes;
    struct tuner_setup tuner;
    Wire__DifferenceMode difference_mode;
};

enum {
    LEAD_METHODS = 14
};

/* Returns one of the methods that the lead serves. `index` is below LEAD_METHODS. */
const struct rpc_method *lead_method(size_t index);

struct lead;

/* Returns NULL if out of memory. */
struct lead *lead_new(const struct lead_setup *setup);
void lead_free(struct lead *lead);

/* Takes a new call of one of the lead's methods. */
void lead_accept(struct lead *lead, struct link *link, const struct rpc_method *method);

/* Returns a GetStatusResponse that is valid until the next poll, or NULL if out of memory. It also
 * has each job measure its next gradient, so that the next observation has a fresh norm. */
struct message *lead_observe(struct lead *lead);

/* Does a bounded amount of work. While it returns true, poll again without waiting. */
bool lead_poll(struct lead *lead, uint64_t now_ms);
