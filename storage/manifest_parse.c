/* Parses a manifest of either version, and checks it. */
#include <stdlib.h>
#include <string.h>

#include "common/base/limits.h"
#include "common/model/data_cursor.h"
#include "storage/entries.h"
#include "storage/layout.h"
#include "storage/parser.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Checks that an object's `file` is the expected name. The key is there for other programs that
 * read the format. Stepwell follows no other name, so none can lead out of the folder. */
static void expect_file(struct parser *parser, struct json_node object, const char *expected)
{
    const char *name = peek_text(parser, member(object, "file"));
    if (!parser->status.code && strcmp(name, expected) != 0)
        status_set(&parser->status, CODE_DATA_LOSS,
                   "it names the file '%.200s' in place of %s in its own folder", name, expected);
}

static struct file_check parse_file(struct parser *parser, struct json_node node, const char *name,
                                    uint64_t max_bytes)
{
    expect_file(parser, node, name);
    struct file_check file = {.bytes = parse_count(parser, member(node, "bytes"))};
    file.checksum = parse_hex(parser, member(node, "checksum"));
    parser_expect(parser, node, file.bytes > 0 && file.bytes <= max_bytes);
    return file;
}

static Wire__Progress *parse_progress(struct parser *parser, struct json_node node)
{
    Wire__Progress *progress = parser_new_message(parser, &wire__progress__descriptor);
    if (!progress || json_is_null(node.json))
        return NULL;
    progress->experiment = parse_text(parser, member(node, "experiment"));
    progress->trial = parse_text(parser, member(node, "trial"));
    progress->step = parse_count(parser, member(node, "step"));
    progress->batches = parse_count(parser, member(node, "batches"));
    progress->larger_is_better = parse_flag(parser, member(node, "larger_is_better"));
    if (!json_is_null(member(node, "extra").json))
        parser->manifest->extra =
            parse_file(parser, member(node, "extra"), EXTRA_FILE, MAX_EXTRA_BYTES);
    struct json_node metrics = member(node, "metrics");
    progress->metrics = parser_new_array(parser, metrics, sizeof(void *), &progress->n_metrics);
    for (size_t i = 0; i < progress->n_metrics; i++) {
        Wire__Metric *metric = parser_new_message(parser, &wire__metric__descriptor);
        if (!metric)
            return NULL;
        progress->metrics[i] = metric;
        metric->name = parse_text(parser, member(element(metrics, i), "name"));
        metric->value = parse_real(parser, member(element(metrics, i), "value"));
    }
    return progress;
}

static Wire__Outcome *parse_outcome(struct parser *parser, struct json_node node)
{
    Wire__Outcome *last = parser_new_message(parser, &wire__outcome__descriptor);
    if (!last || json_is_null(node.json))
        return NULL;
    last->epoch = parse_hex(parser, member(node, "epoch"));
    last->step = parse_count(parser, member(node, "step"));
    last->attempt = parse_count(parser, member(node, "attempt"));
    last->skipped = parse_flag(parser, member(node, "skipped"));
    struct json_node ranks = member(node, "ranks");
    last->ranks = parser_new_array(parser, ranks, sizeof(uint32_t), &last->n_ranks);
    parser_expect(parser, ranks, last->n_ranks <= MAX_TRAINERS);
    for (size_t i = 0; i < last->n_ranks; i++)
        last->ranks[i] = parse_small_count(parser, element(ranks, i));
    return last;
}

/* Parses one of `shards`. Only version 1 has the entries' checksums here; version 2 has them in the
 * index. */
static Wire__Receipt *parse_receipt(struct parser *parser, struct json_node node, uint32_t shard)
{
    struct json_node entries = member(node, "entry_checksums");
    size_t count = parser->manifest->version == 1 ? 1 + json_array_size(entries.json) : 1;
    Wire__Receipt *receipt = parser_new_message(parser, &wire__receipt__descriptor);
    if (!receipt)
        return NULL;
    receipt->checksums = parser_allocate(parser, count, sizeof(uint64_t));
    if (!receipt->checksums)
        return NULL;
    expect_file(parser, node, layout_shard_file(shard).text);
    receipt->bytes = parse_count(parser, member(node, "bytes"));
    receipt->n_checksums = count;
    receipt->checksums[0] = parse_hex(parser, member(node, "header_checksum"));
    for (size_t i = 1; i < count; i++)
        receipt->checksums[i] = parse_hex(parser, element(entries, i - 1));
    return receipt;
}

