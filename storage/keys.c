#include "storage/keys.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <yaml.h>

#define SECTION "checkpoint_storage"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NOT_A_MAPPING "it holds no keys; write such as `type: s3` and `bucket: name`"

enum {
    MAX_FILE_BYTES = 4 << 20
};

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot + 1, extension) == 0;
}

bool keys_is_file(const char *value)
{
    return has_extension(value, "yaml") || has_extension(value, "yml") ||
           has_extension(value, "json");
}

/* Checks a key that stands beside the section, where only an experiment's other settings belong. */
static bool check_outer_key(const char *key, key_test *is_storage_key, struct status *status)
{
    if (is_storage_key(key))
        return fail(status, CODE_INVALID,
                    "the key '%s' is beside '" SECTION
                    "', where it would be ignored; indent it, so that it is inside",
                    key);
    return true;
}

/* ---- JSON */

static bool parse_json(const char *text, size_t bytes, key_test *is_storage_key, json_t **keys,
                       struct status *status)
{
    size_t mark = strlen(BYTE_ORDER_MARK);
    if (bytes < mark || memcmp(text, BYTE_ORDER_MARK, mark) != 0)
        mark = 0;
    json_error_t error;
    json_t *root = json_loadb(text + mark, bytes - mark, JSON_REJECT_DUPLICATES, &error);
    if (!root) {
        /* Jansson quotes the text near the error, which may be a secret. A repeated key is not. */
        char *quotation = strstr(error.text, " near '");
        if (quotation && json_error_code(&error) != json_error_duplicate_key)
            *quotation = '\0';
        return fail(status, CODE_INVALID, "line %d: %s; it must be plain JSON, in UTF-8",
                    error.line, error.text);
    }
    json_t *section = json_object_get(root, SECTION);
    *keys = json_incref(section ? section : root);
    bool ok = true;
    if (!json_is_object(*keys))
        ok = fail(status, CODE_INVALID, NOT_A_MAPPING);
    for (void *item = json_object_iter(root); ok && section && item;
         item = json_object_iter_next(root, item))
        ok = check_outer_key(json_object_iter_key(item), is_storage_key, status);
    json_decref(root);
    return ok;
}

/* ---- YAML */

static const char *scalar_text(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : "";
}

/* Converts a value to JSON. libyaml leaves it to its caller to decide whether a scalar without
 * quotes is a null, a number or text. */
static json_t *yaml_to_json(const yaml_node_t *node)
{
    if (node->type != YAML_SCALAR_NODE)
        return json_array();
    const char *text = scalar_text(node);
    if (node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE) {
        if (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0)
            return json_null();
        json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
        if (value)
            return value;
    }
    return json_stringn(text, node->data.scalar.length);
}

static bool fail_repeated(const yaml_node_t *key, struct status *status)
{
    return fail(status, CODE_INVALID, "line %zu: the key '%.64s' is given twice; keep one",
                key->start_mark.line + 1, scalar_text(key));
}

/* Finds the mapping that holds the keys: the section if there is one, and otherwise the root. */
static bool find_section(yaml_document_t *document, key_test *is_storage_key,
                         const yaml_node_t **section, struct status *status)
{
    const yaml_node_t *root = yaml_document_get_root_node(document);
    *section = root;
    if (!root || root->type != YAML_MAPPING_NODE)
        return fail(status, CODE_INVALID, NOT_A_MAPPING);
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         pair < root->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(document, pair->key);
        if (strcmp(scalar_text(key), SECTION) != 0)
            continue;
        if (*section != root)
            return fail_repeated(key, status);
        *section = yaml_document_get_node(document, pair->value);
    }
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         *section != root && pair < root->data.mapping.pairs.top; pair++)
        if (!check_outer_key(scalar_text(yaml_document_get_node(document, pair->key)),
                             is_storage_key, status))
            return false;
    if ((*section)->type != YAML_MAPPING_NODE)
        return fail(status, CODE_INVALID, NOT_A_MAPPING);
    return true;
}

