/* A shard's core. It keeps one partition of every job, and does with them as the lead says.
 *
 * The core does no I/O and has no thread. Its owner hands it links and polls it with the time, and
 * must make all of these calls on one thread. */
#pragma once

#include "common/base/log.h"
#include "common/base/system.h"
#include "common/shm/fd_passing.h"
#include "common/wire/link.h"
#include "common/wire/timeline.h"
#include "kernels/device.h"
#include "server/shard/budget.h"
#include "server/shared/storage.h"

/* Whatever these fields point to stays the owner's, and must outlive the shard. */
struct shard_setup {
    uint32_t index;
    uint32_t shards;
    const char *address;   /* where trainers reach the shard */
    const char *socket;    /* where co-located peers pass their shared memory; empty for nowhere */
    struct device *device; /* keeps and updates the state */
    struct device *host;   /* a CPU, which keeps copies of the state; it may be `device` */
    struct storage storage;
    struct log log;
    struct entropy entropy;
    struct budget *budget; /* NULL for no limit */
    uint64_t stop_ms;      /* how long a drain keeps trying to save, as in --stop-seconds */
    bool final; /* nobody will restart the lead, so a lost one is not worth waiting for */
};

/* What a shard has done since it started. The arrays are indexed by Wire__Transport. */
struct shard_counts {
    uint64_t received_bytes[4];
    uint64_t sent_bytes[4];
    uint64_t read_bytes;          /* of state that readers have been sent */
    uint64_t refused_differences; /* times that a trainer has needed whole weights in their place */
    uint64_t applying_ms;
    uint64_t held_bytes; /* the master weights and moments that the shard holds now */
};

struct shard;

/* Returns NULL if out of memory. */
struct shard *shard_new(const struct shard_setup *setup);

/* Closes every link. The network may still refer to the jobs' weights afterwards, so close the
 * network between this call and shard_free(). */
void shard_stop(struct shard *shard);

/* Stops the shard if need be, and frees it. NULL is allowed. */
void shard_free(struct shard *shard);

/* Does a bounded amount of work. While this returns true, poll again without waiting. */
bool shard_poll(struct shard *shard, uint64_t now_ms);

/* Returns whether the device is applying a decision. Nothing tells the owner when it needs more
 * work, so the owner should wait no more than a millisecond between polls. */
bool shard_is_applying(const struct shard *shard);

/* ---- The lead */

/* Takes a new Cluster.Follow call, and registers with the lead through it. */
void shard_follow(struct shard *shard, struct link *lead);

/* Returns NULL while the shard has a link to the lead, and otherwise why it lost the last one. The
 * shard keeps its partitions until the owner gives it a new link. */
const struct status *shard_lead_lost(const struct shard *shard);

/* Returns whether the shard's call to the lead has yet to get through. */
bool shard_is_calling(const struct shard *shard);

/* Asks the lead for leave to stop, which it gives once the jobs are in the checkpoint storage. */
void shard_drain(struct shard *shard, uint64_t now_ms);

/* Returns NULL until the shard may stop. After that the status is CODE_OK, or says why some job's
 * state was not saved. */
const struct status *shard_drained(const struct shard *shard);

/* ---- Trainers and readers */

/* Takes a Training.Exchange call. */
void shard_accept(struct shard *shard, struct link *link);

/* Handles shared memory that a peer has passed in answer to an ShmOffer: a trainer's region, or a
 * reader's ring. The descriptor stays the caller's. */
void shard_on_shm(struct shard *shard, const struct fd_message *passed);

/* ---- Reports */

struct shard_counts shard_get_counts(const struct shard *shard);

/* Lists the round and phase of up to `capacity` jobs, for the timeline, and returns how many. The
 * jobs' names are borrowed until the next poll. */
size_t shard_trace_states(const struct shard *shard, struct trace_state *states, size_t capacity);
