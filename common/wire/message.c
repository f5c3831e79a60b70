#include "common/wire/message.h"

#include <stdlib.h>
#include <string.h>

enum {
    WIRE_VARINT = 0,
    WIRE_FIXED64 = 1,
    WIRE_BYTES = 2,
    WIRE_FIXED32 = 5,
    MAX_VARINT_BYTES = 10,
    /* This is room for most frames, in a block small enough for malloc()'s quickest path. */
    ARENA_BLOCK_BYTES = 640,
    /* Two bytes on the wire can unpack to a hundred, so a message's memory needs a limit of its
     * own. The largest real Join needs a third of this. */
    MAX_ARENA_BYTES = 256 << 20,
};

void refcount_acquire(struct refcount *refcount)
{
    atomic_fetch_add_explicit(&refcount->holders, 1, memory_order_relaxed);
}

void refcount_release(struct refcount *refcount)
{
    if (atomic_fetch_sub_explicit(&refcount->holders, 1, memory_order_acq_rel) == 1)
        refcount->release(refcount);
}

static void counted_buffer_release(struct refcount *refcount)
{
    free(refcount);
}

struct counted_buffer *counted_buffer_new(size_t bytes)
{
    struct counted_buffer *buffer = malloc(sizeof *buffer + bytes);
    if (buffer) {
        atomic_init(&buffer->refcount.holders, 1);
        buffer->refcount.release = counted_buffer_release;
    }
    return buffer;
}

/* ---- Reading a payload */

uint64_t payload_borrow(struct payload_reader *reader, size_t element_bytes, uint64_t most,
                        void **data)
{
    const struct iovec *parts = reader->payload->parts;
    while (reader->offset == parts[reader->part].iov_len) {
        reader->part++;
        reader->offset = 0;
    }
    uint64_t count = (parts[reader->part].iov_len - reader->offset) / element_bytes;
    if (count > most)
        count = most;
    *data = (char *)parts[reader->part].iov_base + reader->offset;
    reader->offset += count * element_bytes;
    return count;
}

void payload_copy(struct payload_reader *reader, void *to, uint64_t bytes)
{
    for (uint64_t done = 0; done < bytes;) {
        void *from;
        uint64_t count = payload_borrow(reader, 1, bytes - done, &from);
        if (to)
            memcpy((char *)to + done, from, count);
        done += count;
    }
}

/* ---- A message's memory */

/* A message's memory comes from an arena, which bounds it and frees it in one go. */
struct arena_block {
    struct arena_block *next;
    size_t used;
    size_t size;
    _Alignas(16) unsigned char bytes[];
};

static bool is_within_limit(const struct message *message, size_t bytes)
{
    return bytes <= MAX_ARENA_BYTES && message->arena_bytes <= MAX_ARENA_BYTES;
}

