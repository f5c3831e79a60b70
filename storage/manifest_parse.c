/* Manifests from text. The parser notes its first failure and goes on with harmless values, so that
 * the code can follow the document's shape. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <jansson.h>

#include "common/limits.h"
#include "storage/entries.h"
#include "storage/layout.h"
#include "storage/manifest.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct parser {
    struct manifest *manifest;
    struct status status;
};

/* A value, and the key that it is under. */
struct node {
    const json_t *json;
    const char *key;
};

static struct node member(struct node object, const char *key)
{
    return (struct node){json_object_get(object.json, key), key};
}

static struct node element(struct node array, size_t index)
{
    return (struct node){json_array_get(array.json, index), array.key};
}

static void expect(struct parser *parser, struct node node, bool sound)
{
    if (!sound && !parser->status.code)
        status_set(&parser->status, CODE_DATA_LOSS, "'%s' is missing or wrong", node.key);
}

static void *allocate(struct parser *parser, size_t count, size_t each)
{
    void *memory = message_allocate(parser->manifest->memory, count * each);
    if (!memory)
        status_set_memory(&parser->status);
    return memory;
}

static void *new_message(struct parser *parser, const ProtobufCMessageDescriptor *type)
{
    void *message = allocate(parser, 1, type->sizeof_message);
    if (message)
        protobuf_c_message_init(type, message);
    return message;
}

/* Room for the array's elements. `*count` is 0 if there is none. */
static void *new_array(struct parser *parser, struct node node, size_t each, size_t *count)
{
    expect(parser, node, json_is_array(node.json));
    void *memory = allocate(parser, json_array_size(node.json), each);
    *count = memory ? json_array_size(node.json) : 0;
    return memory;
}

static const char *parse_text(struct parser *parser, struct node node)
{
    const char *text = json_string_value(node.json);
    expect(parser, node, text);
    return text ? text : "";
}

static bool parse_flag(struct parser *parser, struct node node)
{
    expect(parser, node, json_is_boolean(node.json));
    return json_is_true(node.json);
}

static uint64_t parse_digits(struct parser *parser, struct node node, int base)
{
    const char *text = parse_text(parser, node);
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, base);
    expect(parser, node, !errno && *text && !*end && !text[strspn(text, "0123456789abcdef")]);
    return value;
}

static uint64_t parse_count(struct parser *parser, struct node node)
{
    if (!json_is_integer(node.json))
        return parse_digits(parser, node, 10);
    expect(parser, node, json_integer_value(node.json) >= 0);
    return (uint64_t)json_integer_value(node.json);
}

static uint32_t parse_small_count(struct parser *parser, struct node node)
{
    uint64_t value = parse_count(parser, node);
    expect(parser, node, value <= UINT32_MAX);
    return (uint32_t)value;
}

static double parse_real(struct parser *parser, struct node node)
{
    const char *text = parse_text(parser, node);
    char *end;
    double value = strtod(text, &end);
    expect(parser, node, *text && !*end);
    return value;
}

/* A name is there for other readers. None but the usual one is followed, so none can lead out. */
static void expect_file(struct parser *parser, struct node object, const char *usual)
{
    const char *name = parse_text(parser, member(object, "file"));
    if (!parser->status.code && strcmp(name, usual) != 0)
        status_set(&parser->status, CODE_DATA_LOSS,
                   "it names the file '%.200s' in place of %s in its own folder", name, usual);
}

static Wire__Tensor *parse_tensor(struct parser *parser, struct node node)
{
    Wire__Tensor *tensor = new_message(parser, &wire__tensor__descriptor);
    if (!tensor)
        return NULL;
    tensor->name = parse_text(parser, member(node, "name"));
    tensor->buffer = parse_flag(parser, member(node, "buffer"));
    const char *type = parse_text(parser, member(node, "dtype"));
    for (enum dtype dtype = DTYPE_F32; dtype < DTYPE_COUNT; dtype++)
        if (strcmp(type, dtype_name(dtype)) == 0)
            tensor->dtype = (Wire__Dtype)dtype;
    struct node shape = member(node, "shape");
    tensor->shape = new_array(parser, shape, sizeof(uint64_t), &tensor->n_shape);
    for (size_t i = 0; i < tensor->n_shape; i++)
        tensor->shape[i] = parse_count(parser, element(shape, i));
    struct node aliases = member(node, "aliases");
    tensor->aliases = new_array(parser, aliases, sizeof(char *), &tensor->n_aliases);
    for (size_t i = 0; i < tensor->n_aliases; i++)
        tensor->aliases[i] = parse_text(parser, element(aliases, i));
    return tensor;
}

