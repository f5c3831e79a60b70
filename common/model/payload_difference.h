/* Sends the weights of a payload layout as differences: one for each bucket that has anything to
 * carry, in the payload's order. A bucket's difference does not depend on how the buckets are cut
 * into messages, so a shard encodes it once for all members.
 *
 * A bucket's base is laid out as its whole payload is. It has the weights that a trainer holds, and
 * zeros in place of any that the shard cannot know. */
#pragma once

#include "common/model/difference.h"
#include "common/model/payload_io.h"

/* Returns whether the shard knows what every trainer holds of a range, in the type that it travels
 * in. It does not for a buffer, which each rank changes for itself, or if the tensor's own type
 * has lost some of the last payload's bits. */
bool payload_difference_has_base(const struct payload_layout *layout,
                                 const struct tensor_range *range);

/* Packs the base of the buckets [first, end) from the weights at `origin`, and waits for it. The
 * result has no buffer if memory is short or the device has broken. */
struct pending_payload payload_difference_pack_base(struct batch *batch,
                                                    const struct payload_layout *layout,
                                                    struct payload_origin origin, size_t first,
                                                    size_t end);

/* Returns the most that the differences of the buckets [first, end) can take. */
uint64_t payload_difference_bound(const struct payload_layout *layout, size_t first, size_t end);

/* Encodes the buckets [first, end), as difference_encode() does. `to` may be `base` only for a
 * single bucket. */
size_t payload_difference_encode(struct difference_codec *codec,
                                 const struct payload_layout *layout, size_t first, size_t end,
                                 void *to, const void *base, const void *values);

/* Turns `values` from the base of the buckets [first, end) into their whole payload. Returns false
 * unless `payload` is exactly their differences from that base. */
bool payload_difference_apply(struct difference_codec *codec, const struct payload_layout *layout,
                              size_t first, size_t end, const struct payload *payload,
                              void *values);