void *message_allocate(struct message *message, size_t bytes)
{
    if (!is_within_limit(message, bytes))
        return NULL;
    bytes = (bytes + 7) & ~(size_t)7;
    struct arena_block *block = message->arena;
    if (!block || block->size - block->used < bytes) {
        size_t size = bytes + ARENA_BLOCK_BYTES + message->arena_bytes / 4;
        block = malloc(sizeof *block + size);
        if (!block)
            return NULL;
        block->next = message->arena;
        block->used = 0;
        block->size = size;
        message->arena = block;
        message->arena_bytes += size;
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

/* The context of the allocator that protobuf-c is given. protobuf-c does not say why it failed, so
 * the allocator notes whether memory ran out. */
struct unpacking {
    struct message *message;
    bool out_of_memory; /* malloc() failed, as opposed to the arena reaching its limit */
};

static void *arena_allocate(void *context, size_t bytes)
{
    struct unpacking *unpacking = context;
    void *memory = message_allocate(unpacking->message, bytes);
    unpacking->out_of_memory |= !memory && is_within_limit(unpacking->message, bytes);
    return memory;
}

static void arena_free_nothing(void *context, void *memory)
{
    (void)context;
    (void)memory;
}

void message_free(struct message *message)
{
    if (!message)
        return;
    if (message->payload.refcount)
        refcount_release(message->payload.refcount);
    for (struct arena_block *block = message->arena, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    free(message);
}

/* ---- Decoding */

/* Returns the number of the field named "payload", or 0 if the type has none. */
static uint32_t payload_field(const ProtobufCMessageDescriptor *type)
{
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(type, "payload");
    return field ? field->id : 0;
}

/* Reads protobuf's wire format, with checks of bounds, to find the payload among the fields. */
struct wire_scanner {
    struct payload_reader reader;
    uint64_t position;
};

static bool scan_bytes(struct wire_scanner *scanner, void *to, uint64_t bytes)
{
    if (bytes > scanner->reader.payload->bytes - scanner->position)
        return false;
    payload_copy(&scanner->reader, to, bytes);
    scanner->position += bytes;
    return true;
}

static bool scan_varint(struct wire_scanner *scanner, uint64_t *value)
{
    *value = 0;
    uint8_t byte = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        if (!scan_bytes(scanner, &byte, 1))
            return false;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* Passes over one field. `*bytes` is its length, if it is of a type that has one. */
static bool scan_field(struct wire_scanner *scanner, uint64_t *tag, uint64_t *bytes)
{
    if (!scan_varint(scanner, tag))
        return false;
    switch (*tag & 7) {
    case WIRE_VARINT:
        return scan_varint(scanner, bytes);
    case WIRE_FIXED64:
        return scan_bytes(scanner, NULL, 8);
    case WIRE_FIXED32:
        return scan_bytes(scanner, NULL, 4);
    case WIRE_BYTES:
        if (!scan_varint(scanner, bytes))
            return false;
        return scan_bytes(scanner, NULL, *bytes);
    default:
        return false;
    }
}

/* The payload field on the wire: its tag is at `start`, and its bytes fill [data, end). */
struct payload_extent {
    uint64_t start;
    uint64_t data;
    uint64_t end;
};

/* Sets `extent` if the message has a payload. Returns false if the message is malformed, or has two
 * payloads. */
static bool find_payload(const struct payload *wire, uint32_t field, struct payload_extent *extent)
{
    struct wire_scanner scanner = {.reader.payload = wire};
    while (scanner.position < wire->bytes) {
        uint64_t start = scanner.position;
        uint64_t tag;
        uint64_t bytes = 0;
        if (!scan_field(&scanner, &tag, &bytes))
            return false;
        if (field == 0 || tag != ((uint64_t)field << 3 | WIRE_BYTES))
            continue;
        if (extent->end != 0)
            return false;
        *extent = (struct payload_extent){start, scanner.position - bytes, scanner.position};
    }
    return true;
}

/* Copies all but the payload into `header`, and points the message's payload at the rest. */
static void split_payload(const struct payload *wire, const struct payload_extent *extent,
                          uint8_t *header, struct iovec *parts, struct payload *payload)
{
    struct payload_reader reader = {.payload = wire};
    payload_copy(&reader, header, extent->start);
    payload_copy(&reader, NULL, extent->data - extent->start);
    *payload = (struct payload){.parts = parts, .bytes = extent->end - extent->data};
    for (uint64_t left = payload->bytes; left > 0; payload->count++) {
        struct iovec *part = &parts[payload->count];
        part->iov_len = payload_borrow(&reader, 1, left, &part->iov_base);
        left -= part->iov_len;
    }
    payload_copy(&reader, header + extent->start, wire->bytes - extent->end);
}

/* Drops the unknown fields of a message and of all messages within it. protobuf-c would keep them
 * and pack them again, even those that no parser accepts. They would pass every check, and then
 * reach whoever is next sent that part of the message. */
static void drop_unknown_fields(ProtobufCMessage *body)
{
    body->n_unknown_fields = 0;
    const ProtobufCFieldDescriptor *field = body->descriptor->fields;
    for (unsigned left = body->descriptor->n_fields; left > 0; left--, field++) {
        void *value = (char *)body + field->offset;
        void *quantifier = (char *)body + field->quantifier_offset;
        if (field->type != PROTOBUF_C_TYPE_MESSAGE ||
            (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF && *(uint32_t *)quantifier != field->id))
            continue;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            ProtobufCMessage **children = *(ProtobufCMessage ***)value;
            for (size_t i = 0; i < *(size_t *)quantifier; i++)
                drop_unknown_fields(children[i]);
        } else if (*(ProtobufCMessage **)value) {
            drop_unknown_fields(*(ProtobufCMessage **)value);
        }
    }
}

static bool decode(struct message *message, const ProtobufCMessageDescriptor *type,
                   const struct payload *wire, struct status *status)
{
    struct payload_extent extent = {0};
    if (find_payload(wire, payload_field(type), &extent)) {
        size_t header_bytes = wire->bytes - (extent.end - extent.start);
        uint8_t *header = message_allocate(message, header_bytes);
        struct iovec *parts = message_allocate(message, wire->count * sizeof *parts);
        if (!header || !parts)
            return fail_memory(status);
        split_payload(wire, &extent, header, parts, &message->payload);
        struct unpacking unpacking = {message, false};
        ProtobufCAllocator allocator = {arena_allocate, arena_free_nothing, &unpacking};
        message->body = protobuf_c_message_unpack(type, &allocator, header_bytes, header);
        if (unpacking.out_of_memory)
            return fail_memory(status);
    }
    if (!message->body)
        return fail(status, CODE_INVALID,
                    "a malformed message: its %zu bytes do not unpack as a %s within %d MiB; send "
                    "what the .proto files describe",
                    (size_t)wire->bytes, type->name, MAX_ARENA_BYTES >> 20);
    drop_unknown_fields(message->body);
    message->wire_bytes = wire->bytes;
    return true;
}

struct message *message_decode(const ProtobufCMessageDescriptor *type, const struct payload *wire,
                               struct status *status)
{
    struct message *message = malloc(sizeof *message);
    if (!message) {
        status_set_memory(status);
        return NULL;
    }
    *message = (struct message){0};
    if (!decode(message, type, wire, status)) {
        message_free(message);
        return NULL;
    }
    if (message->payload.bytes > 0) {
        message->payload.refcount = wire->refcount;
        refcount_acquire(wire->refcount);
    }
    return message;
}

/* ---- Encoding */

static size_t put_varint(uint8_t *to, uint64_t value)
{
    size_t count = 0;
    for (; value >= 0x80; value >>= 7)
        to[count++] = (uint8_t)(value | 0x80);
    to[count++] = (uint8_t)value;
    return count;
}

struct counted_buffer *message_encode(const ProtobufCMessage *body, uint64_t payload_bytes,
                                      size_t *bytes)
{
    size_t prefix_bytes = 2 * (size_t)MAX_VARINT_BYTES;
    struct counted_buffer *buffer =
        counted_buffer_new(protobuf_c_message_get_packed_size(body) + prefix_bytes);
    if (!buffer)
        return NULL;
    size_t used = protobuf_c_message_pack(body, buffer->bytes);
    if (payload_bytes > 0) {
        used += put_varint(buffer->bytes + used, payload_field(body->descriptor) << 3 | WIRE_BYTES);
        used += put_varint(buffer->bytes + used, payload_bytes);
    }
    *bytes = used;
    return buffer;
}

struct message *message_clone(const ProtobufCMessage *body)
{
    size_t bytes;
    struct status ignored;
    struct counted_buffer *packed = message_encode(body, 0, &bytes);
    if (!packed)
        return NULL;
    struct payload wire = {&(struct iovec){packed->bytes, bytes}, 1, bytes, NULL};
    struct message *message = message_decode(body->descriptor, &wire, &ignored);
    free(packed);
    return message;
}

void *message_new_list(struct message *memory, const ProtobufCMessageDescriptor *type, size_t count)
{
    void **list = message_allocate(memory, count * (sizeof(void *) + type->sizeof_message));
    for (size_t i = 0; list && i < count; i++) {
        list[i] = (char *)(list + count) + i * type->sizeof_message;
        protobuf_c_message_init(type, list[i]);
    }
    return list;
}
