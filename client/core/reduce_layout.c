#include "client/core/reduce_layout.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/bits.h"

enum {
    ALIGNMENT_BYTES = 128
};

#define NO_MEMBER UINT32_MAX

void reduce_layout_free(struct reduce_layout *layout)
{
    for (uint32_t shard = 0; shard < layout->shard_count; shard++) {
        free(layout->shards[shard].carriers);
        free(layout->shards[shard].carried);
        free(layout->shards[shard].entry_indices);
    }
    free(layout->shards);
    free(layout->entries);
    free(layout->first_entries);
}

/* Allocates the lists. Each has a spare element, because calloc() may return NULL for none. */
static bool allocate(struct reduce_layout *layout)
{
    const struct exchange *exchange = layout->exchange;
    layout->shards = calloc(exchange->shard_count, sizeof *layout->shards);
    if (!layout->shards)
        return false;
    layout->shard_count = exchange->shard_count;
    size_t range_count = 0;
    for (uint32_t i = 0; i < layout->shard_count; i++) {
        const struct shard_layout *shard_layout = &exchange->layouts[i];
        struct shard_carriers *shard = &layout->shards[i];
        shard->carriers = calloc(shard_layout->bucket_count + 1, sizeof *shard->carriers);
        shard->carried = calloc(bits_bytes(shard_layout->bucket_count) + 1, 1);
        shard->entry_indices = calloc(shard_layout->range_count + 1, sizeof *shard->entry_indices);
        if (!shard->carriers || !shard->carried || !shard->entry_indices)
            return false;
        range_count += shard_layout->range_count;
    }
    layout->entries = calloc(range_count + 1, sizeof *layout->entries);
    layout->first_entries = calloc(layout->size + 1, sizeof *layout->first_entries);
    return layout->entries && layout->first_entries;
}

/* Returns the member that carries the fewest buckets, or NO_MEMBER if none has fewer than `limit`.
 * If `gpu` is not NULL, only the members on that GPU count. */
static uint32_t find_least_loaded(const struct reduce_layout_setup *setup, const size_t *counts,
                                  const char *gpu, size_t limit)
{
    uint32_t least = NO_MEMBER;
    for (uint32_t member = 0; member < setup->size; member++) {
        if (counts[member] >= limit)
            continue;
        if (!gpu || (*gpu && strcmp(gpu, setup->member_gpus[member]) == 0)) {
            least = member;
            limit = counts[member];
        }
    }
    return least;
}

static void choose_carriers(struct reduce_layout *layout, const struct reduce_layout_setup *setup)
{
    const struct shard_layout *shard_layouts = layout->exchange->layouts;
    size_t total = 0;
    for (uint32_t shard = 0; shard < layout->shard_count; shard++)
        total += shard_layouts[shard].bucket_count;
    size_t counts[MAX_TRAINERS] = {0};

    /* First, members take the buckets of the shards on their own GPUs, up to an even portion. */
    for (uint32_t shard = 0; shard < layout->shard_count; shard++) {
        uint32_t *carriers = layout->shards[shard].carriers;
        for (size_t bucket = 0; bucket < shard_layouts[shard].bucket_count; bucket++) {
            carriers[bucket] =
                find_least_loaded(setup, counts, setup->shard_gpus[shard], total / setup->size);
            if (carriers[bucket] != NO_MEMBER)
                counts[carriers[bucket]]++;
        }
    }

    /* Then each bucket that is left goes to the member that has the fewest. */
    for (uint32_t shard = 0; shard < layout->shard_count; shard++) {
        uint32_t *carriers = layout->shards[shard].carriers;
        for (size_t bucket = 0; bucket < shard_layouts[shard].bucket_count; bucket++) {
            if (carriers[bucket] == NO_MEMBER) {
                carriers[bucket] = find_least_loaded(setup, counts, NULL, SIZE_MAX);
                counts[carriers[bucket]]++;
            }
            if (carriers[bucket] == setup->index)
                bits_add(layout->shards[shard].carried, bucket);
        }
    }
}

/* Lists the ranges in each member's segment. Buffers have no entries, as they bypass the team. */
static void list_entries(struct reduce_layout *layout)
{
    const struct exchange *exchange = layout->exchange;
    size_t count = 0;
    for (uint32_t member = 0; member < layout->size; member++) {
        for (uint32_t i = 0; i < layout->shard_count; i++) {
            const struct shard_layout *shard_layout = &exchange->layouts[i];
            struct shard_carriers *shard = &layout->shards[i];
            for (size_t j = 0; j < shard_layout->range_count; j++) {
                const struct tensor_range *range = &shard_layout->ranges[j];
                if (shard->carriers[range->bucket] != member || exchange_is_buffer(exchange, range))
                    continue;
                shard->entry_indices[j] = count;
                layout->entries[count++].range = range;
            }
        }
        layout->first_entries[member + 1] = count;
    }
}

bool reduce_layout_make(struct reduce_layout *layout, const struct reduce_layout_setup *setup,
                        struct status *status)
{
    *layout = (struct reduce_layout){.exchange = setup->exchange, .size = setup->size};
    if (!allocate(layout))
        return fail_memory(status);
    choose_carriers(layout, setup);
    list_entries(layout);
    return true;
}

void reduce_layout_arrange(struct reduce_layout *layout, const uint8_t *present, enum dtype dtype)
{
    layout->segment_bytes = 0;
    for (uint32_t member = 0; member < layout->size; member++) {
        uint64_t offset = 0;
        for (size_t i = layout->first_entries[member]; i < layout->first_entries[member + 1]; i++) {
            struct segment_entry *entry = &layout->entries[i];
            uint32_t tensor = entry->range->tensor;
            entry->offset = offset;
            entry->dtype = tensor_dtype(layout->exchange->model->tensors[tensor], dtype);
            entry->bytes =
                bits_has(present, tensor) ? entry->range->count * dtype_bytes(entry->dtype) : 0;
            offset += (entry->bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
        }
        if (layout->segment_bytes < offset)
            layout->segment_bytes = offset;
    }
}

const struct segment_entry *reduce_layout_find(const struct reduce_layout *layout, uint32_t shard,
                                               const struct tensor_range *range)
{
    ptrdiff_t range_index = range - layout->exchange->layouts[shard].ranges;
    return &layout->entries[layout->shards[shard].entry_indices[range_index]];
}
