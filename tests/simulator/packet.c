#include "tests/simulator/packet.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "tests/simulator/clone.h"

/* The copy of a payload starts with the list of its two parts. */
#define LIST_BYTES (2 * sizeof(struct iovec))

static unsigned char *elements_of(const struct packet *packet)
{
    return packet->copy->bytes + LIST_BYTES;
}

struct packet *packet_new(const ProtobufCMessage *body, const struct payload *payload)
{
    struct packet *packet = malloc(sizeof *packet + payload->count * sizeof(struct iovec));
    if (!packet)
        return NULL;
    *packet = (struct packet){.payload = {packet->parts, payload->count, payload->bytes, NULL}};
    const Wire__Frame *frame = body->descriptor == &wire__frame__descriptor ? (void *)body : NULL;
    if (frame)
        packet->round_id = frame_round_id(frame);
    packet->message = clone_message(body);
    packet->copy = payload->bytes > 0 ? counted_buffer_new(LIST_BYTES + payload->bytes) : NULL;
    if (!packet->message || (payload->bytes > 0 && !packet->copy)) {
        packet_free(packet);
        return NULL;
    }
    for (size_t i = 0; i < payload->count; i++)
        packet->parts[i] = payload->parts[i];
    if (payload->bytes > 0) {
        packet->payload.refcount = payload->refcount;
        refcount_acquire(payload->refcount);
    }
    return packet;
}

void packet_copy_payload(struct packet *packet)
{
    if (!packet->payload.refcount)
        return;
    payload_copy(&(struct payload_reader){.payload = &packet->payload}, elements_of(packet),
                 packet->payload.bytes);
    refcount_release(packet->payload.refcount);
    packet->payload.refcount = NULL;
}

void packet_damage(struct packet *packet)
{
    packet_copy_payload(packet);
    uint32_t bit = draw(8 * (uint32_t)packet->payload.bytes);
    elements_of(packet)[bit / 8] ^= (unsigned char)(1U << bit % 8);
}

struct message *packet_into_message(struct packet *packet)
{
    packet_copy_payload(packet);
    struct message *message = packet->message;
    if (packet->copy) {
        size_t bytes = packet->payload.bytes;
        size_t edge = draw((uint32_t)bytes);
        struct iovec *parts = (struct iovec *)packet->copy->bytes;
        parts[0] = (struct iovec){elements_of(packet), edge};
        parts[1] = (struct iovec){elements_of(packet) + edge, bytes - edge};
        message->payload = (struct payload){parts, 2, bytes, &packet->copy->refcount};
    }
    free(packet);
    return message;
}

void packet_free(struct packet *packet)
{
    if (!packet)
        return;
    if (packet->payload.refcount)
        refcount_release(packet->payload.refcount);
    if (packet->copy)
        refcount_release(&packet->copy->refcount);
    message_free(packet->message);
    free(packet);
}

static void describe(const Wire__Frame *frame, char *text, size_t size)
{
    text_format(
        text, size, "%s",
        protobuf_c_message_descriptor_get_field(&wire__frame__descriptor, frame->body_case)->name);
    if (frame->epoch)
        text_append(text, size, " %04x/%" PRIu64 "/%" PRIu64, (unsigned)(frame->epoch >> 48),
                    frame->step, frame->attempt);
    if (frame->body_case == WIRE__FRAME__BODY_READY)
        text_append(text, size, " goal %d", frame->ready->goal);
    if (frame->body_case == WIRE__FRAME__BODY_DECISION)
        text_append(text, size, " verdict %d, goal %d%s", frame->decision->verdict,
                    frame->decision->goal, frame->decision->passed_on ? ", passed on" : "");
    if (frame->body_case == WIRE__FRAME__BODY_OPEN && frame->open->store)
        text_append(text, size, " for rank %u's store", frame->open->storing_rank);
    if (frame->body_case == WIRE__FRAME__BODY_COLLECTED)
        text_append(text, size, " standing %d", frame->collected->standing);
    if (frame->body_case == WIRE__FRAME__BODY_STORAGE_REQUEST)
        text_append(text, size, " kind %d, checkpoint %" PRIu64, frame->storage_request->kind,
                    frame->storage_request->checkpoint);
    if (frame->body_case == WIRE__FRAME__BODY_HEARTBEAT_REPLY)
        text_append(text, size, " %s", frame->heartbeat_reply->waiting_for);
    if (frame->body_case == WIRE__FRAME__BODY_PIN_PENDING)
        text_append(text, size, " %s", frame->pin_pending->waiting_for);
}

void packet_trace(const struct process *from, const char *to, const ProtobufCMessage *body,
                  bool lost)
{
    char text[400];
    text_format(text, sizeof text, "%s", body->descriptor->short_name);
    if (body->descriptor == &wire__frame__descriptor)
        describe((const Wire__Frame *)body, text, sizeof text);
    trace_line(from->name, "-> %s: %s%s", to, text, lost ? " (lost)" : "");
}
