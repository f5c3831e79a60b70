/* Fuzzes a checkpoint's files. An input is a manifest, which manifest_mutate.c keeps in good
 * syntax. A manifest of version 2 has its index's lines under an extra key, so that they are
 * mutated too.
 *
 * Stepwell parses no safetensors header: it writes them from a model, and knows them again by their
 * checksums. So the model of each small manifest is saved, read back, exported and then damaged,
 * and every header is checked against the format's rules. */
#include <stdlib.h>
#include <string.h>

#include <jansson.h>

#include "client/cli/model_file.h"
#include "common/model/map.h"
#include "common/model/optimizer_state.h"
#include "storage/entries.h"
#include "storage/layout.h"
#include "storage/manifest.h"
#include "tests/fuzz/inline_storage.h"

#define FOLDER "job/00000001-0000000000000001"
#define LINES_KEY "tensors"
#define MANIFEST FOLDER "/" MANIFEST_FILE
#define KIND(name) WIRE__STORAGE_REQUEST__KIND__KIND_##name

enum {
    SMALL_BYTES = 64 << 10,
    SMALL_SHARDS = 16,
};

static uint8_t elements[SMALL_BYTES];
static struct model_file exported;

/* ---- Headers */

/* Checks one tensor's entry, which must begin at `start`, and returns where it ends. */
static uint64_t entry_end(const json_t *entry, uint64_t start)
{
    const char *dtype;
    json_t *shape;
    json_int_t begin;
    json_int_t end;
    ensure(json_unpack((json_t *)entry, "{s:s, s:o, s:[II!] !}", "dtype", &dtype, "shape", &shape,
                       "data_offsets", &begin, &end) == 0);
    uint64_t bits = strtoul(dtype + strcspn(dtype, "1368"), NULL, 10);
    uint64_t bytes = bits ? bits / 8 : 1;
    for (size_t i = 0; i < json_array_size(shape); i++)
        bytes *= (uint64_t)json_integer_value(json_array_get(shape, i));
    ensure((uint64_t)begin == start && (uint64_t)end == start + bytes);
    return start + bytes;
}

static void check_header(const uint8_t *start, uint64_t file_bytes)
{
    uint64_t length = input_number(&(struct input){start, 8}, 8);
    ensure(length % 8 == 0 && 8 + length <= file_bytes);
    json_t *header = json_loadb((const char *)start + 8, length, JSON_REJECT_DUPLICATES, NULL);
    ensure(json_object_del(header, "__metadata__") == 0);
    uint64_t end = 0;
    for (void *item = json_object_iter(header); item; item = json_object_iter_next(header, item))
        end = entry_end(json_object_iter_value(item), end);
    ensure(8 + length + end == file_bytes);
    json_decref(header);
}

/* In place of client/cli/atomic_file.c. */
bool atomic_file_write(struct atomic_file *file, uint64_t offset, const void *data, size_t bytes,
                       struct status *status)
{
    (void)file, (void)status;
    ensure(offset + bytes <= exported.bytes);
    if (offset == 0)
        check_header(data, exported.bytes);
    return true;
}

/* ---- Storage requests */

/* Runs a request, and returns the link on which its answers wait. */
static struct link *run_request(Wire__StorageRequest__Kind kind, Wire__StorageRequest request)
{
    struct link *near;
    struct link *far;
    ensure(link_pair(&wire__frame__descriptor, &wire__frame__descriptor, &near, &far));
    request.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&wire__storage_request__descriptor);
    request.kind = kind;
    request.job = "job";
    request.checkpoint = kind != KIND(BEGIN) && kind != KIND(LIST);
    request.writer = 1;
    frame_send(near, (struct round_id){0}, &request.base, NULL);
    struct span_iter iter = {0};
    if (kind == KIND(WRITE))
        iter = entries_of_shard(request.record, request.shard);
    for (; !span_iter_is_over(&iter); entry_skip(&iter)) {
        struct iovec part = {elements + iter.next.first, entry_bytes(&iter)};
        span_iter_send(&iter, near, &(struct payload){&part, 1, part.iov_len, NULL});
    }
    inline_storage_serve(far, NULL);
    return near;
}

