/* One shard's share of a model, cut into buckets. A trainer and a shard each work it out from the
 * map, so a message need only number its buckets. */
#pragma once

#include "common/limits.h"
#include "common/map.h"

static inline uint64_t chunk_round_up(uint64_t elements)
{
    return (elements + CHUNK_ELEMENTS - 1) / CHUNK_ELEMENTS * CHUNK_ELEMENTS;
}

/* Whole chunks of one tensor, within one bucket. */
struct piece {
    uint32_t tensor;
    uint32_t count;
    uint64_t first;
    size_t bucket;
};

struct share {
    const struct model *model;
    struct piece *pieces; /* in the model's order */
    size_t piece_count;
    size_t *buckets; /* each one's first piece, then `piece_count` */
    size_t bucket_count;
};

/* The map has been checked, and the model outlives the share. On failure it still needs freeing. */
bool share_make(struct share *share, const struct model *model, const Wire__Map *map,
                uint32_t shard, struct status *status);
void share_free(struct share *share);

enum {
    MAX_MESSAGE_PIECES = MAX_BUCKET_ELEMENTS / CHUNK_ELEMENTS
};

/* Which of a share's tensors travel, and how. */
struct cargo {
    const struct share *share;
    const uint8_t *present; /* NULL for all */
    enum dtype dtype;       /* of parameters; DTYPE_NONE for each one's own */
    const uint8_t *carried; /* the buckets whose parameters travel; NULL for all */
    bool backward;          /* the functions below count its buckets from the share's last */
    uint32_t fusion_bytes;  /* as in Tuning; 0 for FUSION_BYTES */
};

struct pieces {
    const struct piece *begin;
    const struct piece *end;
};

/* Those of the buckets in [first, end), whether they travel or not, in the model's order. */
struct pieces cargo_pieces(const struct cargo *cargo, size_t first, size_t end);

bool cargo_has(const struct cargo *cargo, const struct piece *piece);
enum dtype cargo_dtype(const struct cargo *cargo, const struct piece *piece);

/* The payload's size for the buckets in [first, end). */
uint64_t cargo_bytes(const struct cargo *cargo, size_t first, size_t end);

/* Where the message that starts at bucket `first` ends, no later than `limit`. It has one bucket
 * with something to carry, if there is one, and as many more as fit. */
size_t cargo_message_end(const struct cargo *cargo, size_t first, size_t limit);

/* Checks a peer's message: that it holds the buckets from `next` on, and that its payload fits
 * them. With `shared`, the elements are in a region and the payload must be empty. */
bool cargo_check(const struct cargo *cargo, size_t next, uint64_t first, uint64_t count,
                 bool shared, uint64_t payload_bytes, struct status *status);
