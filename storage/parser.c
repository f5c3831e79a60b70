#include "storage/parser.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

json_t *parser_load(struct parser *parser, const char *text, size_t bytes, size_t first_line)
{
    json_error_t error;
    errno = 0;
    json_t *json = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
    /* Jansson reports some failed allocations as bad syntax. */
    if (!json && errno == ENOMEM)
        status_set_memory(&parser->status);
    else if (!json)
        status_set(&parser->status, CODE_DATA_LOSS, "line %zu is not JSON",
                   first_line + (size_t)error.line - 1);
    return json;
}

bool parser_finish(const struct parser *parser, struct status *status)
{
    if (!parser->status.code)
        return true;
    *status = parser->status;
    if (status->code != CODE_UNSUPPORTED && status->code != CODE_EXHAUSTED)
        status_set(status, CODE_DATA_LOSS, "is damaged: %s", status->message);
    return false;
}

void parser_expect(struct parser *parser, struct json_node node, bool condition)
{
    if (!condition && !parser->status.code)
        status_set(&parser->status, CODE_DATA_LOSS, "'%s' is missing or wrong", node.key);
}

void *parser_allocate(struct parser *parser, size_t count, size_t item_bytes)
{
    void *memory = message_allocate(parser->manifest->memory, count * item_bytes);
    if (!memory)
        status_set_memory(&parser->status);
    return memory;
}

void *parser_new_message(struct parser *parser, const ProtobufCMessageDescriptor *type)
{
    void *message = parser_allocate(parser, 1, type->sizeof_message);
    if (message)
        protobuf_c_message_init(type, message);
    return message;
}

void *parser_new_array(struct parser *parser, struct json_node node, size_t item_bytes,
                       size_t *count)
{
    parser_expect(parser, node, json_is_array(node.json));
    void *memory = parser_allocate(parser, json_array_size(node.json), item_bytes);
    *count = memory ? json_array_size(node.json) : 0;
    return memory;
}

const char *peek_text(struct parser *parser, struct json_node node)
{
    const char *text = json_string_value(node.json);
    parser_expect(parser, node, text);
    return text ? text : "";
}

const char *parse_text(struct parser *parser, struct json_node node)
{
    const char *text = peek_text(parser, node);
    char *copy = parser_allocate(parser, strlen(text) + 1, 1);
    if (!copy)
        return "";
    stpcpy(copy, text);
    return copy;
}

bool parse_flag(struct parser *parser, struct json_node node)
{
    parser_expect(parser, node, json_is_boolean(node.json));
    return json_is_true(node.json);
}

/* Parses a string of digits only. strtoull() alone would also take spaces, a sign or "0x". */
static uint64_t parse_digits(struct parser *parser, struct json_node node, int base)
{
    const char *text = peek_text(parser, node);
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, base);
    parser_expect(parser, node,
                  !errno && *text && !*end && !text[strspn(text, "0123456789abcdef")]);
    return value;
}

uint64_t parse_hex(struct parser *parser, struct json_node node)
{
    return parse_digits(parser, node, 16);
}

uint64_t parse_count(struct parser *parser, struct json_node node)
{
    if (!json_is_integer(node.json))
        return parse_digits(parser, node, 10);
    parser_expect(parser, node, json_integer_value(node.json) >= 0);
    return (uint64_t)json_integer_value(node.json);
}

uint32_t parse_small_count(struct parser *parser, struct json_node node)
{
    uint64_t value = parse_count(parser, node);
    parser_expect(parser, node, value <= UINT32_MAX);
    return (uint32_t)value;
}

double parse_real(struct parser *parser, struct json_node node)
{
    const char *text = peek_text(parser, node);
    char *end;
    double value = strtod(text, &end);
    parser_expect(parser, node, *text && !*end);
    return value;
}
