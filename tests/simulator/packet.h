/* A message in flight. Its payload is still the sender's memory. */
#pragma once

#include <sys/queue.h>

#include "tests/simulator/world.h"

struct packet {
    STAILQ_ENTRY(packet) entry;
    uint64_t due_ms;
    struct round_id round_id; /* if it is a frame */
    struct message *message;
    struct counted_buffer *copy; /* room for the payload */
    struct payload payload;      /* its loan is NULL once it has been copied */
    struct iovec parts[];
};

/* NULL if out of memory. */
struct packet *packet_new(const ProtobufCMessage *body, const struct payload *payload);

/* Reads the payload, and lets go of the sender's memory. */
void packet_settle(struct packet *packet);

/* Frees the packet, and returns what the receiver gets: a payload that is split at any byte. */
struct message *packet_open(struct packet *packet);

/* NULL is allowed. */
void packet_free(struct packet *packet);

void packet_trace(const struct process *from, const char *to, const ProtobufCMessage *body,
                  bool lost);
