#include "common/model/payload_difference.h"

bool payload_difference_has_base(const struct payload_layout *layout,
                                 const struct tensor_range *range)
{
    const Wire__Tensor *tensor = layout->shard->model->tensors[range->tensor];
    enum dtype own = (enum dtype)tensor->dtype;
    return !tensor->buffer && (own == DTYPE_F32 || own == payload_layout_dtype(layout, range));
}

/* Locates a range of the weights that `context` sends, if it has a base. */
static struct operand locate_base(const void *context, const struct tensor_range *range)
{
    const struct payload_sender *weights = context;
    if (!payload_difference_has_base(weights->layout, range))
        return (struct operand){0};
    return weights->origin.locate(weights->origin.context, range);
}

struct pending_payload payload_difference_pack_base(struct batch *batch,
                                                    const struct payload_layout *layout,
                                                    struct payload_origin origin, size_t first,
                                                    size_t end)
{
    struct payload_sender weights = {.layout = layout, .origin = origin};
    struct payload_sender bases = {.layout = layout, .origin = {locate_base, &weights, NULL}};
    struct pending_payload base = batch_pack(batch, &bases, first, end);
    struct status ignored;
    if (!device_wait(batch->device, base.mark, &ignored))
        pending_payload_cancel(&base, batch->device);
    return base;
}

uint64_t payload_difference_bound(const struct payload_layout *layout, size_t first, size_t end)
{
    uint64_t bound = 0;
    for (size_t bucket = first; bucket < end; bucket++) {
        uint64_t bytes = payload_layout_bytes(layout, bucket, bucket + 1);
        bound += bytes > 0 ? difference_bound(bytes) : 0;
    }
    return bound;
}

/* Returns the size of the type that most of a bucket's bytes have, as a word of 2 or 4 bytes. Any
 * size is exact, but the wrong one compresses less. */
static size_t choose_word_bytes(const struct payload_layout *layout, size_t bucket, uint64_t bytes)
{
    uint64_t narrow_bytes = 0;
    struct tensor_ranges ranges = payload_layout_ranges(layout, bucket, bucket + 1);
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++)
        if (payload_layout_has(layout, range) &&
            dtype_bytes(payload_layout_dtype(layout, range)) == sizeof(uint16_t))
            narrow_bytes += range->count * sizeof(uint16_t);
    return 2 * narrow_bytes > bytes ? sizeof(uint16_t) : sizeof(uint32_t);
}

size_t payload_difference_encode(struct difference_codec *codec,
                                 const struct payload_layout *layout, size_t first, size_t end,
                                 void *to, const void *base, const void *values)
{
    size_t used = 0;
    uint64_t offset = 0;
    for (size_t i = 0; i < end - first; i++) {
        size_t bucket = payload_layout_bucket_at(layout, first, end, i);
        uint64_t bytes = payload_layout_bytes(layout, bucket, bucket + 1);
        if (bytes == 0)
            continue;
        size_t encoded = difference_encode(codec, (char *)to + used, (const char *)base + offset,
                                           (const char *)values + offset, bytes,
                                           choose_word_bytes(layout, bucket, bytes));
        if (encoded == 0)
            return 0;
        used += encoded;
        offset += bytes;
    }
    return used;
}

bool payload_difference_apply(struct difference_codec *codec, const struct payload_layout *layout,
                              size_t first, size_t end, const struct payload *payload, void *values)
{
    struct payload_reader reader = {.payload = payload};
    uint64_t left = payload->bytes;
    for (size_t i = 0; i < end - first; i++) {
        size_t bucket = payload_layout_bucket_at(layout, first, end, i);
        uint64_t bytes = payload_layout_bytes(layout, bucket, bucket + 1);
        if (bytes > 0 && !difference_apply(codec, &reader, &left, values, bytes))
            return false;
        values = (char *)values + bytes;
    }
    return left == 0;
}