static uint8_t parse_arrays(struct parser *parser, struct node node, const struct rule *rule)
{
    unsigned set = 0;
    expect(parser, node, json_is_array(node.json));
    for (size_t i = 0; i < json_array_size(node.json); i++) {
        const char *name = parse_text(parser, element(node, i));
        uint32_t array = 0;
        struct status unknown;
        expect(parser, node,
               strcmp(name, "weights") == 0 || rule_find_array(rule, name, &array, &unknown));
        set |= 1U << array;
    }
    return (uint8_t)set;
}

static Wire__Map *parse_map(struct parser *parser, struct node root)
{
    struct node tensors = member(root, "tensors");
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(tensors.json); i++)
        count += json_array_size(member(element(tensors, i), "runs").json);
    Wire__Map *map = new_message(parser, &wire__map__descriptor);
    Wire__Run *run = allocate(parser, count, sizeof *run);
    if (!map || !run || !(map->runs = allocate(parser, count, sizeof(void *))))
        return NULL;
    map->version = parse_small_count(parser, member(member(root, "map"), "version"));
    map->bucket_elements =
        parse_small_count(parser, member(member(root, "map"), "bucket_elements"));
    map->shards = (uint32_t)json_array_size(member(root, "shards").json);
    for (size_t i = 0; i < json_array_size(tensors.json); i++) {
        struct node runs = member(element(tensors, i), "runs");
        for (size_t k = 0; k < json_array_size(runs.json); k++, run++) {
            wire__run__init(run);
            run->shard = parse_small_count(parser, member(element(runs, k), "shard"));
            run->elements = parse_count(parser, member(element(runs, k), "elements"));
            map->runs[map->n_runs++] = run;
        }
    }
    return map;
}

static void parse_tensors(struct parser *parser, struct node node, const struct rule *rule,
                          Wire__Record *record)
{
    record->tensors = new_array(parser, node, sizeof(void *), &record->n_tensors);
    record->steps = new_array(parser, node, sizeof(uint64_t), &record->n_steps);
    record->arrays.data = new_array(parser, node, 1, &record->arrays.len);
    if (rule->scalar)
        record->scalars = new_array(parser, node, sizeof(float), &record->n_scalars);
    for (size_t i = 0; !parser->status.code && i < record->n_tensors; i++) {
        record->tensors[i] = parse_tensor(parser, element(node, i));
        record->steps[i] = parse_count(parser, member(element(node, i), "steps"));
        record->arrays.data[i] = parse_arrays(parser, member(element(node, i), "arrays"), rule);
        if (rule->scalar)
            record->scalars[i] = (float)parse_real(parser, member(element(node, i), rule->scalar));
    }
}

static void parse_extra(struct parser *parser, struct node node)
{
    if (json_is_null(node.json))
        return;
    expect_file(parser, node, EXTRA_FILE);
    parser->manifest->extra_bytes = parse_count(parser, member(node, "bytes"));
    parser->manifest->extra_checksum = parse_digits(parser, member(node, "checksum"), 16);
    expect(parser, node, parser->manifest->extra_bytes <= MAX_EXTRA_BYTES);
}

