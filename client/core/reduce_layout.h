/* Which member of a team carries each bucket, and where each piece lies in its carrier's *line*:
 * the run of memory that NCCL sums into, or spreads from. Every member works out the same. */
#pragma once

#include "client/core/exchange.h"

/* The caller's lists of GPU UUIDs, in which an empty one matches nothing. */
struct reduce_layout_setup {
    const struct exchange *exchange;
    const char *const *shard_gpus;
    const char *const *member_gpus;
    uint32_t size;
    uint32_t index; /* of this member */
};

/* A piece of a parameter. */
struct load {
    const struct tensor_range *range;
    uint64_t offset; /* in bytes */
    uint64_t bytes;  /* 0 if it does not travel */
    enum dtype dtype;
};

/* One shard's part of the lineup. */
struct reduce_shard {
    uint32_t *carriers; /* by bucket */
    uint8_t *carried;   /* the buckets that are this member's */
    size_t *loads;      /* by piece: its index among the loads */
};

struct reduce_layout {
    const struct exchange *exchange;
    uint32_t size;
    uint32_t shard_plan_count;
    struct reduce_shard *shards;
    struct load *loads; /* carrier by carrier, each one's in the order of its line */
    size_t *starts;     /* by carrier, then the count */
    uint64_t longest;   /* line, in bytes */
};

/* Gives each member as many buckets as any other, within one, and as far as that allows those of
 * the shard on its own GPU. On failure the lineup still needs freeing. */
bool reduce_layout_make(struct reduce_layout *reduce_layout,
                        const struct reduce_layout_setup *setup, struct status *status);
void reduce_layout_free(struct reduce_layout *reduce_layout);

/* Packs the `present` parameters, as `dtype` (DTYPE_NONE for each one's own), into the lines. */
void reduce_layout_arrange(struct reduce_layout *reduce_layout, const uint8_t *present,
                           enum dtype dtype);

const struct load *reduce_layout_find(const struct reduce_layout *reduce_layout, uint32_t shard,
                                      const struct tensor_range *range);
