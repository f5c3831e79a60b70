/* A link is one end of an ordered, two-way stream of messages: all that a core knows of the
 * network.
 *
 * A link has no callbacks. Its owner looks at it when polled: a message waits in it until taken,
 * and while one waits no more are read, so not taking is how a core holds a peer back. A carrier
 * moves the messages: gRPC (rpc.h), or memory within one thread (link_pair). One thread at a time
 * may use a link. */
#pragma once

#include "common/wire/message.h"

enum {
    LINK_ROOM_BYTES = 1 << 20
};

struct link {
    const struct link_carrier *carrier;
    struct message *waiting; /* the next message, if it has arrived */
    uint64_t backlog_bytes;  /* sent by the owner, and not yet taken by the network */
    bool finished;           /* the peer will send no more, but may still be listening */
    bool ended;              /* nothing more can be sent or received; `status` says why */
    bool read_only;          /* the peer's token lets it change nothing */
    bool loopback;           /* it was accepted from this machine's own network */
    struct status status;
    char peer[128];
};

/* What a carrier implements. `taken` tells it that `waiting` is free for the next message. */
struct link_carrier {
    void (*send)(struct link *link, const ProtobufCMessage *body, const struct payload *payload);
    void (*taken)(struct link *link);
    void (*close)(struct link *link, const struct status *status);
};

/* Returns the waiting message's body, or NULL. The body is valid for as long as the message is. */
static inline const void *link_peek(const struct link *link)
{
    return link->waiting ? link->waiting->body : NULL;
}

/* Hands the waiting message, if any, to the caller, who frees it. */
struct message *link_take(struct link *link);

/* Takes and frees the waiting message. */
void link_skip(struct link *link);

/* Returns whether every message that will ever arrive has been taken. */
static inline bool link_at_eof(const struct link *link)
{
    return !link->waiting && (link->ended || link->finished);
}

/* Fails if the peer may only read. */
bool link_check_writer(const struct link *link, struct status *status);

/* Reports why a link has ended early, with a code that is never CODE_OK. Returns false. */
bool link_fail(const struct link *link, struct status *status);

/* Returns whether the backlog is small enough to send more bulk data. A sender that waits for this
 * keeps the network busy, and bounds the memory that a slow peer costs. */
static inline bool link_has_room(const struct link *link)
{
    return link->backlog_bytes < LINK_ROOM_BYTES;
}

/* Queues a message. `body` is packed at once. The payload may be NULL, and is not copied: the link
 * holds a reference on its refcount for as long as it needs the memory. This cannot fail. Any
 * trouble ends the link, and an ended link drops what it is given. */
void link_send(struct link *link, const ProtobufCMessage *body, const struct payload *payload);

/* Closes the link, which must not be used again; NULL is allowed. On the accepting side, the queued
 * messages go out and then `status` (NULL for success). On the dialling side the stream is
 * cancelled. */
void link_close(struct link *link, const struct status *status);

/* Makes two links that are joined in memory. The dialler sends messages of type `request`, and the
 * acceptor of type `response`. Returns false if out of memory. */
bool link_pair(const ProtobufCMessageDescriptor *request,
               const ProtobufCMessageDescriptor *response, struct link **dialler,
               struct link **acceptor);
