/* A message in flight. Its payload stays in the sender's memory for as long as gRPC's could. */
#pragma once

#include <sys/queue.h>

#include "tests/simulator/world.h"

struct packet {
    STAILQ_ENTRY(packet) entry;
    uint64_t due_ms;
    struct round_id round_id; /* if the message is a frame */
    struct message *message;
    struct counted_buffer *copy; /* room for the payload */
    struct payload payload;      /* its refcount is NULL once it has been copied */
    struct iovec parts[];
};

/* Copies the body, and takes a reference to the payload. Returns NULL if out of memory. */
struct packet *packet_new(const ProtobufCMessage *body, const struct payload *payload);

/* Copies the payload, and releases the sender's memory. */
void packet_copy_payload(struct packet *packet);

/* Flips a random bit of the payload, which must not be empty. */
void packet_damage(struct packet *packet);

/* Frees the packet, and returns the message that the receiver gets. The payload is split in two at
 * a random byte. */
struct message *packet_into_message(struct packet *packet);

/* `packet` may be NULL. */
void packet_free(struct packet *packet);

void packet_trace(const struct process *from, const char *to, const ProtobufCMessage *body,
                  bool lost);