/* Drops the answers, closes the link, and returns the request's code. */
static enum code finish_request(struct link *link)
{
    while (link->waiting)
        link_skip(link);
    enum code code = link->status.code;
    link_close(link, NULL);
    return code;
}

static struct iovec shard_file(uint32_t shard)
{
    return memory_store_get(layout_join(FOLDER, layout_shard_file(shard).text).text);
}

static void save(Wire__Record *record)
{
    struct link *links[SMALL_SHARDS];
    Wire__Receipt *receipts[SMALL_SHARDS];
    uint32_t shards = record->map->shards;
    static Wire__Lineage lineage = WIRE__LINEAGE__INIT;
    record->lineage = record->lineage ? record->lineage : &lineage;
    record->lineage->writer = 1;
    ensure(finish_request(run_request(KIND(BEGIN), (Wire__StorageRequest){0})) == CODE_OK);
    for (uint32_t shard = 0; shard < shards; shard++) {
        links[shard] =
            run_request(KIND(WRITE), (Wire__StorageRequest){.record = record, .shard = shard});
        ensure(links[shard]->waiting);
        receipts[shard] = message_frame(links[shard]->waiting)->receipt;
        check_header(shard_file(shard).iov_base, shard_file(shard).iov_len);
    }
    Wire__StorageRequest commit = {.record = record, .n_receipts = shards, .receipts = receipts};
    ensure(finish_request(run_request(KIND(COMMIT), commit)) == CODE_OK);
    for (uint32_t shard = 0; shard < shards; shard++)
        finish_request(links[shard]);
}

static bool verify(void)
{
    struct link *link = run_request(KIND(VERIFY), (Wire__StorageRequest){0});
    ensure(link->waiting);
    bool whole = !message_frame(link->waiting)->checkpoint->damage[0];
    ensure(finish_request(link) == CODE_OK);
    return whole;
}

/* Reads the checkpoint as a single shard would, and exports the weights as they come. */
static enum code read_back(Wire__Record record, enum dtype dtype)
{
    record.map = NULL;
    struct status status;
    struct model model = record_model(&record);
    bool exporting =
        model_file_begin(&exported, NULL, &model, record.arrays.data, dtype, 1, &status);
    ensure(exporting || status.code == CODE_INVALID);
    struct link *link = run_request(KIND(READ), (Wire__StorageRequest){.record = &record});
    struct span_iter iter = entries_of_shard(&record, 0);
    for (; link->waiting; link_skip(link)) {
        struct span span = iter.next;
        span.count = span_iter_check(&iter, link->waiting, DTYPE_F32, &status);
        const struct payload *payload = &link->waiting->payload;
        ensure(span.count > 0 &&
               memcmp(payload->parts->iov_base, elements + span.first, payload->bytes) == 0);
        if (exporting && span.array == 0 && span.tensor < model.count)
            ensure(model_file_write(&exported, span, payload, &status));
        span_iter_advance(&iter, span.count);
    }
    model_file_free(&exported);
    enum code code = finish_request(link);
    ensure(code == CODE_OK ? span_iter_is_over(&iter) : code == CODE_DATA_LOSS);
    return code;
}

/* ---- Manifests */

/* Gives a parsed manifest of version 2 the tensors that the input lists. */
static bool parse_lines(struct manifest *manifest, struct input input, struct status *status)
{
    json_t *json = json_loadb((const char *)input.data, input.size, 0, NULL);
    const json_t *lines = json_object_get(json, LINES_KEY);
    char *text;
    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);
    for (size_t i = 0; i < json_array_size(lines); i++) {
        json_dumpf(json_array_get(lines, i), stream, JSON_COMPACT | JSON_ENCODE_ANY);
        fputc('\n', stream);
    }
    fclose(stream);
    bool ok = index_parse(manifest, text, bytes, status);
    free(text);
    json_decref(json);
    return ok;
}

