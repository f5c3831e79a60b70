#include "tests/fuzz/edit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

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

/* Returns a copy of `old`, cut or padded with zeros. */
static void *resize(struct message *memory, const void *old, size_t old_bytes, size_t bytes)
{
    void *fresh = message_allocate(memory, bytes);
    ensure(fresh);
    memset(fresh, 0, bytes);
    if (old_bytes > 0)
        memcpy(fresh, old, old_bytes < bytes ? old_bytes : bytes);
    return fresh;
}

static ProtobufCMessage *blank_body(struct message *memory, const ProtobufCMessageDescriptor *type)
{
    ProtobufCMessage *body = resize(memory, NULL, 0, type->sizeof_message);
    protobuf_c_message_init(type, body);
    return body;
}

struct message *blank_message(const ProtobufCMessageDescriptor *type)
{
    struct message *message = calloc(1, sizeof *message);
    ensure(message);
    message->body = blank_body(message, type);
    return message;
}

/* ---- Values */

static uint64_t edit_number(uint64_t old, struct input *input)
{
    uint8_t how = input_byte(input);
    uint64_t small = how >> 2;
    switch (how & 3) {
    case 0:
        return small;
    case 1:
        return old + small - 32;
    case 2:
        return (UINT64_C(2) << small) - input_byte(input) % 3;
    default:
        return input_number(input, 1 + small % 8);
    }
}

static const char *draw_text(struct message *memory, struct input *input)
{
    static const char *const words[] = {
        "",      "job",  "other", "wide",    "narrow",     "tied",         "count",
        "sgd",   "adam", "nadam", "exp_avg", "exp_avg_sq", "s:1",          "s:2",
        "../..", "%s%n", "\xff",  "\"\n\33", "\xc3\xa9\t", "__metadata__", "momentum_buffer"};
    uint8_t how = input_byte(input);
    if (how < 128)
        return words[how % COUNT(words)];
    if (how < 192)
        return "\xff\"\n\33%s";
    if (how < 224) {
        struct input text = input_take(input, how % 32);
        return resize(memory, text.data, text.size, text.size + 1);
    }
    /* The length is near a power of two, as the limits on lengths are, and the characters have two
     * bytes each, which a careless cut would split. */
    size_t length = ((size_t)16 << how % 8) - how / 8 % 4;
    char *text = resize(memory, NULL, 0, length + 1);
    for (size_t i = 0; i < length; i++)
        text[length - 1 - i] = i + 1 == length && i % 2 == 0 ? 'e' : "\xa9\xc3"[i % 2];
    return text;
}

static void edit_bytes(struct message *memory, ProtobufCBinaryData *bytes, struct input *input)
{
    uint8_t how = input_byte(input);
    size_t length = how & 1 ? how >> 1 : bytes->len;
    *bytes = (ProtobufCBinaryData){length, resize(memory, bytes->data, bytes->len, length)};
    if (length > 0)
        bytes->data[(how >> 1) % length] = input_byte(input);
}

static void edit_body(struct message *memory, ProtobufCMessage *body, struct input *input);

static void edit_value(struct message *memory, const ProtobufCFieldDescriptor *field, void *place,
                       struct input *input)
{
    static const double reals[] = {0, 1, 2, -1, 0.5, 1e-40, 3e38, INFINITY, -INFINITY, NAN};
    if (field->type == PROTOBUF_C_TYPE_MESSAGE)
        edit_body(memory, *(ProtobufCMessage **)place, input);
    else if (field->type == PROTOBUF_C_TYPE_STRING)
        *(const char **)place = draw_text(memory, input);
    else if (field->type == PROTOBUF_C_TYPE_BYTES)
        edit_bytes(memory, place, input);
    else if (field->type == PROTOBUF_C_TYPE_BOOL)
        *(protobuf_c_boolean *)place = !*(protobuf_c_boolean *)place;
    else if (field->type == PROTOBUF_C_TYPE_DOUBLE)
        *(double *)place = input_choice(input, reals);
    else if (field->type == PROTOBUF_C_TYPE_FLOAT)
        *(float *)place = (float)input_choice(input, reals);
    else if (value_bytes(field->type) == 8)
        *(uint64_t *)place = edit_number(*(uint64_t *)place, input);
    else
        *(uint32_t *)place = (uint32_t)edit_number(*(uint32_t *)place, input);
}

static void clear_value(struct message *memory, const ProtobufCFieldDescriptor *field, void *place)
{
    memset(place, 0, value_bytes(field->type));
    if (field->type == PROTOBUF_C_TYPE_MESSAGE)
        *(ProtobufCMessage **)place = blank_body(memory, field->descriptor);
    else if (field->type == PROTOBUF_C_TYPE_STRING)
        *(const char **)place = "";
}

/* ---- Fields */

