/* A shard's core: it holds its share of every job, and does as the lead says.
 *
 * It does no I/O and has no thread. Its owner hands it links, and polls it with the time. */
#pragma once

#include "common/base/log.h"
#include "common/base/system.h"
#include "common/shm/fd_passing.h"
#include "common/wire/link.h"
#include "common/wire/timeline.h"
#include "kernels/device.h"
#include "server/shard/budget.h"
#include "server/shared/storage.h"

/* What these point to must outlive the shard. */
struct shard_setup {
    uint32_t index;
    uint32_t shards;
    const char *address; /* where trainers reach it */
    const char *socket;  /* where they hand over regions; empty for nowhere */
    struct device *device;
    struct device *host; /* a CPU, for snapshots; it may be `device` */
    struct storage storage;
    struct log log;
    struct entropy entropy;
    struct budget *budget;
    uint64_t stop_ms; /* as --stop-seconds */
    bool final;       /* as in lead_setup: a lead that is lost does not come back */
};

/* What a shard has done since it started. The arrays are by Transport. */
struct shard_counts {
    uint64_t received_bytes[4];
    uint64_t sent_bytes[4];
    uint64_t applying_ms;
    uint64_t held_bytes; /* now: masters and moments */
};

struct shard;

/* NULL if out of memory. */
struct shard *shard_new(const struct shard_setup *setup);

/* Asks the lead to let it go, which the lead does once the jobs are in the checkpoint storage. */
void shard_drain(struct shard *shard, uint64_t now_ms);

/* NULL until it may stop. Then CODE_OK, or else why some job's state was not saved. */
const struct status *shard_drained(const struct shard *shard);

/* Closes every link. The jobs' memory goes with shard_free(), once the network has let go. */
void shard_stop(struct shard *shard);
void shard_free(struct shard *shard);

/* Takes a new Cluster.Follow call, and enlists with the lead through it. */
void shard_follow(struct shard *shard, struct link *lead);

/* NULL while the shard has a link to the lead; otherwise why it lost the last one. It keeps its
 * parts meanwhile. */
const struct status *shard_lead_lost(const struct shard *shard);

/* Whether its call to the lead has yet to get through. */
bool shard_is_calling(const struct shard *shard);

struct shard_counts shard_count(const struct shard *shard);

/* Lists what it is doing for each job, up to `most`, and returns how many. */
size_t shard_doings(const struct shard *shard, struct trace_state *states, size_t most);

/* Takes a Training.Exchange call. */
void shard_accept(struct shard *shard, struct link *link);

/* A region has arrived. Its descriptor stays the caller's. */
void shard_offer_region(struct shard *shard, const struct fd_passing *fd_passing);

/* Does a bounded amount of work. While it returns true, poll again without waiting. */
bool shard_poll(struct shard *shard, uint64_t now_ms);
