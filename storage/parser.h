/* Reads typed values from the JSON of a manifest or an index, into the manifest's memory.
 *
 * A parser records its first failure and goes on returning harmless values. So its callers can
 * follow the shape of the document, and check for a failure only now and then. */
#pragma once

#include <jansson.h>

#include "storage/manifest.h"

struct parser {
    struct manifest *manifest;
    struct status status;
};

/* A JSON value, which is NULL if it is missing, and the key that names it in errors. */
struct json_node {
    const json_t *json;
    const char *key;
};

static inline struct json_node member(struct json_node object, const char *key)
{
    return (struct json_node){json_object_get(object.json, key), key};
}

static inline struct json_node element(struct json_node array, size_t index)
{
    return (struct json_node){json_array_get(array.json, index), array.key};
}

/* Parses JSON text that starts at line `first_line` of its file. The caller frees the value. */
json_t *parser_load(struct parser *parser, const char *text, size_t bytes, size_t first_line);

/* Returns whether all went well. If not, it sets `status` to a message that is worded to follow the
 * file's name. */
bool parser_finish(const struct parser *parser, struct status *status);

/* Records that the node is missing or wrong, unless the condition holds. */
void parser_expect(struct parser *parser, struct json_node node, bool condition);

/* These allocate from the manifest's memory, and return NULL if there is none left. */
void *parser_allocate(struct parser *parser, size_t count, size_t item_bytes);
void *parser_new_message(struct parser *parser, const ProtobufCMessageDescriptor *type);
/* This one makes room for an item for each element of a JSON array, and sets `*count`. */
void *parser_new_array(struct parser *parser, struct json_node node, size_t item_bytes,
                       size_t *count);

/* Returns a string that points into the JSON. */
const char *peek_text(struct parser *parser, struct json_node node);
/* Returns a copy of a string, which outlives the JSON. */
const char *parse_text(struct parser *parser, struct json_node node);

bool parse_flag(struct parser *parser, struct json_node node);
uint64_t parse_hex(struct parser *parser, struct json_node node);
/* A count is a JSON integer or, if it is large, a string of decimal digits. */
uint64_t parse_count(struct parser *parser, struct json_node node);
uint32_t parse_small_count(struct parser *parser, struct json_node node);
/* A real number is always a string. */
double parse_real(struct parser *parser, struct json_node node);

/* Parses the `tensors` of a version 1 manifest, once its other keys are parsed. index_parse.c
 * defines this, since the list has much in common with an index. */
void parse_version_1_tensors(struct parser *parser, struct json_node list);
