#include "client/core/lineup.h"

#include <stdlib.h>
#include <string.h>

#include "common/bits.h"

enum {
    ALIGNMENT_BYTES = 128
};

#define NOBODY UINT32_MAX

void lineup_free(struct lineup *lineup)
{
    for (uint32_t shard = 0; shard < lineup->lane_count; shard++) {
        free(lineup->lanes[shard].carriers);
        free(lineup->lanes[shard].carried);
        free(lineup->lanes[shard].loads);
    }
    free(lineup->lanes);
    free(lineup->loads);
    free(lineup->starts);
}

static bool allocate(struct lineup *lineup)
{
    const struct depot *depot = lineup->depot;
    size_t pieces = 0;
    lineup->lanes = calloc(depot->shard_count, sizeof *lineup->lanes);
    if (!lineup->lanes)
        return false;
    for (lineup->lane_count = 0; lineup->lane_count < depot->shard_count;) {
        const struct share *share = &depot->shares[lineup->lane_count];
        struct lane *lane = &lineup->lanes[lineup->lane_count++];
        lane->carriers = calloc(share->bucket_count + 1, sizeof *lane->carriers);
        lane->carried = calloc(bits_bytes(share->bucket_count) + 1, 1);
        lane->loads = calloc(share->piece_count + 1, sizeof *lane->loads);
        if (!lane->carriers || !lane->carried || !lane->loads)
            return false;
        pieces += share->piece_count;
    }
    lineup->loads = calloc(pieces + 1, sizeof *lineup->loads);
    lineup->starts = calloc(lineup->size + 1, sizeof *lineup->starts);
    return lineup->loads && lineup->starts;
}

/* The member with the fewest buckets and fewer than `limit`, among those on `gpu` if it is given.
 */
static uint32_t least_loaded(const struct lineup_setup *setup, const size_t *counts,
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

static void choose_carriers(struct lineup *lineup, const struct lineup_setup *setup)
{
    const struct depot *depot = lineup->depot;
    size_t counts[MAX_TRAINERS] = {0};
    size_t total = 0;
    for (uint32_t shard = 0; shard < lineup->lane_count; shard++)
        total += depot->shares[shard].bucket_count;
    for (int near = 1; near >= 0; near--) {
        for (uint32_t shard = 0; shard < lineup->lane_count; shard++) {
            struct lane *lane = &lineup->lanes[shard];
            for (size_t bucket = 0; bucket < depot->shares[shard].bucket_count; bucket++) {
                uint32_t *carrier = &lane->carriers[bucket];
                if (!near && *carrier != NOBODY)
                    continue;
                *carrier = near ? least_loaded(setup, counts, setup->shard_gpus[shard],
                                               total / setup->size)
                                : least_loaded(setup, counts, NULL, SIZE_MAX);
                if (*carrier != NOBODY)
                    counts[*carrier]++;
                if (*carrier == setup->index)
                    bits_add(lane->carried, bucket);
            }
        }
    }
}

static void list_loads(struct lineup *lineup)
{
    const struct depot *depot = lineup->depot;
    size_t count = 0;
    for (uint32_t member = 0; member < lineup->size; member++) {
        for (uint32_t shard = 0; shard < lineup->lane_count; shard++) {
            const struct share *share = &depot->shares[shard];
            struct lane *lane = &lineup->lanes[shard];
            for (size_t i = 0; i < share->piece_count; i++) {
                const struct piece *piece = &share->pieces[i];
                if (lane->carriers[piece->bucket] != member || depot_is_buffer(depot, piece))
                    continue;
                lane->loads[i] = count;
                lineup->loads[count++].piece = piece;
            }
        }
        lineup->starts[member + 1] = count;
    }
}

bool lineup_make(struct lineup *lineup, const struct lineup_setup *setup, struct status *status)
{
    *lineup = (struct lineup){.depot = setup->depot, .size = setup->size};
    if (!allocate(lineup))
        return fail_memory(status);
    choose_carriers(lineup, setup);
    list_loads(lineup);
    return true;
}

void lineup_arrange(struct lineup *lineup, const uint8_t *present, enum dtype dtype)
{
    lineup->longest = 0;
    for (uint32_t member = 0; member < lineup->size; member++) {
        uint64_t offset = 0;
        for (size_t i = lineup->starts[member]; i < lineup->starts[member + 1]; i++) {
            struct load *load = &lineup->loads[i];
            uint32_t tensor = load->piece->tensor;
            load->offset = offset;
            load->dtype = tensor_dtype(lineup->depot->model->tensors[tensor], dtype);
            load->bytes =
                bits_has(present, tensor) ? load->piece->count * dtype_bytes(load->dtype) : 0;
            offset += (load->bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
        }
        if (lineup->longest < offset)
            lineup->longest = offset;
    }
}

const struct load *lineup_find(const struct lineup *lineup, uint32_t shard,
                               const struct piece *piece)
{
    return &lineup->loads[lineup->lanes[shard].loads[piece - lineup->depot->shares[shard].pieces]];
}