static Wire__Progress *parse_progress(struct parser *parser, struct node node)
{
    Wire__Progress *progress = new_message(parser, &wire__progress__descriptor);
    if (!progress || json_is_null(node.json))
        return NULL;
    progress->experiment = parse_text(parser, member(node, "experiment"));
    progress->trial = parse_text(parser, member(node, "trial"));
    progress->step = parse_count(parser, member(node, "step"));
    progress->batches = parse_count(parser, member(node, "batches"));
    progress->larger_is_better = parse_flag(parser, member(node, "larger_is_better"));
    parse_extra(parser, member(node, "extra"));
    struct node metrics = member(node, "metrics");
    progress->metrics = new_array(parser, metrics, sizeof(void *), &progress->n_metrics);
    for (size_t i = 0; i < progress->n_metrics; i++) {
        Wire__Metric *metric = progress->metrics[i] =
            new_message(parser, &wire__metric__descriptor);
        if (!metric)
            return NULL;
        metric->name = parse_text(parser, member(element(metrics, i), "name"));
        metric->value = parse_real(parser, member(element(metrics, i), "value"));
    }
    return progress;
}

static Wire__Outcome *parse_outcome(struct parser *parser, struct node node)
{
    Wire__Outcome *last = new_message(parser, &wire__outcome__descriptor);
    if (!last || json_is_null(node.json))
        return NULL;
    last->epoch = parse_digits(parser, member(node, "epoch"), 16);
    last->step = parse_count(parser, member(node, "step"));
    last->attempt = parse_count(parser, member(node, "attempt"));
    last->skipped = parse_flag(parser, member(node, "skipped"));
    struct node ranks = member(node, "ranks");
    last->ranks = new_array(parser, ranks, sizeof(uint32_t), &last->n_ranks);
    for (size_t i = 0; i < last->n_ranks; i++)
        last->ranks[i] = parse_small_count(parser, element(ranks, i));
    return last;
}

static Wire__Record *parse_record(struct parser *parser, struct node root)
{
    Wire__Record *record = new_message(parser, &wire__record__descriptor);
    if (!record)
        return NULL;
    record->job = parse_text(parser, member(root, "job"));
    record->rule = parse_text(parser, member(root, "rule"));
    record->step = parse_count(parser, member(root, "step"));
    record->skipped_steps = parse_count(parser, member(root, "skipped_steps"));
    record->parked = parse_flag(parser, member(root, "parked"));
    record->progress = parse_progress(parser, member(root, "progress"));
    record->last = parse_outcome(parser, member(root, "last"));
    record->map = parse_map(parser, root);
    if (parser->status.code)
        return NULL;
    const struct rule *rule = rule_find(record->rule, &parser->status);
    if (rule)
        parse_tensors(parser, member(root, "tensors"), rule, record);
    else
        status_set(&parser->status, CODE_UNSUPPORTED,
                   "is for the rule '%.64s', which Stepwell " STEPWELL_VERSION
                   " does not have; use the release that wrote it",
                   record->rule);
    return record;
}

static Wire__Receipt *parse_receipt(struct parser *parser, struct node node, uint32_t shard)
{
    struct node entries = member(node, "entry_checksums");
    size_t count = 1 + json_array_size(entries.json);
    Wire__Receipt *receipt = new_message(parser, &wire__receipt__descriptor);
    if (!receipt || !(receipt->checksums = allocate(parser, count, sizeof(uint64_t))))
        return NULL;
    expect_file(parser, node, layout_shard_file(shard).text);
    receipt->bytes = parse_count(parser, member(node, "bytes"));
    receipt->n_checksums = count;
    receipt->checksums[0] = parse_digits(parser, member(node, "header_checksum"), 16);
    for (size_t i = 1; i < count; i++)
        receipt->checksums[i] = parse_digits(parser, element(entries, i - 1), 16);
    return receipt;
}

static bool parse_document(struct parser *parser, struct node root)
{
    struct manifest *manifest = parser->manifest;
    manifest->id = parse_count(parser, member(root, "id"));
    manifest->time = parse_text(parser, member(root, "time"));
    size_t count;
    struct node shards = member(root, "shards");
    manifest->receipts = new_array(parser, shards, sizeof(void *), &count);
    for (uint32_t shard = 0; shard < count; shard++)
        manifest->receipts[shard] = parse_receipt(parser, element(shards, shard), shard);
    manifest->record = parse_record(parser, root);
    return !parser->status.code && record_check(manifest->record, &parser->status) &&
           manifest_check_receipts(manifest, &parser->status);
}

