#include "server/shard/span_cache.h"

#include <string.h>

#include "common/base/checksum.h"

enum {
    /* That is room for a step in float32 and its differences, or for three such in 16 bits. */
    RING_MODELS = 2,
    /* A key has one set of the index, in which it may take any of this many places. There is a set
     * for each of the shard's ranges, and so one at least for each span. A span has an entry for
     * each step in the ring, and one for each difference. */
    SET_ENTRIES = 16,
};

struct span_entry {
    uint64_t key;
    uint64_t position; /* the value of `written` at which its bytes begin */
    uint64_t bytes;    /* 0 for a place that has never been used */
};

static uint64_t index_bytes(const struct span_cache *cache)
{
    return cache->set_count * SET_ENTRIES * sizeof(struct span_entry);
}

/* Takes the cache's memory if it has none, and if there is room. */
static void reserve(struct span_cache *cache, const struct param_store *params)
{
    if (cache->cache.memory || params->master_bytes == 0)
        return;
    cache->set_count = params->layout.range_count + 1;
    /* An entry is never split, so up to a span may go unused each time that the ring wraps. */
    uint64_t span_bytes = params->master_bytes < FUSION_BYTES ? params->master_bytes : FUSION_BYTES;
    cache->ring_bytes = RING_MODELS * (params->master_bytes + span_bytes);
    cache->written = 0;
    struct status ignored;
    cache_memory_reserve(&cache->cache, params->caches, index_bytes(cache) + cache->ring_bytes,
                         &ignored);
}

static struct span_entry *find_set(const struct span_cache *cache, uint64_t key)
{
    return (struct span_entry *)(void *)cache->cache.memory + key % cache->set_count * SET_ENTRIES;
}

static unsigned char *ring_at(const struct span_cache *cache, uint64_t position)
{
    return cache->cache.memory + index_bytes(cache) + position % cache->ring_bytes;
}

/* Returns the bytes of an entry, which last until the next insert(). They are NULL if there is no
 * such entry. */
static struct byte_range find(const struct span_cache *cache, uint64_t key)
{
    if (!cache->cache.memory || cache->written == 0)
        return (struct byte_range){0};
    const struct span_entry *set = find_set(cache, key);
    for (const struct span_entry *entry = set; entry < set + SET_ENTRIES; entry++)
        if (entry->key == key && entry->bytes > 0 &&
            cache->written - entry->position <= cache->ring_bytes)
            return (struct byte_range){ring_at(cache, entry->position), entry->bytes};
    return (struct byte_range){0};
}

static void insert(struct span_cache *cache, struct cache_pool *pool, uint64_t key,
                   struct byte_range value)
{
    if (!cache->cache.memory || value.bytes > cache->ring_bytes)
        return;
    uint64_t position = cache->written;
    uint64_t room = cache->ring_bytes - position % cache->ring_bytes;
    if (value.bytes > room)
        position += room;
    /* The ring is given pages as it fills, so a single read takes only what it needs. */
    uint64_t used = index_bytes(cache) + position % cache->ring_bytes + value.bytes;
    struct status ignored;
    while (cache->cache.backed_bytes < used)
        if (!cache_memory_back_slice(&cache->cache, pool, &ignored))
            return;
    memcpy(ring_at(cache, position), value.data, value.bytes);
    cache->written = position + value.bytes;

    struct span_entry *set = find_set(cache, key);
    struct span_entry *oldest = set;
    for (struct span_entry *entry = set; entry < set + SET_ENTRIES; entry++)
        if (entry->position + entry->bytes < oldest->position + oldest->bytes)
            oldest = entry;
    *oldest = (struct span_entry){key, position, value.bytes};
}

