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

enum {
    /* Readers on any further hosts get differences without a trial. */
    MAX_READER_HOSTS = 256
};

/* Readers' links may differ in speed, so each of their hosts has trials of its own. */
struct reader_host {
    uint64_t key; /* a hash of its address */
    struct difference_trials trials;
    bool has_timed_read;
};

/* Starts zeroed but for `mode`. */
struct span_cache {
    Wire__DifferenceMode mode;
    struct reader_host hosts[MAX_READER_HOSTS];
    size_t host_count;

    struct cache_memory cache; /* an index, and then a ring of the entries' bytes */
    uint64_t set_count;        /* of the index */
    uint64_t ring_bytes;
    uint64_t written; /* bytes ever put in the ring, with those skipped at its end */
};

/* One read's use of the cache. It starts zeroed, which is a read that makes no use of it. */
struct span_read {
    const uint64_t *held; /* as in Fetch, from the next span on */
    size_t held_count;
    bool sends_differences; /* otherwise its spans are only kept, for the next read */

    struct reader_host *timed; /* whose trial the read is; NULL if it is none */
    uint64_t began_ms;
    uint64_t whole_bytes;   /* of the spans that it has given the cache */
    uint64_t encoded_bytes; /* how many of those bytes have gone as differences */
};

/* Begins a read whose Fetch says what the reader holds. The Fetch must outlive the read. */
void span_read_begin(struct span_read *read, struct span_cache *cache,
                     const struct param_store *params, const struct link *link,
                     const Wire__Fetch *fetch, uint64_t now_ms);

/* Moves on to the read's next span. Returns the reader's checksum for it, or 0 if the cache has no
 * part in that span. */
uint64_t span_read_next(struct span_read *read);

/* Keeps `values`, which is the payload of a span for which that checksum was `held`. Returns their
 * difference from what the reader holds, and sets `*bytes` to its size, or else returns NULL. */
struct counted_buffer *span_read_exchange(struct span_read *read, struct span_cache *cache,
                                          struct shard_context *context, struct byte_range values,
                                          enum dtype dtype, uint64_t held, size_t *bytes);

/* Ends the read's use of the cache. A timed read is complete once the reader has hung up after the
 * last span, since the network's buffers can hold much of it. */
void span_read_end(struct span_read *read, bool is_complete, uint64_t now_ms);