/* The version comes before all else: a newer one may have changed even how it is summed. */
static bool check_envelope(struct parser *parser, struct node root)
{
    struct node format = member(root, "format");
    expect(parser, format, strcmp(parse_text(parser, format), MANIFEST_FORMAT) == 0);
    uint64_t version = parse_count(parser, member(root, "version"));
    if (!parser->status.code && version > MANIFEST_VERSION)
        return fail(&parser->status, CODE_UNSUPPORTED,
                    "has format version %llu, and Stepwell " STEPWELL_VERSION
                    " reads up to version %d; use the release that wrote it, or a later one",
                    (unsigned long long)version, MANIFEST_VERSION);
    expect(parser, member(root, "version"), version > 0);
    uint64_t stated = parse_digits(parser, member(root, "checksum"), 16);
    uint64_t actual;
    json_object_del(parser->manifest->json, "checksum");
    if (parser->status.code || !manifest_checksum(root.json, &actual, &parser->status))
        return false;
    /* A file name that leads out says more than a checksum does. */
    struct node shards = member(root, "shards");
    for (uint32_t shard = 0; shard < json_array_size(shards.json); shard++)
        expect_file(parser, element(shards, shard), layout_shard_file(shard).text);
    return !parser->status.code && (actual == stated || fail(&parser->status, CODE_DATA_LOSS,
                                                             "it does not match its own checksum"));
}

static bool load_json(struct parser *parser, const char *text, size_t bytes)
{
    size_t mark = strlen(BYTE_ORDER_MARK);
    if (bytes < mark || memcmp(text, BYTE_ORDER_MARK, mark) != 0)
        mark = 0;
    json_error_t error;
    errno = 0;
    parser->manifest->json = json_loadb(text + mark, bytes - mark, JSON_REJECT_DUPLICATES, &error);
    if (parser->manifest->json)
        return true;
    /* Jansson reports some failed allocations as bad syntax. */
    return errno == ENOMEM
               ? fail_memory(&parser->status)
               : fail(&parser->status, CODE_DATA_LOSS, "line %d is not JSON", error.line);
}

bool manifest_parse(struct manifest *manifest, const char *text, size_t bytes,
                    struct status *status)
{
    *manifest = (struct manifest){.memory = calloc(1, sizeof *manifest->memory)};
    if (!manifest->memory)
        return fail_memory(status);
    struct parser parser = {.manifest = manifest};
    if (load_json(&parser, text, bytes) &&
        check_envelope(&parser, (struct node){manifest->json, ""}) &&
        parse_document(&parser, (struct node){manifest->json, ""}))
        return true;
    *status = parser.status;
    if (status->code != CODE_UNSUPPORTED && status->code != CODE_EXHAUSTED)
        status_set(status, CODE_DATA_LOSS, "is damaged: %s", status->message);
    return false;
}

void manifest_free(struct manifest *manifest)
{
    json_decref(manifest->json);
    message_free(manifest->memory);
    *manifest = (struct manifest){0};
}

bool manifest_check_receipts(const struct manifest *manifest, struct status *status)
{
    struct {
        uint64_t bytes;
        size_t entries;
    } owned[MAX_SHARDS] = {0};
    struct walk walk = walk_of(manifest->record);
    for (walk_start(&walk); !walk_is_over(&walk); entry_skip(&walk)) {
        owned[walk.next.shard].bytes += entry_bytes(&walk);
        owned[walk.next.shard].entries++;
    }
    for (uint32_t shard = 0; shard < manifest->record->map->shards; shard++) {
        const Wire__Receipt *receipt = manifest->receipts[shard];
        if (receipt->n_checksums != 1 + owned[shard].entries ||
            receipt->bytes <= owned[shard].bytes)
            return fail(status, CODE_INVALID,
                        "the size and checksums of shard %u's file do not fit the map", shard);
    }
    return true;
}