/* Checks that the printed manifest parses, and then prints the same again. */
static void check_printing(struct manifest manifest)
{
    struct status status;
    struct manifest again;
    size_t bytes[4];
    manifest.record->lineage->writer |= 1;
    manifest.index.bytes = 1;
    char *texts[4] = {manifest_print(&manifest, &bytes[0], &status),
                      index_print(&manifest, &bytes[1], &status)};
    ensure(texts[0] && texts[1]);
    ensure(manifest_parse(&again, texts[0], bytes[0], &status));
    ensure(index_parse(&again, texts[1], bytes[1], &status));
    texts[2] = manifest_print(&again, &bytes[2], &status);
    texts[3] = index_print(&again, &bytes[3], &status);
    for (size_t i = 0; i < 2; i++) {
        ensure(texts[2 + i] && bytes[i] == bytes[2 + i] &&
               memcmp(texts[i], texts[2 + i], bytes[i]) == 0);
        free(texts[i]);
        free(texts[2 + i]);
    }
    manifest_free(&again);
}

/* Saves, reads and damages the manifest's model. The manifest's id, which nothing else uses,
 * chooses the type of the export and the place of the damage. */
static void check_files(const struct manifest *manifest, struct input text)
{
    Wire__Record *record = manifest->record;
    enum dtype dtype = (enum dtype)(manifest->id % (DTYPE_F16 + 1));
    save(record);
    ensure(verify());
    ensure(read_back(*record, dtype) == CODE_OK);

    struct iovec file = shard_file((uint32_t)(manifest->id % record->map->shards));
    uint8_t *victim = (uint8_t *)file.iov_base + manifest->id / 4 % file.iov_len;
    *victim ^= 1;
    ensure(!verify());
    read_back(*record, dtype);
    *victim ^= 1;

    /* The input's own sizes and checksums need not be those of the files. */
    memory_store_put(MANIFEST, text.data, text.size);
    verify();
    read_back(*record, dtype);
}

static bool is_small(const Wire__Record *record)
{
    uint64_t count = 0;
    for (size_t i = 0; i < record->n_tensors; i++)
        count += record->tensors[i]->elements;
    return count <= SMALL_BYTES / 16 && record->map->shards <= SMALL_SHARDS;
}

void target_run(struct input input)
{
    struct manifest manifest;
    struct status status;
    bool parsed = manifest_parse(&manifest, (const char *)input.data, input.size, &status);
    if (parsed && manifest.version != 1)
        parsed = parse_lines(&manifest, input, &status);
    if (parsed) {
        check_printing(manifest);
        if (is_small(manifest.record))
            check_files(&manifest, input);
        memory_store_put(MANIFEST, input.data, input.size);
        finish_request(run_request(KIND(OPEN), (Wire__StorageRequest){0}));
        finish_request(run_request(KIND(LIST), (Wire__StorageRequest){0}));
    } else {
        ensure(status.code == CODE_DATA_LOSS || status.code == CODE_UNSUPPORTED);
    }
    manifest_free(&manifest);
    memory_store_clear();
}

/* Adds the stored manifest as a seed, with its index's lines in it and a checksum that agrees. */
static void add_stored_as_seed(void)
{
    struct iovec manifest = memory_store_get(MANIFEST);
    struct iovec index = memory_store_get(FOLDER "/" INDEX_FILE);
    json_t *json = json_loadb(manifest.iov_base, manifest.iov_len, 0, NULL);
    json_t *lines = json_array();
    json_error_t read;
    for (size_t at = 0; at + 1 < index.iov_len; at += (size_t)read.position)
        json_array_append_new(lines, json_loadb((char *)index.iov_base + at, index.iov_len - at,
                                                JSON_DISABLE_EOF_CHECK, &read));
    json_object_set_new(json, LINES_KEY, lines);
    json_object_del(json, "checksum");
    uint64_t checksum;
    struct status status;
    ensure(manifest_checksum(json, &checksum, &status));
    json_object_set_new(json, "checksum", json_sprintf("%016llx", (unsigned long long)checksum));
    char *text = json_dumps(json, 0);
    seed_add("", 0, text, strlen(text));
    free(text);
    json_decref(json);
}

