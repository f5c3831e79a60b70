/* Pushes a shard's share of a call's optimizer state. A co-located shard is offered a ring of
 * shared memory with the first share, and the elements go through that once the shard has mapped
 * it. */
#include <string.h>

#include "client/core/shard_channel_internal.h"

void shard_channel_begin_state(struct shard_channel *channel, const struct optimizer_layout *layout)
{
    channel->state.iter = optimizer_layout_iter(layout, channel->shard);
    channel->state.sent_bytes = 0;
    span_iter_start(&channel->state.iter);
}

/* ---- The ring */

/* If anything fails here or at the shard, no Mapped comes, and the elements stay in messages. */
static void offer_ring(struct shard_channel *channel)
{
    struct state_push *push = &channel->state;
    if (!channel->region || push->ring.shm)
        return;
    struct status ignored;
    push->ring.shm = shm_create(SHM_RING_BYTES, &ignored);
    if (!push->ring.shm)
        return;
    struct fd_message message = {
        .ticket = channel->ticket, .descriptor = push->ring.shm->descriptor, .is_ring = true};
    channel->exchange->pass_fd(channel->socket, &message, &ignored);
}

void shard_channel_poll_ring(struct shard_channel *channel, bool *active)
{
    struct state_push *push = &channel->state;
    while (push->ring.shm && channel->link->waiting) {
        Wire__Frame__BodyCase body = message_frame(channel->link->waiting)->body_case;
        if (body == WIRE__FRAME__BODY_MAPPED)
            push->ring_is_mapped = true;
        else if (body == WIRE__FRAME__BODY_RING_SLOT_FREED && push->freed_slots < push->ring.used)
            push->freed_slots++;
        else
            return;
        link_skip(channel->link);
        *active = true;
    }
}

/* ---- Sending */

/* The caller's elements that one message carries. */
struct state_pieces {
    struct operand sources[MAX_MESSAGE_RANGES];
    struct iovec parts[MAX_MESSAGE_RANGES]; /* the same, in bytes */
    size_t count;
    uint64_t bytes;
    bool any_on_device;
};

/* Takes the next pieces of the share, of at most `most_bytes` in all. */
static void take_pieces(struct shard_channel *channel, uint64_t most_bytes,
                        struct state_pieces *pieces)
{
    struct span_iter *iter = &channel->state.iter;
    pieces->count = 0;
    pieces->bytes = 0;
    pieces->any_on_device = false;
    while (!span_iter_is_over(iter) && pieces->count < MAX_MESSAGE_RANGES) {
        struct operand tensor = channel->exchange->optimizer.tensors[iter->next.tensor];
        uint64_t room = (most_bytes - pieces->bytes) / dtype_bytes(tensor.dtype);
        uint64_t count = iter->next.count < room ? iter->next.count : room;
        if (count == 0)
            return;
        struct operand source = operand_at(tensor, iter->next.first);
        pieces->sources[pieces->count] = source;
        pieces->parts[pieces->count++] =
            (struct iovec){source.data, count * dtype_bytes(source.dtype)};
        pieces->bytes += count * dtype_bytes(source.dtype);
        pieces->any_on_device |= source.on_device;
        span_iter_advance(iter, count);
    }
}

/* Copies the pieces end to end into host memory, and waits for that. Those in host memory bypass
 * the device, which would write them past the caches that the shard is about to read from. */
static bool pack(struct batch *batch, const struct state_pieces *pieces, unsigned char *to,
                 struct status *status)
{
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (size_t i = 0; i < pieces->count; i++) {
        struct operand source = pieces->sources[i];
        size_t bytes = pieces->parts[i].iov_len;
        if (source.on_device) {
            batch_add(batch, bytes / dtype_bytes(source.dtype));
            batch_source(batch, source);
            batch_sink(batch, (struct operand){to, source.dtype, false});
        } else {
            memcpy(to, source.data, bytes);
        }
        to += bytes;
    }
    return device_wait(batch->device, batch_end(batch), status);
}

/* Sends the pieces as a message's payload: from where they lie, unless some are on a GPU. */
static bool send_payload(struct shard_channel *channel, const Wire__StatePush *header,
                         const struct state_pieces *pieces, struct status *status)
{
    const struct exchange *exchange = channel->exchange;
    if (!pieces->any_on_device) {
        struct payload payload = {pieces->parts, pieces->count, pieces->bytes, exchange->refcount};
        frame_send(channel->link, exchange->round_id, &header->base, &payload);
        return true;
    }
    struct counted_buffer *buffer = counted_buffer_new(pieces->bytes);
    if (!buffer)
        return fail_memory(status);
    bool ok = pack(exchange->batch, pieces, buffer->bytes, status);
    struct iovec part = {buffer->bytes, pieces->bytes};
    if (ok)
        frame_send(channel->link, exchange->round_id, &header->base,
                   &(struct payload){&part, 1, pieces->bytes, &buffer->refcount});
    refcount_release(&buffer->refcount);
    return ok;
}

bool shard_channel_push_state(struct shard_channel *channel, bool *active, struct status *status)
{
    struct state_push *push = &channel->state;
    if (channel->phase != SHARD_CHANNEL_IDLE || span_iter_is_over(&push->iter) ||
        !link_has_room(channel->link) || push->ring.used - push->freed_slots == SHM_RING_SLOTS)
        return true;
    *active = true;
    offer_ring(channel);

    struct state_pieces pieces;
    take_pieces(channel, push->ring_is_mapped ? SHM_RING_SLOT_BYTES : FUSION_BYTES, &pieces);
    Wire__StatePush header = WIRE__STATE_PUSH__INIT;
    header.first_byte = push->sent_bytes;
    push->sent_bytes += pieces.bytes;
    if (!push->ring_is_mapped)
        return send_payload(channel, &header, &pieces, status);
    if (!pack(channel->exchange->batch, &pieces, shm_ring_take_slot(&push->ring), status))
        return false;
    header.ring_bytes = pieces.bytes;
    frame_send(channel->link, channel->exchange->round_id, &header.base, NULL);
    return true;
}
