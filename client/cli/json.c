/* Each from_* function returns a new value, or NULL if memory ran out. */
#include "client/cli/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include <jansson.h>

#include "client/cli/safe.h"

static json_t *from_message(const ProtobufCMessage *message);

static json_t *from_unsigned(uint64_t number)
{
    return number <= INT64_MAX ? json_integer((json_int_t)number) : json_real((double)number);
}

static json_t *from_real(double number)
{
    return isfinite(number) ? json_real(number) : json_sprintf("%g", number);
}

static json_t *from_string(const char *text)
{
    return json_string(text_is_utf8(text) ? text : safe(text).text);
}

static json_t *from_bytes(const ProtobufCBinaryData *bytes)
{
    char *hex = calloc(bytes->len + 1, 2);
    if (!hex)
        return NULL;
    for (size_t i = 0; i < bytes->len; i++)
        text_format(hex + 2 * i, sizeof "ff", "%02x", bytes->data[i]);
    json_t *string = json_string(hex);
    free(hex);
    return string;
}

/* A newer server may know values that this program does not. */
static json_t *from_enum(const ProtobufCEnumDescriptor *type, int number)
{
    const ProtobufCEnumValue *value = protobuf_c_enum_descriptor_get_value(type, number);
    return value ? json_string(value->name) : json_integer(number);
}

/* Converts element `i` of an array of the field's type. A lone value is an array of one. */
static json_t *from_element(const ProtobufCFieldDescriptor *field, const void *array, size_t i)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_INT32:
    case PROTOBUF_C_TYPE_SINT32:
    case PROTOBUF_C_TYPE_SFIXED32:
        return json_integer(((const int32_t *)array)[i]);
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_SFIXED64:
        return json_integer(((const int64_t *)array)[i]);
    case PROTOBUF_C_TYPE_UINT32:
    case PROTOBUF_C_TYPE_FIXED32:
        return from_unsigned(((const uint32_t *)array)[i]);
    case PROTOBUF_C_TYPE_UINT64:
        return from_unsigned(((const uint64_t *)array)[i]);
    case PROTOBUF_C_TYPE_FIXED64:
        return json_sprintf("%016" PRIx64, ((const uint64_t *)array)[i]);
    case PROTOBUF_C_TYPE_FLOAT:
        return from_real(((const float *)array)[i]);
    case PROTOBUF_C_TYPE_DOUBLE:
        return from_real(((const double *)array)[i]);
    case PROTOBUF_C_TYPE_BOOL:
        return json_boolean(((const protobuf_c_boolean *)array)[i]);
    case PROTOBUF_C_TYPE_ENUM:
        return from_enum(field->descriptor, ((const int *)array)[i]);
    case PROTOBUF_C_TYPE_STRING:
        return from_string(((const char *const *)array)[i]);
    case PROTOBUF_C_TYPE_BYTES:
        return from_bytes(&((const ProtobufCBinaryData *)array)[i]);
    case PROTOBUF_C_TYPE_MESSAGE:
        return from_message(((const ProtobufCMessage *const *)array)[i]);
    }
    return json_null();
}

static json_t *from_array(const ProtobufCFieldDescriptor *field, const void *array, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(list, from_element(field, array, i)) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static json_t *from_field(const ProtobufCMessage *message, const ProtobufCFieldDescriptor *field)
{
    const void *member = (const char *)message + field->offset;
    const void *quantifier = (const char *)message + field->quantifier_offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return from_array(field, *(const void *const *)member, *(const size_t *)quantifier);
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF && *(const uint32_t *)quantifier != field->id)
        return json_null();
    return from_element(field, member, 0);
}

static json_t *from_message(const ProtobufCMessage *message)
{
    if (!message)
        return json_null();
    json_t *object = json_object();
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        if (json_object_set_new(object, field->name, from_field(message, field)) != 0) {
            json_decref(object);
            return NULL;
        }
    }
    return object;
}

static bool print(json_t *value, FILE *stream, struct status *status)
{
    char *text = json_dumps(value, JSON_INDENT(2) | JSON_ENSURE_ASCII);
    json_decref(value);
    if (!text)
        return fail_memory(status);
    fprintf(stream, "%s\n", text);
    free(text);
    return true;
}

bool json_print_message(const ProtobufCMessage *message, FILE *stream, struct status *status)
{
    return print(from_message(message), stream, status);
}

bool json_print_list(const ProtobufCMessage *const *messages, size_t count, FILE *stream,
                     struct status *status)
{
    static const ProtobufCFieldDescriptor field = {.type = PROTOBUF_C_TYPE_MESSAGE};
    return print(from_array(&field, messages, count), stream, status);
}
