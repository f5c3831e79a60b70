/* A shard layout lists the ranges of a model that one shard owns, grouped into buckets. The
 * trainers and the shard each work it out from the map, so a message need only number its
 * buckets. */
#pragma once

#include "common/base/limits.h"
#include "common/model/map.h"

static inline uint64_t chunk_round_up(uint64_t elements)
{
    return (elements + CHUNK_ELEMENTS - 1) / CHUNK_ELEMENTS * CHUNK_ELEMENTS;
}

/* Whole chunks of one tensor, within one bucket. */
struct tensor_range {
    uint32_t tensor;
    uint32_t count;
    uint64_t first;
    size_t bucket;
};

struct shard_layout {
    const struct model *model;
    struct tensor_range *ranges; /* in the model's order */
    size_t range_count;
    size_t *buckets; /* each bucket's first index in `ranges`, and then `range_count` */
    size_t bucket_count;
};

/* Works out the layout of `shard` from a map that has been checked. The model must outlive the
 * layout. The caller frees the layout even if this fails. */
bool shard_layout_make(struct shard_layout *layout, const struct model *model, const Wire__Map *map,
                       uint32_t shard, struct status *status);
void shard_layout_free(struct shard_layout *layout);
