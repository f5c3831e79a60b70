/* Protobuf messages whose bulk is never copied.
 *
 * protobuf-c copies every `bytes` field. So a field named "payload" is kept from it: a sender lends
 * the memory that the elements are already in, and a receiver reads them from the pieces that the
 * network delivered. On the wire it is an ordinary field. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include <protobuf-c/protobuf-c.h>
#include <sys/uio.h>

#include "common/base/status.h"

/* Counts the users of some memory. The last one to let go calls `release`, on any thread. */
struct refcount {
    atomic_size_t holders;
    void (*release)(struct refcount *refcount);
};

void refcount_acquire(struct refcount *refcount);
void refcount_release(struct refcount *refcount);

/* Heap memory that frees itself. It starts with one holder. NULL if out of memory. */
struct counted_buffer {
    struct refcount refcount;
    _Alignas(16) unsigned char bytes[];
};
struct counted_buffer *counted_buffer_new(size_t bytes);

/* Bytes in pieces of any length and alignment. */
struct payload {
    const struct iovec *parts;
    size_t count;
    uint64_t bytes;
    struct refcount *refcount; /* keeps the parts' memory alive */
};

/* A received message. Everything that it points to lives until message_free(). */
struct message {
    ProtobufCMessage *body;
    struct payload payload;
    uint64_t wire_bytes;  /* that it was decoded from */
    struct message *next; /* for whoever queues it */
    struct arena_block *arena;
    uint64_t arena_bytes;
};

/* Parses `wire` as a `type`, less unknown fields. On success the message holds the wire's loan. */
struct message *message_decode(const ProtobufCMessageDescriptor *type, const struct payload *wire,
                               struct status *status);
void message_free(struct message *message);

/* A deep copy, with no payload. NULL if out of memory. */
struct message *message_clone(const ProtobufCMessage *body);

/* Memory that is freed with the message, such as for building its answer. NULL if out of memory. */
void *message_allocate(struct message *message, size_t bytes);

/* The same, for an array of pointers to `count` fresh messages. */
void *message_new_list(struct message *memory, const ProtobufCMessageDescriptor *type,
                       size_t count);

/* Packs all but the payload's bytes, which must follow it on the wire. NULL if out of memory. */
struct counted_buffer *message_encode(const ProtobufCMessage *body, uint64_t payload_bytes,
                                      size_t *bytes);

/* Walks a payload. Start with {.payload = payload}. */
struct payload_reader {
    const struct payload *payload;
    size_t part;
    size_t offset;
};

/* Copies the next bytes out, or skips them if `to` is NULL. They must be there. */
void payload_copy(struct payload_reader *reader, void *to, uint64_t bytes);

/* Points `*data` at the next whole elements that lie together, up to `most`, and returns how many.
 * Returns 0 when the next element is split between parts: payload_copy() takes that one. */
uint64_t payload_borrow(struct payload_reader *reader, size_t element_bytes, uint64_t most,
                        void **data);