static bool collect_keys(yaml_document_t *document, key_test *is_storage_key, json_t **keys,
                         struct status *status)
{
    const yaml_node_t *section;
    if (!find_section(document, is_storage_key, &section, status))
        return false;
    *keys = json_object();
    for (const yaml_node_pair_t *pair = section->data.mapping.pairs.start;
         pair < section->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(document, pair->key);
        if (json_object_get(*keys, scalar_text(key)))
            return fail_repeated(key, status);
        if (strcmp(scalar_text(key), "<<") == 0)
            return fail(status, CODE_INVALID, "line %zu: '<<' is not merged; write its keys out",
                        key->start_mark.line + 1);
        if (json_object_set_new(*keys, scalar_text(key),
                                yaml_to_json(yaml_document_get_node(document, pair->value))) != 0)
            return fail_memory(status);
    }
    return true;
}

static bool load_document(yaml_parser_t *parser, yaml_document_t *document, struct status *status)
{
    if (yaml_parser_load(parser, document))
        return true;
    if (parser->error == YAML_MEMORY_ERROR)
        return fail_memory(status);
    if (parser->error == YAML_READER_ERROR)
        return fail(status, CODE_INVALID, "byte %zu: %s; save it as UTF-8", parser->problem_offset,
                    parser->problem);
    return fail(status, CODE_INVALID, "line %zu: %s; it must be YAML, indented with spaces",
                parser->problem_mark.line + 1, parser->problem);
}

/* Refuses a second document, unless it is the empty one that an editor may leave after a last
 * "---". */
static bool check_no_second_document(yaml_parser_t *parser, struct status *status)
{
    yaml_document_t document;
    if (!load_document(parser, &document, status))
        return false;
    const yaml_node_t *root = yaml_document_get_root_node(&document);
    bool empty = !root || (root->type == YAML_SCALAR_NODE && !*scalar_text(root));
    yaml_document_delete(&document);
    if (!empty)
        return fail(status, CODE_INVALID, "it holds more than one YAML document; keep one");
    return true;
}

static bool parse_yaml(const char *text, size_t bytes, key_test *is_storage_key, json_t **keys,
                       struct status *status)
{
    yaml_parser_t parser;
    yaml_document_t document;
    if (!yaml_parser_initialize(&parser))
        return fail_memory(status);
    yaml_parser_set_input_string(&parser, (const unsigned char *)text, bytes);
    bool ok = load_document(&parser, &document, status);
    if (ok) {
        ok = check_no_second_document(&parser, status);
        if (ok)
            ok = collect_keys(&document, is_storage_key, keys, status);
        yaml_document_delete(&document);
    }
    yaml_parser_delete(&parser);
    return ok;
}

/* ---- The file */

/* Reads the file into `text`, which has room for MAX_FILE_BYTES + 1. */
static bool read_file(const char *path, char *text, size_t *bytes, struct status *status)
{
    FILE *file = fopen(path, "re");
    *bytes = file ? fread(text, 1, MAX_FILE_BYTES + 1, file) : 0;
    bool ok = true;
    if (!file || ferror(file))
        ok = fail(status, CODE_INVALID, "it cannot be read: %s; check its name and permissions",
                  strerror(errno));
    else if (*bytes > MAX_FILE_BYTES)
        ok = fail(status, CODE_INVALID,
                  "it is over the limit of %d MiB; put the keys in a file of their own",
                  MAX_FILE_BYTES >> 20);
    if (file)
        fclose(file);
    return ok;
}

json_t *keys_read(const char *path, key_test *is_storage_key, struct status *status)
{
    char *text = malloc(MAX_FILE_BYTES + 1);
    if (!text) {
        status_set_memory(status);
        return NULL;
    }
    json_t *keys = NULL;
    size_t bytes;
    bool ok = read_file(path, text, &bytes, status);
    if (ok && has_extension(path, "json"))
        ok = parse_json(text, bytes, is_storage_key, &keys, status);
    else if (ok)
        ok = parse_yaml(text, bytes, is_storage_key, &keys, status);
    free(text);
    if (!ok) {
        json_decref(keys);
        return NULL;
    }
    return keys;
}
