/* Reads typed values from the JSON of a manifest or an index, into the manifest's memory. The
 * parser notes its first failure and goes on with harmless values, so that its callers can follow
 * the document's shape. */
#pragma once

#include <jansson.h>

#include "storage/manifest.h"

struct parser {
    struct manifest *manifest;
    struct status status;
};

/* A value, and the key that it is under. */
struct node {
    const json_t *json;
    const char *key;
};

static inline struct node member(struct node object, const char *key)
{
    return (struct node){json_object_get(object.json, key), key};
}

static inline struct node element(struct node array, size_t index)
{
    return (struct node){json_array_get(array.json, index), array.key};
}

/* The caller frees the value. `line` is the number of the text's first. */
json_t *parser_load(struct parser *parser, const char *text, size_t bytes, size_t line);

/* Passes the parser's failure on, in words that follow the file's name. */
bool parser_conclude(const struct parser *parser, struct status *status);

void parser_expect(struct parser *parser, struct node node, bool sound);

/* Each is NULL if out of memory. The last has room for an array's elements, and sets `*count`. */
void *parser_allocate(struct parser *parser, size_t count, size_t each);
void *parser_new_message(struct parser *parser, const ProtobufCMessageDescriptor *type);
void *parser_new_array(struct parser *parser, struct node node, size_t each, size_t *count);

/* The first points into the JSON, and the second is a copy that outlives it. */
const char *peek_text(struct parser *parser, struct node node);
const char *parse_text(struct parser *parser, struct node node);
bool parse_flag(struct parser *parser, struct node node);
uint64_t parse_hex(struct parser *parser, struct node node);
uint64_t parse_count(struct parser *parser, struct node node);
uint32_t parse_small_count(struct parser *parser, struct node node);
double parse_real(struct parser *parser, struct node node);

/* From index_parse.c: the `tensors` of a manifest of version 1, whose other keys are parsed. */
void parse_version_1_tensors(struct parser *parser, struct node list);
