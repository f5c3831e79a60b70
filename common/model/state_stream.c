#include "common/model/state_stream.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "common/wire/methods.h"

bool state_stream_open(struct state_stream *stream, const struct dialler *dialler,
                       const char *const *addresses, const ProtobufCMessage *request,
                       struct status *status)
{
    span_iter_start(&stream->iter);
    stream->addresses = addresses;
    stream->links = calloc(stream->iter.map->shards, sizeof(struct link *));
    stream->rings = calloc(stream->iter.map->shards, sizeof *stream->rings);
    if (!stream->links || !stream->rings)
        return fail_memory(status);
    stream->link_count = stream->iter.map->shards;
    for (struct span_iter iter = stream->iter; !span_iter_is_over(&iter);
         span_iter_advance(&iter, iter.next.count)) {
        struct link **link = &stream->links[iter.next.shard];
        if (*link)
            continue;
        *link = dialler_call(dialler, addresses[iter.next.shard], &METHOD_EXCHANGE);
        if (!*link)
            return fail_memory(status);
        if (request)
            frame_send(*link, (struct round_id){0}, request, NULL);
    }
    return true;
}

void state_stream_close(struct state_stream *stream)
{
    for (uint32_t shard = 0; shard < stream->link_count; shard++) {
        link_close(stream->links[shard], NULL);
        shm_ring_close(&stream->rings[shard]);
    }
    free(stream->links);
    free(stream->rings);
    *stream = (struct state_stream){0};
}

/* Creates a ring and passes it to the shard, once a probe has shown that the shard is co-located.
 * If it is not, or anything else fails, the spans go on arriving in the gRPC stream. */
static void answer_shm_offer(struct shm_ring *ring, const Wire__ShmOffer *offer,
                             fd_send_function *pass_fd)
{
    struct status ignored;
    struct fd_message message = {.descriptor = -1};
    if (ring->shm || offer->ticket.len != sizeof message.ticket)
        return;
    memcpy(&message.ticket, offer->ticket.data, sizeof message.ticket);
    if (!pass_fd(offer->socket, &message, &ignored))
        return;
    ring->shm = shm_create(SHM_RING_BYTES, &ignored);
    if (!ring->shm)
        return;
    message.descriptor = ring->shm->descriptor;
    pass_fd(offer->socket, &message, &ignored);
}

bool state_stream_poll_ring(struct state_stream *stream, fd_send_function *pass_fd,
                            struct status *status)
{
    struct shm_ring *ring = &stream->rings[stream->iter.next.shard];
    struct message *message = state_stream_link(stream)->waiting;
    const Wire__Frame *frame = message_frame(message);
    if (frame->body_case == WIRE__FRAME__BODY_SHM_OFFER) {
        answer_shm_offer(ring, frame->shm_offer, pass_fd);
        link_skip(state_stream_link(stream));
        return true;
    }
    uint64_t bytes = frame->body_case == WIRE__FRAME__BODY_SPAN ? frame->span->ring_bytes : 0;
    if (bytes == 0)
        return true;
    if (!ring->shm || bytes > SHM_RING_SLOT_BYTES || message->payload.bytes > 0)
        return fail_unexpected(status, frame, "for a ring that is not there, or is smaller");
    struct iovec *part = message_allocate(message, sizeof *part);
    if (!part)
        return fail_memory(status);
    *part = (struct iovec){shm_ring_take_slot(ring), bytes};
    message->payload = (struct payload){part, 1, bytes, NULL};
    return true;
}

void state_stream_advance(struct state_stream *stream, uint64_t count)
{
    struct link *link = state_stream_link(stream);
    if (message_frame(link->waiting)->span->ring_bytes > 0) {
        Wire__RingSlotFreed freed = WIRE__RING_SLOT_FREED__INIT;
        frame_send(link, (struct round_id){0}, &freed.base, NULL);
    }
    link_skip(link);
    span_iter_advance(&stream->iter, count);
}

void state_stream_describe_shard(const struct state_stream *stream, char *text, size_t size)
{
    uint32_t shard = stream->iter.next.shard;
    text_format(text, size, "shard %u (%s)", shard, stream->addresses[shard]);
}

bool state_stream_check(const struct state_stream *stream, struct status *status)
{
    if (!link_at_eof(state_stream_link(stream)))
        return true;
    char shard[600];
    state_stream_describe_shard(stream, shard, sizeof shard);
    link_fail(state_stream_link(stream), status);
    return fail(status, status->code, "%s: %s", shard, status->message);
}

bool state_stream_check_connections(const struct state_stream *stream, struct status *status)
{
    for (uint32_t shard = 0; shard < stream->link_count; shard++) {
        const struct link *link = stream->links[shard];
        enum code code = link && link->ended ? link->status.code : CODE_OK;
        if (code == CODE_UNAVAILABLE || code == CODE_CANCELLED || code == CODE_EXHAUSTED)
            return fail(status, code, "shard %u (%s): %s", shard, stream->addresses[shard],
                        link->status.message);
    }
    return true;
}
