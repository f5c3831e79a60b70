/* Links carried by memory: between the lead and its own shard, and between cores under test.
 * Messages are packed and parsed as on the wire, so neither end can tell the difference. */
#include "common/wire/link.h"

#include <stdlib.h>

#include "common/base/text.h"

struct pair_end {
    struct link link;
    struct pair_end *other; /* NULL once the other end is closed */
    const ProtobufCMessageDescriptor *receives;
    struct message *queue; /* the messages behind the waiting one */
    struct message **tail;
    bool disconnected; /* the link ends when the queue has emptied */
};

/* Makes the first queued message the waiting one, if none is waiting. */
static void deliver(struct pair_end *end)
{
    if (!end->link.waiting && end->queue) {
        end->link.waiting = end->queue;
        end->queue = end->queue->next;
        end->link.waiting->next = NULL;
        if (!end->queue)
            end->tail = &end->queue;
        if (end->other)
            end->other->link.backlog_bytes -= end->link.waiting->payload.bytes;
    }
    end->link.ended = end->disconnected && !end->queue;
}

static void disconnect(struct pair_end *end, const struct status *status)
{
    if (!end->disconnected)
        end->link.status = *status;
    end->disconnected = true;
    deliver(end);
}

/* Encodes a message, and decodes it as the `type` that the receiver expects. */
static struct message *reencode(const ProtobufCMessageDescriptor *type,
                                const ProtobufCMessage *body, const struct payload *payload,
                                struct status *status)
{
    size_t header_bytes;
    struct message *message = NULL;
    struct counted_buffer *header = message_encode(body, payload->bytes, &header_bytes);
    struct counted_buffer *elements = counted_buffer_new(payload->bytes);
    if (header && elements) {
        payload_copy(&(struct payload_reader){.payload = payload}, elements->bytes, payload->bytes);
        struct iovec parts[] = {{header->bytes, header_bytes}, {elements->bytes, payload->bytes}};
        struct payload wire = {parts, 2, header_bytes + payload->bytes, &elements->refcount};
        message = message_decode(type, &wire, status);
    } else {
        status_set_memory(status);
    }
    free(header);
    if (elements)
        refcount_release(&elements->refcount);
    return message;
}

static void pair_send(struct link *link, const ProtobufCMessage *body,
                      const struct payload *payload)
{
    struct pair_end *end = (struct pair_end *)link;
    if (end->disconnected)
        return;
    struct status status;
    struct message *message = reencode(end->other->receives, body, payload, &status);
    if (!message) {
        disconnect(end, &status);
        disconnect(end->other, &status);
        return;
    }
    link->backlog_bytes += payload->bytes;
    *end->other->tail = message;
    end->other->tail = &message->next;
    deliver(end->other);
}

static void pair_taken(struct link *link)
{
    deliver((struct pair_end *)link);
}

static void pair_close(struct link *link, const struct status *status)
{
    struct pair_end *end = (struct pair_end *)link;
    if (end->other) {
        end->other->other = NULL;
        disconnect(end->other, status);
    }
    for (struct message *message = end->queue, *next; message; message = next) {
        next = message->next;
        message_free(message);
    }
    free(end);
}

static void init_end(struct pair_end *end, struct pair_end *other,
                     const ProtobufCMessageDescriptor *receives)
{
    static const struct link_carrier carrier = {pair_send, pair_taken, pair_close};
    *end = (struct pair_end){.link.carrier = &carrier, .other = other, .receives = receives};
    end->tail = &end->queue;
    text_format(end->link.peer, sizeof end->link.peer, "this process");
}

bool link_pair(const ProtobufCMessageDescriptor *request,
               const ProtobufCMessageDescriptor *response, struct link **dialler,
               struct link **acceptor)
{
    struct pair_end *dialling = malloc(sizeof *dialling);
    struct pair_end *accepting = malloc(sizeof *accepting);
    if (!dialling || !accepting) {
        free(dialling);
        free(accepting);
        return false;
    }
    init_end(dialling, accepting, response);
    init_end(accepting, dialling, request);
    *dialler = &dialling->link;
    *acceptor = &accepting->link;
    return true;
}
