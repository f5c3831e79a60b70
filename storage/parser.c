#include "storage/parser.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

json_t *parser_load(struct parser *parser, const char *text, size_t bytes, size_t line)
{
    json_error_t error;
    errno = 0;
    json_t *json = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
    /* Jansson reports some failed allocations as bad syntax. */
    if (!json && errno == ENOMEM)
        status_set_memory(&parser->status);
    else if (!json)
        status_set(&parser->status, CODE_DATA_LOSS, "line %zu is not JSON",
                   line + (size_t)error.line - 1);
    return json;
}

bool parser_conclude(const struct parser *parser, struct status *status)
{
    if (!parser->status.code)
        return true;
    *status = parser->status;
    if (status->code != CODE_UNSUPPORTED && status->code != CODE_EXHAUSTED)
        status_set(status, CODE_DATA_LOSS, "is damaged: %s", status->message);
    return false;
}

void parser_expect(struct parser *parser, struct node node, bool sound)
{
    if (!sound && !parser->status.code)
        status_set(&parser->status, CODE_DATA_LOSS, "'%s' is missing or wrong", node.key);
}

void *parser_allocate(struct parser *parser, size_t count, size_t each)
{
    void *memory = message_allocate(parser->manifest->memory, count * each);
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

void *parser_new_array(struct parser *parser, struct node node, size_t each, size_t *count)
{
    parser_expect(parser, node, json_is_array(node.json));
    void *memory = parser_allocate(parser, json_array_size(node.json), each);
    *count = memory ? json_array_size(node.json) : 0;
    return memory;
}

const char *peek_text(struct parser *parser, struct node node)
{
    const char *text = json_string_value(node.json);
    parser_expect(parser, node, text);
    return text ? text : "";
}

const char *parse_text(struct parser *parser, struct node node)
{
    const char *text = peek_text(parser, node);
    char *copy = parser_allocate(parser, strlen(text) + 1, 1);
    if (!copy)
        return "";
    stpcpy(copy, text);
    return copy;
}

bool parse_flag(struct parser *parser, struct node node)
{
    parser_expect(parser, node, json_is_boolean(node.json));
    return json_is_true(node.json);
}

static uint64_t parse_digits(struct parser *parser, struct node node, int base)
{
    const char *text = peek_text(parser, node);
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, base);
    parser_expect(parser, node,
                  !errno && *text && !*end && !text[strspn(text, "0123456789abcdef")]);
    return value;
}

uint64_t parse_hex(struct parser *parser, struct node node)
{
    return parse_digits(parser, node, 16);
}

uint64_t parse_count(struct parser *parser, struct node node)
{
    if (!json_is_integer(node.json))
        return parse_digits(parser, node, 10);
    parser_expect(parser, node, json_integer_value(node.json) >= 0);
    return (uint64_t)json_integer_value(node.json);
}

uint32_t parse_small_count(struct parser *parser, struct node node)
{
    uint64_t value = parse_count(parser, node);
    parser_expect(parser, node, value <= UINT32_MAX);
    return (uint32_t)value;
}

double parse_real(struct parser *parser, struct node node)
{
    const char *text = peek_text(parser, node);
    char *end;
    double value = strtod(text, &end);
    parser_expect(parser, node, *text && !*end);
    return value;
}