/* Returns the difference to `values` from what has the checksum `held`, or NULL. */
static struct counted_buffer *find_difference(struct span_cache *cache,
                                              struct shard_context *context,
                                              struct byte_range values, bool is_unchanged,
                                              enum dtype dtype, uint64_t held, size_t *bytes)
{
    /* A base with the same checksum by chance is caught by the reader. New values with the same key
     * would not be, so this key takes the stronger checksum. */
    uint64_t key = XXH3_64bits_withSeed(values.data, values.bytes, held);
    struct byte_range known = find(cache, key);
    struct byte_range base = is_unchanged ? values : find(cache, held);
    if (!known.data && base.bytes != values.bytes)
        return NULL;
    struct counted_buffer *buffer =
        counted_buffer_new(known.data ? known.bytes : difference_bound(values.bytes));
    if (!buffer)
        return NULL;
    if (known.data) {
        *bytes = known.bytes;
        memcpy(buffer->bytes, known.data, known.bytes);
        return buffer;
    }
    *bytes = difference_encode(&context->codec, buffer->bytes, base.data, values.data, values.bytes,
                               dtype_bytes(dtype));
    if (*bytes == 0) {
        refcount_release(&buffer->refcount);
        return NULL;
    }
    insert(cache, &context->caches, key, (struct byte_range){buffer->bytes, *bytes});
    return buffer;
}

/* ---- Reads */

/* Returns the host of a link's peer, or NULL if there is no room for another. */
static struct reader_host *find_host(struct span_cache *cache, const struct link *link)
{
    const char *port = strrchr(link->peer, ':');
    uint64_t key = XXH3_64bits(link->peer, port ? (size_t)(port - link->peer) : 0);
    for (size_t i = 0; i < cache->host_count; i++)
        if (cache->hosts[i].key == key)
            return &cache->hosts[i];
    if (cache->host_count == MAX_READER_HOSTS)
        return NULL;
    struct reader_host *host = &cache->hosts[cache->host_count++];
    *host = (struct reader_host){.key = key, .trials = difference_trials_new(cache->mode)};
    return host;
}

static bool uses_cache(const struct reader_host *host)
{
    return !host->trials.prefers_whole || difference_trials_are_timing(&host->trials);
}

static bool is_used_by_any(const struct span_cache *cache)
{
    for (size_t i = 0; i < cache->host_count; i++)
        if (uses_cache(&cache->hosts[i]))
            return true;
    return cache->host_count == MAX_READER_HOSTS;
}

void span_read_begin(struct span_read *read, struct span_cache *cache,
                     const struct param_store *params, const struct link *link,
                     const Wire__Fetch *fetch, uint64_t now_ms)
{
    struct reader_host *host = find_host(cache, link);
    if (host)
        difference_trials_count(&host->trials);
    if (host && !uses_cache(host)) {
        if (!is_used_by_any(cache))
            cache_memory_release(&cache->cache, params->caches);
        return;
    }
    *read = (struct span_read){.held = fetch->held,
                               .held_count = fetch->n_held,
                               .sends_differences = !host || !host->trials.prefers_whole};
    /* One read of a host at a time makes its trial, and its other readers go on as before. */
    if (host && difference_trials_are_timing(&host->trials) && !host->has_timed_read) {
        host->has_timed_read = true;
        read->timed = host;
        read->began_ms = now_ms;
        read->sends_differences = difference_trials_choose(&host->trials);
    }
    reserve(cache, params);
}

uint64_t span_read_next(struct span_read *read)
{
    if (read->held_count == 0)
        return 0;
    read->held_count--;
    return *read->held++;
}

struct counted_buffer *span_read_exchange(struct span_read *read, struct span_cache *cache,
                                          struct shard_context *context, struct byte_range values,
                                          enum dtype dtype, uint64_t held, size_t *bytes)
{
    uint64_t checksum;
    struct status ignored;
    if (!device_checksums(context->setup.host, &values, 1, &checksum, &ignored))
        return NULL;
    struct counted_buffer *difference = NULL;
    if (read->sends_differences)
        difference = find_difference(cache, context, values, held == checksum, dtype, held, bytes);
    if (!find(cache, checksum).data)
        insert(cache, &context->caches, checksum, values);
    read->whole_bytes += values.bytes;
    read->encoded_bytes += difference ? values.bytes : 0;
    return difference;
}

void span_read_end(struct span_read *read, bool is_complete, uint64_t now_ms)
{
    /* A read that lacked most of its bases says nothing of how fast differences are. */
    bool lacked_bases = read->sends_differences && 2 * read->encoded_bytes <= read->whole_bytes;
    if (read->timed && is_complete && !lacked_bases)
        difference_trials_record(&read->timed->trials, now_ms - read->began_ms, read->whole_bytes);
    if (read->timed)
        read->timed->has_timed_read = false;
    *read = (struct span_read){0};
}
