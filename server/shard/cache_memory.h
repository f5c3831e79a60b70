/* Cache memory is host memory that only makes a shard faster. It counts against the budget like any
 * array, but gives way whenever a job needs the room. So its owner must look at `memory` before
 * each use, and no message may point into it. */
#pragma once

#include <sys/queue.h>

#include "kernels/device.h"
#include "server/shard/budget.h"

/* Starts zeroed. */
struct cache_memory {
    LIST_ENTRY(cache_memory) entry;
    unsigned char *memory; /* NULL until it is reserved, and again once it has given way */
    uint64_t bytes;
    uint64_t backed_bytes;
};

/* All of one shard's cache memory. */
struct cache_pool {
    struct device *host;   /* a CPU, which the memory comes from */
    struct device *device; /* the shard's, whose queued work may write to the memory */
    struct budget *budget;
    LIST_HEAD(, cache_memory) list;
};

/* Maps `bytes` of zeros, if that leaves room to spare. The cache must have no memory. */
bool cache_memory_reserve(struct cache_memory *cache, struct cache_pool *pool, uint64_t bytes,
                          struct status *status);

/* Backs the next slice with pages. Memory may be written only once it is backed. If pages are
 * short, this releases the memory and fails. */
bool cache_memory_back_slice(struct cache_memory *cache, struct cache_pool *pool,
                             struct status *status);

/* Frees the cache's memory, if it has any. */
void cache_memory_release(struct cache_memory *cache, struct cache_pool *pool);

/* Frees all of the pool's memory, and returns whether there was any. */
bool cache_pool_reclaim(struct cache_pool *pool);

/* Backs the next slice of an array that is no cache, as the `back` of its device does. The pool's
 * memory gives way if need be. */
bool cache_pool_back_array(struct cache_pool *pool, struct device *device, void *memory,
                           uint64_t bytes, uint64_t *backed_bytes, struct status *status);
