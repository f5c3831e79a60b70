#include "tests/simulator/clone.h"

#include <stdlib.h>
#include <string.h>

#include "common/wire/frame.h"

/* Replaces the pointer at `place` with one to a copy of what it points to. */
static bool duplicate(struct message *message, void *place, size_t bytes)
{
    void *copy = message_allocate(message, bytes);
    if (copy && bytes > 0)
        memcpy(copy, *(void **)place, bytes);
    *(void **)place = copy;
    return copy != NULL;
}

static size_t value_bytes(ProtobufCType type)
{
    switch (type) {
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_DOUBLE:
        return 8;
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_MESSAGE:
        return sizeof(void *);
    case PROTOBUF_C_TYPE_BYTES:
        return sizeof(ProtobufCBinaryData);
    default:
        return 4;
    }
}

static bool own_body(struct message *message, ProtobufCMessage **place);

/* Each own_* function replaces the pointers within a shallow copy with pointers to copies in the
 * message's own memory. */
static bool own_value(struct message *message, ProtobufCType type, void *place)
{
    ProtobufCBinaryData *bytes = place;
    if (type == PROTOBUF_C_TYPE_BYTES)
        return duplicate(message, &bytes->data, bytes->len);
    if (type == PROTOBUF_C_TYPE_STRING)
        return duplicate(message, place, strlen(*(char **)place) + 1);
    if (type == PROTOBUF_C_TYPE_MESSAGE && *(void **)place)
        return own_body(message, place);
    return true;
}

static bool own_field(struct message *message, char *body, const ProtobufCFieldDescriptor *field)
{
    void *place = body + field->offset;
    void *quantifier = body + field->quantifier_offset;
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF && *(uint32_t *)quantifier != field->id)
        return true;
    if (field->label != PROTOBUF_C_LABEL_REPEATED)
        return own_value(message, field->type, place);
    size_t each = value_bytes(field->type);
    bool ok = duplicate(message, place, *(size_t *)quantifier * each);
    for (size_t i = 0; ok && i < *(size_t *)quantifier; i++)
        ok = own_value(message, field->type, *(char **)place + i * each);
    return ok;
}

static bool own_body(struct message *message, ProtobufCMessage **place)
{
    const ProtobufCMessageDescriptor *type = (*place)->descriptor;
    bool ok = duplicate(message, place, type->sizeof_message);
    if (ok && type == &wire__frame__descriptor)
        return own_body(message, (ProtobufCMessage **)&((Wire__Frame *)*place)->join);
    for (unsigned i = 0; ok && i < type->n_fields; i++)
        ok = own_field(message, (char *)*place, &type->fields[i]);
    return ok;
}

struct message *clone_message(const ProtobufCMessage *body)
{
    struct message *message = malloc(sizeof *message);
    if (!message)
        return NULL;
    *message = (struct message){.body = (ProtobufCMessage *)body};
    if (own_body(message, &message->body))
        return message;
    message_free(message);
    return NULL;
}
