/* A span cache keeps the weights that a partition has lately sent to readers, so that a reader's
 * next read can be of differences from those.
 *
 * The cache finds a span's elements by their checksum, and a reader sends the checksums of what it
 * holds. So neither side needs to know which step that is, or whether the reader has since edited
 * it. The cache keeps the differences too, for the other readers of the same two steps. It takes
 * about twice the size of the master weights, and the oldest entries make room for new ones. */
#pragma once

#include "server/shard/difference_trials.h"
#include "server/shard/param_store.h"
#include "server/shard/shard_context.h"

/* Starts zeroed but for `trials`. */
struct span_cache {
    struct difference_trials trials;
    struct cache_memory cache; /* an index, and then a ring of the entries' bytes */
    uint64_t set_count;        /* of the index */
    uint64_t ring_bytes;
    uint64_t written; /* bytes ever put in the ring, with those skipped at its end */
};

/* Takes the cache's memory if it has none, and if there is room. */
void span_cache_reserve(struct span_cache *cache, const struct param_store *params);

/* Keeps `values`, which is the payload of a span of a parameter. If the cache has what the checksum
 * `held` is of, it returns the difference from that, and sets `*bytes` to its size. Otherwise, or
 * if `held` is 0, it returns NULL. */
struct counted_buffer *span_cache_exchange(struct span_cache *cache, struct shard_context *context,
                                           struct byte_range values, enum dtype dtype,
                                           uint64_t held, size_t *bytes);
