#include "common/model/payload_layout.h"

#include <inttypes.h>

bool payload_layout_has(const struct payload_layout *layout, const struct tensor_range *range)
{
    if (layout->present && !bits_has(layout->present, range->tensor))
        return false;
    return payload_layout_carries(layout, range->bucket) ||
           layout->shard->model->tensors[range->tensor]->buffer;
}

bool payload_layout_is_assigned(const struct payload_layout *layout,
                                const struct tensor_range *range)
{
    return layout->assigned && bits_has(layout->assigned, range->tensor);
}

enum dtype payload_layout_dtype(const struct payload_layout *layout,
                                const struct tensor_range *range)
{
    enum dtype dtype = payload_layout_is_assigned(layout, range) ? DTYPE_NONE : layout->dtype;
    return tensor_dtype(layout->shard->model->tensors[range->tensor], dtype);
}

struct tensor_ranges payload_layout_ranges(const struct payload_layout *layout, size_t first,
                                           size_t end)
{
    const struct shard_layout *shard = layout->shard;
    size_t low = layout->backward ? shard->bucket_count - end : first;
    return (struct tensor_ranges){&shard->ranges[shard->buckets[low]],
                                  &shard->ranges[shard->buckets[low + end - first]]};
}

uint64_t payload_layout_bytes(const struct payload_layout *layout, size_t first, size_t end)
{
    struct tensor_ranges ranges = payload_layout_ranges(layout, first, end);
    uint64_t bytes = 0;
    for (const struct tensor_range *range = ranges.begin; range < ranges.end; range++)
        if (payload_layout_has(layout, range))
            bytes += range->count * dtype_bytes(payload_layout_dtype(layout, range));
    return bytes;
}

uint64_t payload_layout_fusion_bytes(const struct payload_layout *layout)
{
    uint64_t bytes = layout->fusion_bytes ? layout->fusion_bytes : FUSION_BYTES;
    return bytes < MAX_FUSION_KIB << 10 ? bytes : MAX_FUSION_KIB << 10;
}

size_t payload_layout_message_end(const struct payload_layout *layout, size_t first, size_t limit)
{
    uint64_t most = payload_layout_fusion_bytes(layout);
    uint64_t bytes = 0;
    ptrdiff_t count = 0;
    for (; first < limit; first++) {
        uint64_t more = payload_layout_bytes(layout, first, first + 1);
        struct tensor_ranges ranges = payload_layout_ranges(layout, first, first + 1);
        count += more ? ranges.end - ranges.begin : 0;
        if (bytes && more && (bytes + more > most || count > MAX_MESSAGE_RANGES))
            break;
        bytes += more;
    }
    return first;
}

bool payload_layout_check_buckets(const struct payload_layout *layout, size_t next, uint64_t first,
                                  uint64_t count, struct status *status)
{
    size_t total = layout->shard->bucket_count;
    if (first != next)
        return fail(status, CODE_INVALID,
                    "bucket %" PRIu64 " is %s: bucket %zu is next; send each once, in order", first,
                    first < next ? "repeated" : "out of order", next);
    if (count == 0 || count > total - next)
        return fail(status, CODE_OUT_OF_RANGE,
                    "%" PRIu64 " buckets from bucket %zu are out of range: the shard has %zu",
                    count, next, total);
    return true;
}

bool payload_layout_check(const struct payload_layout *layout, size_t next, uint64_t first,
                          uint64_t count, bool shared, uint64_t payload_bytes,
                          struct status *status)
{
    if (!payload_layout_check_buckets(layout, next, first, count, status))
        return false;
    uint64_t expected = shared ? 0 : payload_layout_bytes(layout, next, next + count);
    if (payload_bytes != expected)
        return fail(status, CODE_INVALID,
                    "the payload from bucket %zu has %" PRIu64 " bytes, but should have %" PRIu64,
                    next, payload_bytes, expected);
    return true;
}
