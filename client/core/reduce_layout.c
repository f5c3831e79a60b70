#include "client/core/reduce_layout.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/bits.h"

enum {
    ALIGNMENT_BYTES = 128
};

#define NOBODY UINT32_MAX

void reduce_layout_free(struct reduce_layout *reduce_layout)
{
    for (uint32_t shard = 0; shard < reduce_layout->shard_plan_count; shard++) {
        free(reduce_layout->shards[shard].carriers);
        free(reduce_layout->shards[shard].carried);
        free(reduce_layout->shards[shard].loads);
    }
    free(reduce_layout->shards);
    free(reduce_layout->loads);
    free(reduce_layout->starts);
}

static bool allocate(struct reduce_layout *reduce_layout)
{
    const struct exchange *exchange = reduce_layout->exchange;
    size_t ranges = 0;
    reduce_layout->shards = calloc(exchange->shard_count, sizeof *reduce_layout->shards);
    if (!reduce_layout->shards)
        return false;
    for (reduce_layout->shard_plan_count = 0;
         reduce_layout->shard_plan_count < exchange->shard_count;) {
        const struct shard_layout *layout = &exchange->layouts[reduce_layout->shard_plan_count];
        struct reduce_shard *shard_plan = &reduce_layout->shards[reduce_layout->shard_plan_count++];
        shard_plan->carriers = calloc(layout->bucket_count + 1, sizeof *shard_plan->carriers);
        shard_plan->carried = calloc(bits_bytes(layout->bucket_count) + 1, 1);
        shard_plan->loads = calloc(layout->range_count + 1, sizeof *shard_plan->loads);
        if (!shard_plan->carriers || !shard_plan->carried || !shard_plan->loads)
            return false;
        ranges += layout->range_count;
    }
    reduce_layout->loads = calloc(ranges + 1, sizeof *reduce_layout->loads);
    reduce_layout->starts = calloc(reduce_layout->size + 1, sizeof *reduce_layout->starts);
    return reduce_layout->loads && reduce_layout->starts;
}

/* The member with the fewest buckets and fewer than `limit`, among those on `gpu` if it is given.
 */
static uint32_t least_loaded(const struct reduce_layout_setup *setup, const size_t *counts,
                             const char *gpu, size_t limit)
{
    uint32_t least = NOBODY;
    for (uint32_t member = 0; member < setup->size; member++) {
        if (counts[member] < limit &&
            (!gpu || (*gpu && !strcmp(gpu, setup->member_gpus[member])))) {
            least = member;
            limit = counts[member];
        }
    }
    return least;
}

static void choose_carriers(struct reduce_layout *reduce_layout,
                            const struct reduce_layout_setup *setup)
{
    const struct exchange *exchange = reduce_layout->exchange;
    size_t counts[MAX_TRAINERS] = {0};
    size_t total = 0;
    for (uint32_t shard = 0; shard < reduce_layout->shard_plan_count; shard++)
        total += exchange->layouts[shard].bucket_count;
    for (int near = 1; near >= 0; near--) {
        for (uint32_t shard = 0; shard < reduce_layout->shard_plan_count; shard++) {
            struct reduce_shard *shard_plan = &reduce_layout->shards[shard];
            for (size_t bucket = 0; bucket < exchange->layouts[shard].bucket_count; bucket++) {
                uint32_t *carrier = &shard_plan->carriers[bucket];
                if (!near && *carrier != NOBODY)
                    continue;
                *carrier = near ? least_loaded(setup, counts, setup->shard_gpus[shard],
                                               total / setup->size)
                                : least_loaded(setup, counts, NULL, SIZE_MAX);
                if (*carrier != NOBODY)
                    counts[*carrier]++;
                if (*carrier == setup->index)
                    bits_add(shard_plan->carried, bucket);
            }
        }
    }
}

static void list_loads(struct reduce_layout *reduce_layout)
{
    const struct exchange *exchange = reduce_layout->exchange;
    size_t count = 0;
    for (uint32_t member = 0; member < reduce_layout->size; member++) {
        for (uint32_t shard = 0; shard < reduce_layout->shard_plan_count; shard++) {
            const struct shard_layout *layout = &exchange->layouts[shard];
            struct reduce_shard *shard_plan = &reduce_layout->shards[shard];
            for (size_t i = 0; i < layout->range_count; i++) {
                const struct tensor_range *range = &layout->ranges[i];
                if (shard_plan->carriers[range->bucket] != member ||
                    exchange_is_buffer(exchange, range))
                    continue;
                shard_plan->loads[i] = count;
                reduce_layout->loads[count++].range = range;
            }
        }
        reduce_layout->starts[member + 1] = count;
    }
}

bool reduce_layout_make(struct reduce_layout *reduce_layout,
                        const struct reduce_layout_setup *setup, struct status *status)
{
    *reduce_layout = (struct reduce_layout){.exchange = setup->exchange, .size = setup->size};
    if (!allocate(reduce_layout))
        return fail_memory(status);
    choose_carriers(reduce_layout, setup);
    list_loads(reduce_layout);
    return true;
}

void reduce_layout_arrange(struct reduce_layout *reduce_layout, const uint8_t *present,
                           enum dtype dtype)
{
    reduce_layout->longest = 0;
    for (uint32_t member = 0; member < reduce_layout->size; member++) {
        uint64_t offset = 0;
        for (size_t i = reduce_layout->starts[member]; i < reduce_layout->starts[member + 1]; i++) {
            struct load *load = &reduce_layout->loads[i];
            uint32_t tensor = load->range->tensor;
            load->offset = offset;
            load->dtype = tensor_dtype(reduce_layout->exchange->model->tensors[tensor], dtype);
            load->bytes =
                bits_has(present, tensor) ? load->range->count * dtype_bytes(load->dtype) : 0;
            offset += (load->bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
        }
        if (reduce_layout->longest < offset)
            reduce_layout->longest = offset;
    }
}

const struct load *reduce_layout_find(const struct reduce_layout *reduce_layout, uint32_t shard,
                                      const struct tensor_range *range)
{
    return &reduce_layout
                ->loads[reduce_layout->shards[shard]
                            .loads[range - reduce_layout->exchange->layouts[shard].ranges]];
}