/* Edits an element, cuts the list short, or lengthens it with a new element or with copies. */
static void edit_list(struct message *memory, const ProtobufCFieldDescriptor *field, char **list,
                      size_t *count, struct input *input)
{
    static const size_t copies[] = {1, 1, 2, 8, 16, 64, 1024};
    size_t each = value_bytes(field->type);
    uint8_t how = input_byte(input);
    size_t index = *count ? (size_t)(how >> 2) % *count : 0;
    if (*count == 0 || (how & 3) == 1) {
        *list = resize(memory, *list, *count * each, (*count + 1) * each);
        index = (*count)++;
        clear_value(memory, field, *list + index * each);
    } else if ((how & 3) == 2) {
        *count = index;
        return;
    } else if ((how & 3) == 3 && *count < 64) {
        size_t total = *count + input_choice(input, copies);
        *list = resize(memory, *list, *count * each, total * each);
        while (*count < total)
            memcpy(*list + (*count)++ * each, *list + index * each, each);
        return;
    }
    edit_value(memory, field, *list + index * each, input);
}

/* Returns whether the field is an alternative of a oneof that is not in use. */
static bool is_left_out(const ProtobufCMessage *body, const ProtobufCFieldDescriptor *field)
{
    return field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF &&
           *(const uint32_t *)((const char *)body + field->quantifier_offset) != field->id;
}

/* Chooses the field to edit. Most of a Frame's fields are alternatives. The one in use is chosen
 * most often, and then its neighbours, which travel on the same kind of call. */
static const ProtobufCFieldDescriptor *choose_field(const ProtobufCMessage *body, uint8_t choice)
{
    const ProtobufCMessageDescriptor *type = body->descriptor;
    for (unsigned i = 0; choice < 192 && i < type->n_fields; i++) {
        if (!(type->fields[i].flags & PROTOBUF_C_FIELD_FLAG_ONEOF) ||
            is_left_out(body, &type->fields[i]))
            continue;
        if (choice >= 176)
            return &type->fields[choice % 3]; /* the round id */
        if (choice < 128)
            return &type->fields[i];
        return &type->fields[(i + type->n_fields * 4 + choice % 9 - 4) % type->n_fields];
    }
    return &type->fields[choice % 64 % type->n_fields];
}

static void edit_body(struct message *memory, ProtobufCMessage *body, struct input *input)
{
    if (body->descriptor->n_fields == 0)
        return;
    uint8_t choice = input_byte(input);
    const ProtobufCFieldDescriptor *field = choose_field(body, choice);
    if (strcmp(field->name, "payload") == 0)
        return; /* a payload travels beside the body */
    trace("  edit of %s.%s", body->descriptor->short_name, field->name);
    void *place = (char *)body + field->offset;
    void *quantifier = (char *)body + field->quantifier_offset;
    bool nested = field->type == PROTOBUF_C_TYPE_MESSAGE;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        edit_list(memory, field, place, quantifier, input);
    } else if (is_left_out(body, field)) {
        *(uint32_t *)quantifier = field->id;
        clear_value(memory, field, place);
        edit_value(memory, field, place, input);
    } else if (nested && *(void **)place && choice >= 224) {
        *(void **)place = NULL;
    } else {
        if (nested && !*(void **)place)
            clear_value(memory, field, place);
        edit_value(memory, field, place, input);
    }
}

void edit_message(struct message *message, struct input *input)
{
    edit_body(message, message->body, input);
}

/* ---- Inspecting */

/* Returns whether `test` is true of each of the body's values of a type that is kept by pointer. */
static bool each_passes(const ProtobufCMessage *body, ProtobufCType type,
                        bool (*test)(const void *))
{
    for (unsigned i = 0; i < body->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &body->descriptor->fields[i];
        if (field->type != type || is_left_out(body, field))
            continue;
        void *const *values = (void *const *)((const char *)body + field->offset);
        size_t count = 1;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(const size_t *)((const char *)body + field->quantifier_offset);
            values = *values;
        }
        for (size_t k = 0; k < count; k++)
            if (values[k] && !test(values[k]))
                return false;
    }
    return true;
}

static bool is_known(const void *body)
{
    return ((const ProtobufCMessage *)body)->n_unknown_fields == 0 &&
           each_passes(body, PROTOBUF_C_TYPE_MESSAGE, is_known);
}

bool has_unknown_fields(const ProtobufCMessage *body)
{
    return !is_known(body);
}

static bool is_utf8(const void *text)
{
    return text_is_utf8(text);
}

static bool body_is_utf8(const void *body)
{
    return each_passes(body, PROTOBUF_C_TYPE_STRING, is_utf8) &&
           each_passes(body, PROTOBUF_C_TYPE_MESSAGE, body_is_utf8);
}

bool strings_are_utf8(const ProtobufCMessage *body)
{
    return body_is_utf8(body);
}
