/* Parses a checkpoint's tensors: the lines of an index, or the list in a version 1 manifest. Each
 * line is parsed and dropped in turn, since parsed JSON takes ten times as much memory. */
#include <stdlib.h>
#include <string.h>

#include "common/base/limits.h"
#include "storage/entries.h"
#include "storage/parser.h"

struct tensor_parser {
    struct parser *parser;
    Wire__Record *record;
    const struct rule *manifest_rule;
    const struct rule *rule; /* of the tensor that is being parsed */
    size_t run_room;         /* how many runs the map has room for */
    uint64_t *checksums;     /* of every entry so far, in the span iterator's order */
    size_t checksum_count;
    size_t checksum_room;
    /* By tensor and array: the length of the array's own run, or 0 if it has none. */
    uint64_t (*own_lengths)[1 + RULE_MAX_MOMENTS];
};

/* Returns the list, or a larger copy of it, with room for one more item. Returns NULL if out of
 * memory. */
static void *make_room(struct parser *parser, void *list, size_t count, size_t *room,
                       size_t item_bytes)
{
    if (count < *room)
        return list;
    *room = 2 * count + 16;
    void *larger = parser_allocate(parser, *room, item_bytes);
    if (larger && count > 0)
        memcpy(larger, list, count * item_bytes);
    return larger;
}

static Wire__Tensor *parse_description(struct parser *parser, struct json_node node)
{
    Wire__Tensor *tensor = parser_new_message(parser, &wire__tensor__descriptor);
    if (!tensor)
        return NULL;
    tensor->name = parse_text(parser, member(node, "name"));
    tensor->buffer = parse_flag(parser, member(node, "buffer"));
    if (member(node, "optimizer").json)
        tensor->optimizer = parse_flag(parser, member(node, "optimizer"));
    const char *type = peek_text(parser, member(node, "dtype"));
    for (enum dtype dtype = DTYPE_F32; dtype < DTYPE_COUNT; dtype++)
        if (strcmp(type, dtype_name(dtype)) == 0)
            tensor->dtype = (Wire__Dtype)dtype;
    struct json_node shape = member(node, "shape");
    tensor->shape = parser_new_array(parser, shape, sizeof(uint64_t), &tensor->n_shape);
    for (size_t i = 0; i < tensor->n_shape; i++)
        tensor->shape[i] = parse_count(parser, element(shape, i));
    struct json_node aliases = member(node, "aliases");
    tensor->aliases = parser_new_array(parser, aliases, sizeof(char *), &tensor->n_aliases);
    for (size_t i = 0; i < tensor->n_aliases; i++)
        tensor->aliases[i] = parse_text(parser, element(aliases, i));
    return tensor;
}

static void parse_runs(struct tensor_parser *tensors, struct json_node runs)
{
    struct parser *parser = tensors->parser;
    Wire__Map *map = tensors->record->map;
    for (size_t i = 0; i < json_array_size(runs.json); i++) {
        Wire__Run *run = parser_new_message(parser, &wire__run__descriptor);
        Wire__Run **list =
            make_room(parser, map->runs, map->n_runs, &tensors->run_room, sizeof(void *));
        if (!run || !list)
            return;
        run->shard = parse_small_count(parser, member(element(runs, i), "shard"));
        run->elements = parse_count(parser, member(element(runs, i), "elements"));
        map->runs = list;
        map->runs[map->n_runs++] = run;
    }
}

/* Parses an array's name, and returns its number. */
static uint32_t parse_array_name(const struct tensor_parser *tensors, struct json_node node)
{
    const char *name = peek_text(tensors->parser, node);
    uint32_t array = 0;
    struct status unknown;
    if (strcmp(name, "weights") != 0) {
        bool is_moment = rule_find_array(tensors->rule, name, &array, &unknown);
        parser_expect(tensors->parser, node, is_moment);
    }
    return array;
}

/* Parses the keys of a tensor that both versions have. `values` is the object that holds the rule's
 * scalars. */
static void parse_tensor(struct tensor_parser *tensors, size_t index, struct json_node node,
                         struct json_node values)
{
    struct parser *parser = tensors->parser;
    Wire__Record *record = tensors->record;
    record->tensors[index] = parse_description(parser, node);
    record->steps[index] = parse_count(parser, member(node, "steps"));
    record->arrays.data[index] = 0;
    record->rules.data[index] = rule_number(tensors->rule);
    bool is_buffer = record->tensors[index] && record->tensors[index]->buffer;
    for (uint32_t i = 0; i < RULE_MAX_SCALARS; i++) {
        const char *name = is_buffer ? NULL : tensors->rule->scalars[i].name;
        record->scalars[index * RULE_MAX_SCALARS + i] =
            name ? (float)parse_real(parser, member(values, name)) : 0;
    }
    parse_runs(tensors, member(node, "runs"));
    parser_expect(parser, member(node, "arrays"), json_is_array(member(node, "arrays").json));
}

