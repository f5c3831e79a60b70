/* One shard's share of a model, cut into buckets. A trainer and a shard each work it out from the
 * map, so a message need only number its buckets. */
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
    size_t *buckets; /* each one's first piece, then `range_count` */
    size_t bucket_count;
};

/* The map has been checked, and the model outlives the share. On failure it still needs freeing. */
bool shard_layout_make(struct shard_layout *layout, const struct model *model, const Wire__Map *map,
                       uint32_t shard, struct status *status);
void shard_layout_free(struct shard_layout *layout);

enum {
    MAX_MESSAGE_RANGES = MAX_BUCKET_ELEMENTS / CHUNK_ELEMENTS
};

/* Which of a share's tensors travel, and how. */
struct payload_layout {
    const struct shard_layout *layout;
    const uint8_t *present; /* NULL for all */
    enum dtype dtype;       /* of parameters; DTYPE_NONE for each one's own */
    const uint8_t *carried; /* the buckets whose parameters travel; NULL for all */
    bool backward;          /* the functions below count its buckets from the share's last */
    uint32_t fusion_bytes;  /* as in Tuning; 0 for FUSION_BYTES */
};

struct tensor_ranges {
    const struct tensor_range *begin;
    const struct tensor_range *end;
};

/* Those of the buckets in [first, end), whether they travel or not, in the model's order. */
struct tensor_ranges payload_layout_ranges(const struct payload_layout *payload_layout,
                                           size_t first, size_t end);

bool payload_layout_has(const struct payload_layout *payload_layout,
                        const struct tensor_range *range);
enum dtype payload_layout_dtype(const struct payload_layout *payload_layout,
                                const struct tensor_range *range);

/* The payload's size for the buckets in [first, end). */
uint64_t payload_layout_bytes(const struct payload_layout *payload_layout, size_t first,
                              size_t end);

/* Where the message that starts at bucket `first` ends, no later than `limit`. It has one bucket
 * with something to carry, if there is one, and as many more as fit. */
size_t payload_layout_message_end(const struct payload_layout *payload_layout, size_t first,
                                  size_t limit);

/* Checks a peer's message: that it holds the buckets from `next` on, and that its payload fits
 * them. With `shared`, the elements are in a region and the payload must be empty. */
bool payload_layout_check(const struct payload_layout *payload_layout, size_t next, uint64_t first,
                          uint64_t count, bool shared, uint64_t payload_bytes,
                          struct status *status);