/* Parses the keys that both versions have. */
static void parse_common_keys(struct parser *parser, struct json_node root)
{
    struct manifest *manifest = parser->manifest;
    Wire__Record *record = parser_new_message(parser, &wire__record__descriptor);
    Wire__Map *map = parser_new_message(parser, &wire__map__descriptor);
    Wire__Lineage *lineage = parser_new_message(parser, &wire__lineage__descriptor);
    if (!record || !map || !lineage)
        return;
    manifest->record = record;
    record->map = map;
    record->lineage = lineage;
    manifest->id = parse_count(parser, member(root, "id"));
    manifest->time = parse_text(parser, member(root, "time"));
    record->job = parse_text(parser, member(root, "job"));
    manifest->rule = parse_text(parser, member(root, "rule"));
    record->step = parse_count(parser, member(root, "step"));
    record->skipped_steps = parse_count(parser, member(root, "skipped_steps"));
    record->parked = parse_flag(parser, member(root, "parked"));
    record->progress = parse_progress(parser, member(root, "progress"));
    record->last = parse_outcome(parser, member(root, "last"));
    map->version = parse_small_count(parser, member(member(root, "map"), "version"));
    map->bucket_elements =
        parse_small_count(parser, member(member(root, "map"), "bucket_elements"));

    size_t count;
    struct json_node shards = member(root, "shards");
    manifest->receipts = parser_new_array(parser, shards, sizeof(void *), &count);
    parser_expect(parser, shards, count > 0 && count <= MAX_SHARDS);
    for (; !parser->status.code && map->shards < count; map->shards++)
        manifest->receipts[map->shards] =
            parse_receipt(parser, element(shards, map->shards), map->shards);
    if (parser->status.code)
        return;
    if (name_check("job", record->job, MAX_JOB_NAME_BYTES, &parser->status))
        progress_check(record->progress, &parser->status);
}

static void parse_lineage(struct parser *parser, struct json_node root, Wire__Lineage *lineage)
{
    lineage->history = parse_hex(parser, member(root, "history"));
    lineage->writer = parse_hex(parser, member(root, "writer"));
    parser_expect(parser, member(root, "writer"), lineage->writer != 0);
    lineage->restore = parse_count(parser, member(root, "restore"));
    struct json_node ancestors = member(root, "ancestors");
    lineage->ancestors = parser_new_array(parser, ancestors, sizeof(void *), &lineage->n_ancestors);
    parser_expect(parser, ancestors, lineage->n_ancestors <= MAX_ANCESTORS);
    for (size_t i = 0; i < lineage->n_ancestors; i++) {
        Wire__CheckpointName *name = parser_new_message(parser, &wire__checkpoint_name__descriptor);
        if (!name)
            return;
        name->id = parse_count(parser, member(element(ancestors, i), "id"));
        name->writer = parse_hex(parser, member(element(ancestors, i), "writer"));
        lineage->ancestors[i] = name;
    }
}

static Wire__DataCursor *parse_cursor(struct parser *parser, struct json_node node)
{
    if (!node.json || json_is_null(node.json))
        return NULL;
    Wire__DataCursor *cursor = parser_new_message(parser, &wire__data_cursor__descriptor);
    Wire__DataOrder *order = parser_new_message(parser, &wire__data_order__descriptor);
    if (!cursor || !order)
        return NULL;
    order->length = parse_count(parser, member(node, "length"));
    order->shuffle = parse_flag(parser, member(node, "shuffle"));
    order->seed = parse_count(parser, member(node, "seed"));
    cursor->order = order;
    cursor->data_epoch = parse_count(parser, member(node, "data_epoch"));
    cursor->first = parse_count(parser, member(node, "first"));
    struct json_node used = member(node, "used");
    cursor->used = parser_new_array(parser, used, sizeof *cursor->used, &cursor->n_used);
    for (size_t i = 0; i < cursor->n_used; i++)
        cursor->used[i] = parse_count(parser, element(used, i));
    if (!parser->status.code)
        data_cursor_check(cursor, &parser->status);
    return cursor;
}

