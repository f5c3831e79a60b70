/* A payload layout says which of a shard's tensor ranges travel in a push or in the weights that
 * answer it, in what types, and how they are divided into messages. The sender and the receiver
 * each work it out, so a payload holds nothing but elements. */
#pragma once

#include "common/base/bits.h"
#include "common/model/shard_layout.h"

enum {
    MAX_MESSAGE_RANGES = MAX_BUCKET_ELEMENTS / CHUNK_ELEMENTS
};

struct payload_layout {
    const struct shard_layout *shard;
    const uint8_t *present;  /* a bit for each tensor that travels; NULL for all */
    enum dtype dtype;        /* of parameters; DTYPE_NONE for each one's own */
    const uint8_t *carried;  /* a bit for each bucket whose parameters travel; NULL for all */
    bool backward;           /* the functions below number the buckets from the shard's last */
    uint32_t fusion_bytes;   /* as in Tuning; 0 for FUSION_BYTES */
    const uint8_t *assigned; /* as in Push, for tensors that keep their own type; NULL for none */
};

struct tensor_ranges {
    const struct tensor_range *begin;
    const struct tensor_range *end;
};

/* Returns the ranges of the buckets [first, end) in the model's order, whether they travel or
 * not. */
struct tensor_ranges payload_layout_ranges(const struct payload_layout *layout, size_t first,
                                           size_t end);

/* Returns the bucket that has place `index` in the payload of the buckets [first, end). A payload
 * is in the model's order even if its buckets are numbered from the last. */
static inline size_t payload_layout_bucket_at(const struct payload_layout *layout, size_t first,
                                              size_t end, size_t index)
{
    return layout->backward ? end - 1 - index : first + index;
}

/* Returns whether the parameters of a bucket travel. It is numbered from the shard's first. */
static inline bool payload_layout_carries(const struct payload_layout *layout, size_t bucket)
{
    return !layout->carried || bits_has(layout->carried, bucket);
}

/* Returns whether a range travels. */
bool payload_layout_has(const struct payload_layout *layout, const struct tensor_range *range);

/* Returns whether a range holds new weights although the push is of gradients. */
bool payload_layout_is_assigned(const struct payload_layout *layout,
                                const struct tensor_range *range);

/* Returns the type in which a range travels. */
enum dtype payload_layout_dtype(const struct payload_layout *layout,
                                const struct tensor_range *range);

/* Returns the size of the payload that holds the buckets [first, end). */
uint64_t payload_layout_bytes(const struct payload_layout *layout, size_t first, size_t end);

/* Returns the most payload in a message of more than one bucket. */
uint64_t payload_layout_fusion_bytes(const struct payload_layout *layout);

/* Returns the bucket at which the message that starts at `first` ends, which is no later than
 * `limit`. The message has at least one bucket with something to carry, if any is left, and as many
 * more as fit. */
size_t payload_layout_message_end(const struct payload_layout *layout, size_t first, size_t limit);

/* Checks that a peer's message, which claims `count` buckets from `first`, starts at the bucket
 * `next` and ends within the shard's. */
bool payload_layout_check_buckets(const struct payload_layout *layout, size_t next, uint64_t first,
                                  uint64_t count, struct status *status);

/* Checks the same, and that the message has a payload of the right size. With `shared`, the
 * elements are in a region and the payload must be empty. */
bool payload_layout_check(const struct payload_layout *layout, size_t next, uint64_t first,
                          uint64_t count, bool shared, uint64_t payload_bytes,
                          struct status *status);