static void add_seed(const char *rule, uint8_t arrays, uint32_t shards)
{
    struct status status;
    struct model model = {0};
    Wire__Tensor tensor = WIRE__TENSOR__INIT;
    tensor.name = "count";
    tensor.dtype = WIRE__DTYPE__DTYPE_INT64;
    tensor.buffer = true;
    ensure(model_add(&model, &tensor, &status));
    tensor = (Wire__Tensor)WIRE__TENSOR__INIT;
    tensor.name = "wide";
    tensor.dtype = WIRE__DTYPE__DTYPE_BFLOAT16;
    tensor.n_shape = 2;
    tensor.shape = (uint64_t[]){shards > 1 ? 343 : 5, 3};
    tensor.n_aliases = 1;
    tensor.aliases = (const char *[]){"tied"};
    ensure(model_add(&model, &tensor, &status));

    Wire__Metric metric = WIRE__METRIC__INIT;
    metric.name = "loss";
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.n_metrics = 1;
    progress.metrics = (Wire__Metric *[]){&metric};
    progress.extra = (ProtobufCBinaryData){shards - 1, elements};
    Wire__Outcome last = WIRE__OUTCOME__INIT;
    last.n_ranks = 1;
    last.ranks = &shards;
    Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
    order.length = 10;
    order.shuffle = true;
    order.seed = UINT64_MAX;
    Wire__DataCursor cursor = WIRE__DATA_CURSOR__INIT;
    cursor.order = &order;
    cursor.data_epoch = 2;
    cursor.first = 20;
    cursor.used = (uint64_t[]){20, 23, 28, 31};
    cursor.n_used = 4;
    Wire__Record record = WIRE__RECORD__INIT;
    record.job = "job";
    uint8_t rules[] = {0, rule_number(rule_find(rule, &status))};
    record.rules = (ProtobufCBinaryData){model.count, rules};
    record.n_tensors = record.n_steps = model.count;
    record.n_scalars = model.count * RULE_MAX_SCALARS;
    record.tensors = model.tensors;
    record.steps = (uint64_t[]){0, 7};
    record.scalars = (float[]){0, 0, 0.5F, 0.25F};
    record.arrays = (ProtobufCBinaryData){model.count, (uint8_t[]){ARRAYS_WEIGHTS, arrays}};
    record.map = map_make(&model, (uint8_t[]){false, true}, NULL, shards);
    record.progress = &progress;
    record.last = &last;
    record.cursor = shards > 1 ? &cursor : NULL;
    record.run = shards - 1;
    ensure(record.map);
    Wire__Tensor text = WIRE__TENSOR__INIT;
    text.name = "text";
    text.dtype = WIRE__DTYPE__DTYPE_UINT8;
    text.elements = 1;
    text.buffer = text.optimizer = true;
    Wire__OptimizerState state = WIRE__OPTIMIZER_STATE__INIT;
    state.tensors = (Wire__Tensor *[]){&text};
    state.n_tensors = shards == 2;
    struct message *whole = record_with_optimizer_state(&record, &state);
    ensure(whole);
    save((Wire__Record *)whole->body);
    message_free(whole);
    add_stored_as_seed();
    memory_store_clear();
    free(record.map);
    model_free(&model);
}

void target_prepare(void)
{
    json_object_seed(1);
    unsigned seed = 1;
    for (size_t i = 0; i < sizeof elements; i++)
        elements[i] = (uint8_t)rand_r(&seed);
    json_t *version_1 = json_load_file(VERSION_1_MANIFEST, 0, NULL);
    char *text = json_dumps(version_1, 0);
    ensure(text);
    seed_add("", 0, text, strlen(text));
    free(text);
    json_decref(version_1);
    add_seed("sgd", 1, 1);
    add_seed("nadam", 7, 2);
    add_seed("rmsprop", 15, 10);
    add_seed("asgd", 3, 1);
    add_seed("adafactor", 7, 2);
}