static void parse_version_2(struct parser *parser, struct json_node root)
{
    struct manifest *manifest = parser->manifest;
    manifest->process = parse_text(parser, member(root, "process"));
    manifest->nonfinite = !parse_flag(parser, member(root, "finite"));
    manifest->record->skipping = parse_flag(parser, member(root, "skipping"));
    manifest->index = parse_file(parser, member(root, "index"), INDEX_FILE, MAX_MANIFEST_BYTES);
    manifest->record->cursor = parse_cursor(parser, member(root, "cursor"));
    if (member(root, "run").json)
        manifest->record->run = parse_hex(parser, member(root, "run"));
    parse_lineage(parser, root, manifest->record->lineage);
}

static void parse_version_1(struct parser *parser, struct json_node root, uint64_t checksum)
{
    Wire__Record *record = parser->manifest->record;
    const Wire__Progress *progress = record->progress;
    /* Nothing says how two checkpoints of version 1 are related, so each begins a history of its
     * own, which is named by its checksum. */
    record->lineage->history = checksum;
    record->skipping = record->last && record->last->skipped;
    /* If the trainers had set no progress, version 1 wrote one that held only the step. */
    if (progress && progress->batches == progress->step && progress->n_metrics == 0 &&
        parser->manifest->extra.bytes == 0 && !*progress->experiment && !*progress->trial)
        record->progress = NULL;
    parse_version_1_tensors(parser, member(root, "tensors"));
}

/* Checks the format, the version and the checksum, and sets `*stated` to that checksum. The version
 * comes first, since a later one may have changed even how the checksum is computed. */
static bool check_version_and_checksum(struct parser *parser, json_t *json, uint64_t *stated)
{
    struct json_node root = {json, ""};
    struct json_node format = member(root, "format");
    parser_expect(parser, format, strcmp(peek_text(parser, format), MANIFEST_FORMAT) == 0);
    uint64_t version = parse_count(parser, member(root, "version"));
    if (!parser->status.code && version > MANIFEST_VERSION)
        return fail(&parser->status, CODE_UNSUPPORTED,
                    "has format version %llu, and Stepwell " STEPWELL_VERSION
                    " reads up to version %d; use the release that wrote it, or a later one",
                    (unsigned long long)version, MANIFEST_VERSION);
    parser_expect(parser, member(root, "version"), version > 0);
    parser->manifest->version = (uint32_t)version;

    *stated = parse_hex(parser, member(root, "checksum"));
    uint64_t actual;
    json_object_del(json, "checksum");
    if (parser->status.code || !manifest_checksum(root.json, &actual, &parser->status))
        return false;
    /* The file names are checked first, since a wrong name makes a more useful error than a wrong
     * checksum does. */
    struct json_node shards = member(root, "shards");
    for (uint32_t shard = 0; shard < json_array_size(shards.json); shard++)
        expect_file(parser, element(shards, shard), layout_shard_file(shard).text);
    if (parser->status.code)
        return false;
    if (actual != *stated)
        return fail(&parser->status, CODE_DATA_LOSS, "it does not match its own checksum");
    return true;
}

bool manifest_parse(struct manifest *manifest, const char *text, size_t bytes,
                    struct status *status)
{
    *manifest = (struct manifest){.process = "", .memory = calloc(1, sizeof *manifest->memory)};
    if (!manifest->memory)
        return fail_memory(status);
    /* An editor may have added a byte order mark. */
    size_t mark = strlen(BYTE_ORDER_MARK);
    if (bytes < mark || memcmp(text, BYTE_ORDER_MARK, mark) != 0)
        mark = 0;
    struct parser parser = {.manifest = manifest};
    json_t *json = parser_load(&parser, text + mark, bytes - mark, 1);
    struct json_node root = {json, ""};
    uint64_t checksum = 0;
    if (json && check_version_and_checksum(&parser, json, &checksum))
        parse_common_keys(&parser, root);
    if (!parser.status.code && manifest->version == 1)
        parse_version_1(&parser, root, checksum);
    else if (!parser.status.code)
        parse_version_2(&parser, root);
    json_decref(json);
    return parser_finish(&parser, status);
}

void manifest_free(struct manifest *manifest)
{
    message_free(manifest->memory);
    *manifest = (struct manifest){0};
}

bool manifest_check_receipts(const struct manifest *manifest, struct status *status)
{
    struct {
        uint64_t bytes;
        size_t entries;
    } owned[MAX_SHARDS] = {0};
    struct span_iter iter = span_iter_from_record(manifest->record);
    for (span_iter_start(&iter); !span_iter_is_over(&iter); entry_skip(&iter)) {
        owned[iter.next.shard].bytes += entry_bytes(&iter);
        owned[iter.next.shard].entries++;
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
