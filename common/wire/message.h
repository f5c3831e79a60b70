/* Encodes and decodes protobuf messages without copying their bulk data.
 *
 * protobuf-c copies every `bytes` field, so a field named "payload" is kept from it. A sender
 * passes the memory that the elements are already in, and a receiver reads them from the buffers
 * that the network delivered. On the wire the payload is an ordinary field. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include <protobuf-c/protobuf-c.h>
#include <sys/uio.h>

#include "common/base/status.h"

/* Counts the references to some memory. Whoever drops the last one calls `release`, which may
 * therefore run on any thread. */
struct refcount {
    atomic_size_t holders;
    void (*release)(struct refcount *refcount);
};

void refcount_acquire(struct refcount *refcount);
void refcount_release(struct refcount *refcount);

/* Heap memory that is freed with its last reference. */
struct counted_buffer {
    struct refcount refcount;
    _Alignas(16) unsigned char bytes[];
};

/* Returns a buffer with one reference, or NULL if out of memory. */
struct counted_buffer *counted_buffer_new(size_t bytes);

/* A sequence of bytes, scattered over parts of any length and alignment. */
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
    uint64_t wire_bytes;  /* the size of the encoding that it was decoded from */
    struct message *next; /* for whoever queues it */
    struct arena_block *arena;
    uint64_t arena_bytes;
};

/* Parses `wire` as a `type`, and drops unknown fields. If the message has a payload, it points into
 * `wire` and holds a reference on the wire's refcount. */
struct message *message_decode(const ProtobufCMessageDescriptor *type, const struct payload *wire,
                               struct status *status);
void message_free(struct message *message);

/* Returns a deep copy of `body`, with no payload, or NULL if out of memory. */
struct message *message_clone(const ProtobufCMessage *body);

/* Allocates memory that is freed with the message, such as for building its answer. Returns NULL if
 * out of memory. */
void *message_allocate(struct message *message, size_t bytes);

/* As message_allocate(), for an array of pointers to `count` initialised messages of `type`. */
void *message_new_list(struct message *memory, const ProtobufCMessageDescriptor *type,
                       size_t count);

/* Packs `body` and the payload's tag and length, and sets `*bytes` to their size. The payload's
 * bytes must follow them on the wire. Returns NULL if out of memory. */
struct counted_buffer *message_encode(const ProtobufCMessage *body, uint64_t payload_bytes,
                                      size_t *bytes);

/* Reads a payload from start to end. Initialise it with {.payload = payload}. */
struct payload_reader {
    const struct payload *payload;
    size_t part;
    size_t offset;
};

/* Copies the next bytes out, or skips them if `to` is NULL. The payload must have that many
 * left. */
void payload_copy(struct payload_reader *reader, void *to, uint64_t bytes);

/* Points `*data` at the next whole elements that are contiguous, up to `most` of them, and returns
 * how many there are. Returns 0 if the next element is split between parts; read that one with
 * payload_copy(). */
uint64_t payload_borrow(struct payload_reader *reader, size_t element_bytes, uint64_t most,
                        void **data);
