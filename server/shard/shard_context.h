/* What all of a shard's partitions share. It belongs to the shard. */
#pragma once

#include "common/model/difference.h"
#include "common/model/payload_io.h"
#include "server/shard/cache_memory.h"
#include "server/shard/shard.h"

struct shard_context {
    struct shard_setup setup;
    /* The link to the lead, which may have ended. It is NULL before the first shard_follow(), and
     * after shard_stop(). */
    struct link *lead;
    struct shard_counts counts;
    struct batch *batch; /* for building lists of device tasks; each user ends its own list */
    struct difference_codec codec;
    struct cache_pool caches;
    uint64_t now_ms; /* as of the latest poll */
};

/* Sends an ShmOffer, and returns the ticket that the peer must pass with its shared memory. */
struct ticket shard_context_send_shm_offer(const struct shard_context *context, struct link *link);

/* Puts this shard's index in a request, and sends it to the checkpoint storage. Returns the link on
 * which the answers come, which the caller must close. */
struct link *shard_context_call_storage(const struct shard_context *context,
                                        Wire__StorageRequest *request, struct status *status);
