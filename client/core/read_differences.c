#include "client/core/read_differences.h"

#include <stdlib.h>

enum {
    /* This many checksums fit within any --max-message-mib, and cover up to 34 billion of one
     * shard's elements. Any later spans come whole. */
    MAX_HELD_SPANS = 1 << 18
};

/* Lists what the reader holds of a shard's spans in `ranges`, unless that is NULL, and returns
 * their count. A span that it lacks is empty, and so has the checksum 0. */
static size_t list_held(const struct read_bases *bases, struct span_iter iter, uint32_t shard,
                        struct byte_range *ranges)
{
    iter.one_shard = true;
    iter.shard = shard;
    size_t count = 0;
    for (span_iter_start(&iter); !span_iter_is_over(&iter) && count < MAX_HELD_SPANS; count++) {
        uint64_t elements = span_iter_message_elements(&iter);
        if (ranges) {
            struct operand base = bases->locate(bases->context, &iter);
            ranges[count] =
                (struct byte_range){base.data, base.data ? elements * dtype_bytes(base.dtype) : 0};
        }
        span_iter_advance(&iter, elements);
    }
    return count;
}

bool read_differences_send_fetches(const struct read_bases *bases,
                                   const struct state_stream *stream, Wire__Fetch fetch,
                                   struct status *status)
{
    for (uint32_t shard = 0; shard < stream->link_count; shard++) {
        if (!stream->links[shard])
            continue;
        fetch.n_held = list_held(bases, stream->iter, shard, NULL);
        fetch.held = calloc(fetch.n_held + 1, sizeof *fetch.held);
        struct byte_range *ranges = calloc(fetch.n_held + 1, sizeof *ranges);
        bool ok = (fetch.held && ranges) || fail_memory(status);
        if (ok) {
            list_held(bases, stream->iter, shard, ranges);
            ok = device_checksums(bases->device, ranges, fetch.n_held, fetch.held, status);
        }
        if (ok)
            frame_send(stream->links[shard], (struct round_id){0}, &fetch.base, NULL);
        free(ranges);
        free(fetch.held);
        if (!ok)
            return false;
    }
    return true;
}

bool read_differences_decode(struct read_bases *bases, const struct state_stream *stream)
{
    struct message *message = state_stream_link(stream)->waiting;
    struct operand base = bases->locate(bases->context, &stream->iter);
    uint64_t count = span_iter_message_elements(&stream->iter);
    size_t bytes = count * dtype_bytes(base.dtype);
    struct iovec *part = message_allocate(message, sizeof *part + bytes);
    if (!base.data || !part)
        return false;
    *part = (struct iovec){part + 1, bytes};

    struct status ignored;
    struct operand values = {part->iov_base, base.dtype, false};
    struct payload_reader reader = {.payload = &message->payload};
    uint64_t left = message->payload.bytes;
    if (!device_copy(bases->device, values, base, count, &ignored) ||
        !difference_apply(&bases->codec, &reader, &left, values.data, bytes) || left > 0)
        return false;
    /* The message still owns its reference to the memory that it arrived in. */
    message->payload = (struct payload){part, 1, bytes, message->payload.refcount};
    return true;
}