/* Returns NULL if this release has no such rule, or if the parser has failed. */
static const struct rule *find_rule(struct parser *parser, const char *name)
{
    if (parser->status.code)
        return NULL;
    const struct rule *rule = rule_find(name, &parser->status);
    if (!rule)
        status_set(&parser->status, CODE_UNSUPPORTED,
                   "is for the rule '%.64s', which Stepwell " STEPWELL_VERSION
                   " does not have; use the release that wrote it",
                   name);
    return rule;
}

/* Finds the manifest's rule, and makes room in the record for `count` tensors. */
static bool start_tensors(struct tensor_parser *tensors, struct parser *parser, size_t count)
{
    Wire__Record *record = parser->manifest->record;
    const struct rule *rule = find_rule(parser, parser->manifest->rule);
    *tensors = (struct tensor_parser){parser, record, .manifest_rule = rule, .rule = rule};
    if (!rule)
        return false;
    record->n_tensors = record->n_steps = record->arrays.len = record->rules.len = count;
    record->n_scalars = count * RULE_MAX_SCALARS;
    record->tensors = parser_allocate(parser, count, sizeof(void *));
    record->steps = parser_allocate(parser, count, sizeof(uint64_t));
    record->arrays.data = parser_allocate(parser, count, 1);
    record->rules.data = parser_allocate(parser, count, 1);
    record->scalars = parser_allocate(parser, record->n_scalars, sizeof(float));
    return !parser->status.code;
}

void parse_version_1_tensors(struct parser *parser, struct json_node list)
{
    struct tensor_parser tensors;
    parser_expect(parser, list, json_is_array(list.json));
    if (parser->status.code || !start_tensors(&tensors, parser, json_array_size(list.json)))
        return;
    for (size_t i = 0; !parser->status.code && i < json_array_size(list.json); i++) {
        struct json_node arrays = member(element(list, i), "arrays");
        parse_tensor(&tensors, i, element(list, i), element(list, i));
        for (size_t k = 0; k < json_array_size(arrays.json); k++)
            tensors.record->arrays.data[i] |=
                (uint8_t)(1U << parse_array_name(&tensors, element(arrays, k)));
    }
    if (!parser->status.code && record_check(tensors.record, &parser->status))
        manifest_check_receipts(parser->manifest, &parser->status);
}

/* ---- The index */

/* Refuses any key of the object that is not in `known`, which ends with NULL. The format has keys
 * for states that this release cannot hold, and to ignore one of those would lose state. */
static void refuse_other_keys(struct parser *parser, struct json_node node,
                              const char *const *known)
{
    json_t *object = (json_t *)node.json;
    for (void *item = json_object_iter(object); item; item = json_object_iter_next(object, item)) {
        const char *const *key = known;
        while (*key && strcmp(*key, json_object_iter_key(item)) != 0)
            key++;
        if (!*key && !parser->status.code)
            status_set(&parser->status, CODE_UNSUPPORTED,
                       "uses the key '%.64s', which Stepwell " STEPWELL_VERSION
                       " does not have; use the release that wrote it",
                       json_object_iter_key(item));
    }
}

static void parse_checksums(struct tensor_parser *tensors, struct json_node list)
{
    struct parser *parser = tensors->parser;
    for (size_t i = 0; !parser->status.code && i < json_array_size(list.json); i++) {
        tensors->checksums = make_room(parser, tensors->checksums, tensors->checksum_count,
                                       &tensors->checksum_room, sizeof(uint64_t));
        if (tensors->checksums)
            tensors->checksums[tensors->checksum_count++] = parse_hex(parser, element(list, i));
    }
}

/* Returns the length of an array that has runs of its own. It must have just one, in the shard of
 * its tensor's first run. */
static uint64_t parse_own_run(struct parser *parser, struct json_node runs,
                              struct json_node tensor_runs)
{
    uint32_t shard = parse_small_count(parser, member(element(runs, 0), "shard"));
    uint32_t first_shard = parse_small_count(parser, member(element(tensor_runs, 0), "shard"));
    parser_expect(parser, runs, json_array_size(runs.json) == 1 && shard == first_shard);
    return parse_count(parser, member(element(runs, 0), "elements"));
}

/* Checks that just those moments have runs of their own that their rules make shorter than their
 * tensors, and that the lengths agree. The record has been checked. */
static void check_own_lengths(const struct tensor_parser *tensors)
{
    const Wire__Record *record = tensors->record;
    for (size_t i = 0; i < record->n_tensors; i++) {
        for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++) {
            uint64_t length = array_elements(record->tensors[i], record_rule(record, i), array);
            bool is_short =
                record->arrays.data[i] >> array & 1 && length < record->tensors[i]->elements;
            parser_expect(tensors->parser, (struct json_node){.key = "runs"},
                          tensors->own_lengths[i][array] == (is_short ? length : 0));
        }
    }
}

