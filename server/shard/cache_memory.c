#include "server/shard/cache_memory.h"

#include "kernels/batch.h"

enum {
    MAX_SPARE_BYTES = 1 << 30
};

/* gRPC's buffers cannot ask a cache to give way, so a cache must not take the last free memory. The
 * device checks that all of a mapping is free, so the mapping has a spare part that is never used.
 */
static uint64_t mapped_bytes(uint64_t bytes)
{
    return bytes + (bytes < MAX_SPARE_BYTES ? bytes : MAX_SPARE_BYTES);
}

bool cache_memory_reserve(struct cache_memory *cache, struct cache_pool *pool, uint64_t bytes,
                          struct status *status)
{
    if (!budget_spend(pool->budget, bytes, status))
        return false;
    cache->memory = pool->host->ops->map(pool->host, mapped_bytes(bytes), status);
    if (!cache->memory) {
        budget_refund(pool->budget, bytes);
        return false;
    }
    cache->bytes = bytes;
    cache->backed_bytes = 0;
    LIST_INSERT_HEAD(&pool->list, cache, entry);
    return true;
}

bool cache_memory_back_slice(struct cache_memory *cache, struct cache_pool *pool,
                             struct status *status)
{
    if (pool->host->ops->back(pool->host, cache->memory, mapped_bytes(cache->bytes),
                              &cache->backed_bytes, status))
        return true;
    cache_memory_release(cache, pool);
    return false;
}

void cache_memory_release(struct cache_memory *cache, struct cache_pool *pool)
{
    if (!cache->memory)
        return;
    struct status ignored;
    device_wait(pool->device, pool->device->ops->mark(pool->device), &ignored);
    pool->host->ops->release(pool->host, cache->memory, mapped_bytes(cache->bytes));
    budget_refund(pool->budget, cache->bytes);
    LIST_REMOVE(cache, entry);
    *cache = (struct cache_memory){0};
}

bool cache_pool_reclaim(struct cache_pool *pool)
{
    bool had_any = !LIST_EMPTY(&pool->list);
    while (!LIST_EMPTY(&pool->list))
        cache_memory_release(LIST_FIRST(&pool->list), pool);
    return had_any;
}

bool cache_pool_back_array(struct cache_pool *pool, struct device *device, void *memory,
                           uint64_t bytes, uint64_t *backed_bytes, struct status *status)
{
    struct status shortage;
    if (device->ops->back(device, memory, bytes, backed_bytes, &shortage))
        return true;
    cache_pool_reclaim(pool);
    return device->ops->back(device, memory, bytes, backed_bytes, status);
}
