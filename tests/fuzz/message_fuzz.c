/* Fuzzes the stream decoder, with protobuf-c's own reading of the same bytes as the reference.
 *
 * An input is a byte for the type, CUTS bytes for the lengths of the slices, and then the wire. */
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "common/wire/frame.h"
#include "common/wire/methods.h"
#include "tests/fuzz/edit.h"

enum {
    CUTS = 4
};

static const struct rpc_method *const METHODS[] = {
    &METHOD_CONTROL,     &METHOD_RESTORE,         &METHOD_GET_STATUS,
    &METHOD_READ_TENSOR, &METHOD_SAVE_CHECKPOINT, &METHOD_CONSOLIDATE,
};

static const ProtobufCMessageDescriptor *type_of(uint8_t byte)
{
    const struct rpc_method *method = METHODS[byte / 2 % COUNT(METHODS)];
    return byte % 2 ? method->response : method->request;
}

/* Each slice is an allocation of its own, so that a read past its end is caught. */
struct wire_slices {
    struct refcount refcount;
    size_t count;
    struct iovec parts[];
};

static void free_slices(struct refcount *refcount)
{
    struct wire_slices *slices = (struct wire_slices *)refcount;
    while (slices->count > 0)
        free(slices->parts[--slices->count].iov_base);
    free(slices);
}

static struct message *decode(const ProtobufCMessageDescriptor *type, struct input wire,
                              const size_t lengths[CUTS])
{
    size_t bytes = wire.size;
    struct wire_slices *slices = calloc(1, sizeof *slices + CUTS * bytes * sizeof(struct iovec));
    ensure(slices);
    slices->refcount = (struct refcount){1, free_slices};
    for (; wire.size > 0; slices->count++) {
        struct input slice = input_take(&wire, lengths[slices->count % CUTS]);
        void *copy = malloc(slice.size);
        ensure(copy);
        slices->parts[slices->count] =
            (struct iovec){memcpy(copy, slice.data, slice.size), slice.size};
    }
    struct status status;
    struct message *message = message_decode(
        type, &(struct payload){slices->parts, slices->count, bytes, &slices->refcount}, &status);
    refcount_release(&slices->refcount);
    ensure(message || status.code == CODE_INVALID);
    return message;
}

/* Returns what Stepwell would put on the wire for this message. The caller frees the bytes. */
static struct input encode(const ProtobufCMessage *body, const struct payload *payload)
{
    size_t header_bytes;
    struct counted_buffer *header = message_encode(body, payload->bytes, &header_bytes);
    uint8_t *wire = header ? malloc(header_bytes + payload->bytes) : NULL;
    ensure(wire);
    memcpy(wire, header->bytes, header_bytes);
    payload_copy(&(struct payload_reader){.payload = payload}, wire + header_bytes, payload->bytes);
    free(header);
    return (struct input){wire, header_bytes + payload->bytes};
}

static void ensure_same(const struct message *message, const ProtobufCMessage *body,
                        const struct payload *payload)
{
    struct input a = encode(message->body, &message->payload);
    struct input b = encode(body, payload);
    ensure(a.size == b.size && memcmp(a.data, b.data, a.size) == 0);
    free((void *)a.data);
    free((void *)b.data);
}

static void compare_with_protobuf_c(const struct message *message, struct input wire)
{
    const ProtobufCMessageDescriptor *type = message->body->descriptor;
    ProtobufCMessage *reference = protobuf_c_message_unpack(type, NULL, wire.size, wire.data);
    if (!reference)
        return; /* protobuf-c allows less padding in a payload's tag or length than we do */
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(type, "payload");
    ProtobufCBinaryData none = {0};
    ProtobufCBinaryData *bulk = field ? (void *)((char *)reference + field->offset) : &none;
    struct iovec part = {bulk->data, bulk->len};
    bulk->len = 0;
    if (!has_unknown_fields(reference))
        ensure_same(message, reference, &(struct payload){&part, 1, part.iov_len, NULL});
    ensure(part.iov_len == message->payload.bytes && !has_unknown_fields(message->body));
    protobuf_c_message_free_unpacked(reference, NULL);
}

static void use_frame(const Wire__Frame *frame)
{
    struct status status;
    status_set_unexpected(&status, frame, "here");
    if (frame->body_case == WIRE__FRAME__BODY__NOT_SET)
        return;
    ensure(frame->join->base.descriptor ==
           protobuf_c_message_descriptor_get_field(&wire__frame__descriptor, frame->body_case)
               ->descriptor);
    if (frame->body_case != WIRE__FRAME__BODY_DECISION)
        return;
    decision_explain_skip(frame->decision, status.message, 64);
    if (frame->decision->error)
        status_from_error(&status, frame->decision->error);
    ensure(status.code != CODE_OK && status.code != CODE_REJOINED);
}

void target_run(struct input input)
{
    const ProtobufCMessageDescriptor *type = type_of(input_byte(&input));
    size_t lengths[CUTS];
    for (size_t i = 0; i < CUTS; i++)
        lengths[i] = input_byte(&input);
    lengths[0]++; /* so that some slice is not empty */
    struct message *whole = decode(type, input, (size_t[CUTS]){input.size});
    struct message *sliced = decode(type, input, lengths);
    ensure(!whole == !sliced);
    if (!sliced)
        return;
    ensure_same(sliced, whole->body, &whole->payload);
    compare_with_protobuf_c(sliced, input);
    struct message *copy = message_clone(sliced->body);
    ensure(copy);
    ensure_same(sliced, copy->body, &sliced->payload);
    message_free(copy);
    if (type == &wire__frame__descriptor)
        use_frame(message_frame(sliced));
    message_free(whole);
    message_free(sliced);
}

/* Adds a seed for each field of each type, with some more fields set at random. */
void target_prepare(void)
{
    unsigned seed = 1;
    for (uint8_t type = 0; type < (uint8_t)(2 * COUNT(METHODS)); type++) {
        for (unsigned field = 0; field < type_of(type)->n_fields; field++) {
            uint8_t edits[64] = {(uint8_t)(192 + field)};
            for (size_t i = 1; i < sizeof edits; i++)
                edits[i] = (uint8_t)(rand_r(&seed) % 128);
            struct message *message = blank_message(type_of(type));
            for (struct input input = {edits, sizeof edits}; input.size > 0;)
                edit_message(message, &input);
            bool has_payload =
                protobuf_c_message_descriptor_get_field_by_name(type_of(type), "payload");
            struct iovec part = {edits, has_payload ? 9 : 0};
            struct input wire =
                encode(message->body, &(struct payload){&part, 1, part.iov_len, NULL});
            seed_add((uint8_t[1 + CUTS]){type, 2, 0, 1, 7}, 1 + CUTS, wire.data, wire.size);
            free((void *)wire.data);
            message_free(message);
        }
    }
}