static void parse_line(struct tensor_parser *tensors, size_t index, struct json_node line)
{
    static const char *const tensor_keys[] = {"name",   "aliases", "dtype",     "shape",
                                              "buffer", "rule",    "steps",     "values",
                                              "runs",   "arrays",  "optimizer", NULL};
    static const char *const array_keys[] = {"name", "runs", "checksums", NULL};
    struct parser *parser = tensors->parser;
    struct json_node arrays = member(line, "arrays");
    refuse_other_keys(parser, line, tensor_keys);
    memset(tensors->own_lengths[index], 0, sizeof *tensors->own_lengths);
    tensors->rule = tensors->manifest_rule;
    if (member(line, "rule").json)
        tensors->rule = find_rule(parser, peek_text(parser, member(line, "rule")));
    if (!tensors->rule)
        return;
    const char *value_keys[RULE_MAX_SCALARS + 1] = {0};
    for (uint32_t i = 0; i < tensors->rule->scalar_count; i++)
        value_keys[i] = tensors->rule->scalars[i].name;
    refuse_other_keys(parser, member(line, "values"), value_keys);
    parse_tensor(tensors, index, line, member(line, "values"));
    for (size_t i = 0; i < json_array_size(arrays.json); i++) {
        struct json_node array = element(arrays, i);
        refuse_other_keys(parser, array, array_keys);
        uint32_t number = parse_array_name(tensors, member(array, "name"));
        uint8_t bit = (uint8_t)(1U << number);
        /* The arrays must come in the files' order, and each only once. */
        parser_expect(parser, arrays, bit > tensors->record->arrays.data[index]);
        tensors->record->arrays.data[index] |= bit;
        if (member(array, "runs").json)
            tensors->own_lengths[index][number] =
                parse_own_run(parser, member(array, "runs"), member(line, "runs"));
        parse_checksums(tensors, member(array, "checksums"));
    }
}

/* Gives each shard's receipt the checksums of the entries in its file. */
static void distribute_checksums(const struct tensor_parser *tensors)
{
    struct parser *parser = tensors->parser;
    Wire__Receipt **receipts = parser->manifest->receipts;
    size_t counts[MAX_SHARDS] = {0};
    size_t total = 0;
    struct span_iter all = span_iter_from_record(tensors->record);
    span_iter_start(&all);
    /* Counting stops once it passes the number of checksums, as a damaged shape may be huge. */
    for (struct span_iter iter = all; !span_iter_is_over(&iter) && total <= tensors->checksum_count;
         entry_skip(&iter), total++)
        counts[iter.next.shard]++;
    parser_expect(parser, (struct json_node){.key = "checksums"}, total == tensors->checksum_count);
    for (uint32_t shard = 0; !parser->status.code && shard < tensors->record->map->shards;
         shard++) {
        uint64_t *checksums = parser_allocate(parser, 1 + counts[shard], sizeof *checksums);
        if (!checksums)
            return;
        checksums[0] = receipts[shard]->checksums[0];
        receipts[shard]->checksums = checksums;
    }
    for (size_t i = 0; !parser->status.code && i < tensors->checksum_count; i++, entry_skip(&all)) {
        Wire__Receipt *receipt = receipts[all.next.shard];
        receipt->checksums[receipt->n_checksums++] = tensors->checksums[i];
    }
}

bool index_parse(struct manifest *manifest, const char *text, size_t bytes, struct status *status)
{
    const char *end = text + bytes;
    size_t count = 0;
    for (const char *at = text; (at = memchr(at, '\n', (size_t)(end - at))); at++)
        count++;
    struct parser parser = {.manifest = manifest};
    struct tensor_parser tensors;
    if (!start_tensors(&tensors, &parser, count))
        return parser_finish(&parser, status);
    tensors.own_lengths = parser_allocate(&parser, count, sizeof *tensors.own_lengths);
    for (size_t i = 0; !parser.status.code && i < count; i++) {
        const char *line_end = memchr(text, '\n', (size_t)(end - text));
        json_t *line = parser_load(&parser, text, (size_t)(line_end - text), i + 1);
        if (line)
            parse_line(&tensors, i, (struct json_node){line, ""});
        json_decref(line);
        text = line_end + 1;
    }
    if (!parser.status.code && record_check(manifest->record, &parser.status))
        check_own_lengths(&tensors);
    if (!parser.status.code)
        distribute_checksums(&tensors);
    if (!parser.status.code)
        manifest_check_receipts(manifest, &parser.status);
    return parser_finish(&parser, status);
}
