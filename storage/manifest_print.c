/* Prints a checkpoint's index and its manifest. Jansson's builders return NULL when they are given
 * NULL, so a failed allocation needs checking for only at the top of each document. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <jansson.h>

#include "common/base/checksum.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "storage/entries.h"
#include "storage/layout.h"
#include "storage/manifest.h"

/* Appends a value to an array. If that fails, the array is freed and becomes NULL. */
static void append(json_t **array, json_t *value)
{
    if (json_array_append_new(*array, value) != 0) {
        json_decref(*array);
        *array = NULL;
    }
}

static json_t *print_hex(uint64_t value)
{
    return json_sprintf("%016" PRIx64, value);
}

/* A count above 2^53 is printed as a string, since many readers of JSON hold numbers as doubles. */
static json_t *print_count(uint64_t value)
{
    return value <= UINT64_C(1) << 53 ? json_integer((json_int_t)value)
                                      : json_sprintf("%" PRIu64, value);
}

/* A real number is printed as a string, since JSON has no NaN and no single way to spell a
 * fraction. It gets the fewest digits, from 15 up, that read back exactly. */
static json_t *print_real(double value)
{
    char text[32] = "nan";
    for (int digits = 15; !isnan(value) && strtod(text, NULL) != value; digits++)
        text_format(text, sizeof text, "%.*g", digits, value);
    return json_string(text);
}

/* ---- The index */

struct index_printer {
    const struct manifest *manifest;
    const struct rule *first_rule; /* which the manifest names */
    Wire__Run *const *run;         /* the first run of the next tensor */
    struct span_iter entries;      /* at the first entry of the next array */
    size_t printed[MAX_SHARDS];    /* by shard: how many of its entries have been printed */
};

static json_t *print_run(uint32_t shard, uint64_t elements)
{
    return json_pack("{s:o, s:o}", "shard", print_count(shard), "elements", print_count(elements));
}

static json_t *print_array(struct index_printer *printer, uint32_t tensor, uint32_t array)
{
    struct span_iter *iter = &printer->entries;
    const Wire__Record *record = printer->manifest->record;
    const struct rule *rule = record_rule(record, tensor);
    uint64_t elements = array_elements(record->tensors[tensor], rule, array);
    uint32_t first_shard = iter->next.shard;
    json_t *checksums = json_array();
    for (; !span_iter_is_over(iter) && iter->next.tensor == tensor && iter->next.array == array;
         entry_skip(iter)) {
        uint32_t shard = iter->next.shard;
        const Wire__Receipt *receipt = printer->manifest->receipts[shard];
        size_t entry = printer->printed[shard]++;
        append(&checksums, print_hex(receipt->checksums[1 + entry])); /* the header's is first */
    }
    if (elements < record->tensors[tensor]->elements)
        return json_pack("{s:s, s:[o], s:o}", "name", array_name(rule, array), "runs",
                         print_run(first_shard, elements), "checksums", checksums);
    return json_pack("{s:s, s:o}", "name", array_name(rule, array), "checksums", checksums);
}

static json_t *print_values(const Wire__Record *record, uint32_t tensor)
{
    const struct rule *rule = record_rule(record, tensor);
    json_t *values = json_object();
    /* A buffer's rule is not written, so a reader could not tell which values it should have. */
    uint32_t count = record->tensors[tensor]->buffer ? 0 : rule->scalar_count;
    for (uint32_t i = 0; i < count; i++) {
        json_t *value = print_real((double)record_scalar(record, tensor, i));
        if (json_object_set_new(values, rule->scalars[i].name, value) != 0) {
            json_decref(values);
            return NULL;
        }
    }
    return values;
}

static json_t *print_tensor(struct index_printer *printer, uint32_t index)
{
    const Wire__Record *record = printer->manifest->record;
    const Wire__Tensor *tensor = record->tensors[index];
    json_t *shape = json_array();
    for (size_t i = 0; i < tensor->n_shape; i++)
        append(&shape, print_count(tensor->shape[i]));
    json_t *aliases = json_array();
    for (size_t i = 0; i < tensor->n_aliases; i++)
        append(&aliases, json_string(tensor->aliases[i]));
    json_t *runs = json_array();
    for (uint64_t left = tensor->elements; left > 0; printer->run++) {
        const Wire__Run *run = *printer->run;
        append(&runs, print_run(run->shard, run->elements));
        left -= run->elements;
    }
    json_t *arrays = json_array();
    for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++)
        if (record->arrays.data[index] >> array & 1)
            append(&arrays, print_array(printer, index, array));
    const struct rule *rule = record_rule(record, index);
    bool names_rule = rule != printer->first_rule && !tensor->buffer;
    /* The `*` leaves a key out if its value is NULL. */
    return json_pack("{s:s, s:o, s:s, s:o, s:b, s:o*, s:s*, s:o, s:o, s:o, s:o}", "name",
                     tensor->name, "aliases", aliases, "dtype",
                     dtype_name((enum dtype)tensor->dtype), "shape", shape, "buffer",
                     tensor->buffer, "optimizer", tensor->optimizer ? json_true() : NULL, "rule",
                     names_rule ? rule->name : NULL, "steps", print_count(record->steps[index]),
                     "values", print_values(record, index), "runs", runs, "arrays", arrays);
}

char *index_print(const struct manifest *manifest, size_t *bytes, struct status *status)
{
    const Wire__Record *record = manifest->record;
    struct index_printer printer = {manifest, record_first_rule(record), record->map->runs,
                                    .entries = span_iter_from_record(record)};
    span_iter_start(&printer.entries);
    char *text = NULL;
    FILE *stream = open_memstream(&text, bytes);
    bool ok = stream != NULL;
    for (uint32_t i = 0; ok && i < record->n_tensors; i++) {
        json_t *line = print_tensor(&printer, i);
        ok = line && json_dumpf(line, stream, JSON_COMPACT) == 0;
        if (ok)
            ok = fputc('\n', stream) != EOF;
        json_decref(line);
    }
    if (stream && fclose(stream) != 0)
        ok = false;
    if (!ok || !text) {
        free(text);
        status_set_memory(status);
        return NULL;
    }
    if (*bytes > MAX_MANIFEST_BYTES) {
        free(text);
        status_set(status, CODE_OUT_OF_RANGE,
                   INDEX_FILE " would pass the limit of %s; split the model among jobs",
                   text_bytes(MAX_MANIFEST_BYTES).text);
        return NULL;
    }
    return text;
}

/* ---- The manifest */

static json_t *print_file(const char *name, struct file_check file)
{
    if (file.bytes == 0)
        return json_null();
    return json_pack("{s:s, s:o, s:o}", "file", name, "bytes", print_count(file.bytes), "checksum",
                     print_hex(file.checksum));
}

static json_t *print_progress(const struct manifest *manifest)
{
    const Wire__Progress *progress = manifest->record->progress;
    if (!progress)
        return json_null();
    json_t *metrics = json_array();
    for (size_t i = 0; i < progress->n_metrics; i++)
        append(&metrics, json_pack("{s:s, s:o}", "name", progress->metrics[i]->name, "value",
                                   print_real(progress->metrics[i]->value)));
    json_t *extra = print_file(EXTRA_FILE, manifest->extra);
    return json_pack("{s:s, s:s, s:o, s:o, s:o, s:b, s:o}", "experiment", progress->experiment,
                     "trial", progress->trial, "step", print_count(progress->step), "batches",
                     print_count(progress->batches), "metrics", metrics, "larger_is_better",
                     progress->larger_is_better, "extra", extra);
}

static json_t *print_outcome(const Wire__Outcome *last)
{
    if (!last)
        return json_null();
    json_t *ranks = json_array();
    for (size_t i = 0; i < last->n_ranks; i++)
        append(&ranks, print_count(last->ranks[i]));
    return json_pack("{s:o, s:o, s:o, s:b, s:o}", "epoch", print_hex(last->epoch), "step",
                     print_count(last->step), "attempt", print_count(last->attempt), "skipped",
                     last->skipped, "ranks", ranks);
}

static json_t *print_cursor(const Wire__DataCursor *cursor)
{
    if (!cursor)
        return json_null();
    json_t *used = json_array();
    for (size_t i = 0; i < cursor->n_used; i++)
        append(&used, print_count(cursor->used[i]));
    const Wire__DataOrder *order = cursor->order;
    return json_pack("{s:o, s:b, s:o, s:o, s:o, s:o}", "length", print_count(order->length),
                     "shuffle", order->shuffle, "seed", print_count(order->seed), "data_epoch",
                     print_count(cursor->data_epoch), "first", print_count(cursor->first), "used",
                     used);
}

static json_t *print_shards(const struct manifest *manifest)
{
    json_t *shards = json_array();
    for (uint32_t shard = 0; shard < manifest->record->map->shards; shard++) {
        const Wire__Receipt *receipt = manifest->receipts[shard];
        append(&shards, json_pack("{s:s, s:o, s:o}", "file", layout_shard_file(shard).text, "bytes",
                                  print_count(receipt->bytes), "header_checksum",
                                  print_hex(receipt->checksums[0])));
    }
    return shards;
}

static json_t *print_ancestors(const Wire__Lineage *lineage)
{
    json_t *ancestors = json_array();
    for (size_t i = 0; i < lineage->n_ancestors; i++)
        append(&ancestors, json_pack("{s:o, s:o}", "id", print_count(lineage->ancestors[i]->id),
                                     "writer", print_hex(lineage->ancestors[i]->writer)));
    return ancestors;
}

static json_t *print_document(const struct manifest *manifest)
{
    const Wire__Record *record = manifest->record;
    const Wire__Lineage *lineage = record->lineage;
    const struct {
        const char *key;
        json_t *value;
    } members[] = {
        {"format", json_string(MANIFEST_FORMAT)},
        {"version", json_integer(MANIFEST_VERSION)},
        {"job", json_string(record->job)},
        {"id", print_count(manifest->id)},
        {"time", json_string(manifest->time)},
        {"history", print_hex(lineage->history)},
        {"writer", print_hex(lineage->writer)},
        {"process", json_string(manifest->process)},
        {"ancestors", print_ancestors(lineage)},
        {"restore", print_count(lineage->restore)},
        {"rule", json_string(record_first_rule(record)->name)},
        {"step", print_count(record->step)},
        {"skipped_steps", print_count(record->skipped_steps)},
        {"finite", json_boolean(!manifest->nonfinite)},
        {"skipping", json_boolean(record->skipping)},
        {"parked", json_boolean(record->parked)},
        {"progress", print_progress(manifest)},
        {"cursor", print_cursor(record->cursor)},
        {"run", print_hex(record->run)},
        {"last", print_outcome(record->last)},
        {"map", json_pack("{s:o, s:o}", "version", print_count(record->map->version),
                          "bucket_elements", print_count(record->map->bucket_elements))},
        {"index", print_file(INDEX_FILE, manifest->index)},
        {"shards", print_shards(manifest)},
    };
    json_t *json = json_object();
    /* The loop goes on after a failure, since each call takes over its value and frees it if need
     * be. */
    bool ok = true;
    for (size_t i = 0; i < sizeof members / sizeof *members; i++)
        ok &= json_object_set_new(json, members[i].key, members[i].value) == 0;
    if (ok)
        return json;
    json_decref(json);
    return NULL;
}

bool manifest_checksum(const json_t *json, uint64_t *checksum, struct status *status)
{
    char *text = json_dumps(json, JSON_COMPACT | JSON_SORT_KEYS);
    if (!text)
        return fail_memory(status);
    *checksum = XXH3_64bits(text, strlen(text));
    free(text);
    return true;
}

char *manifest_print(const struct manifest *manifest, size_t *bytes, struct status *status)
{
    json_t *json = print_document(manifest);
    uint64_t checksum;
    char *text = NULL;
    if (manifest_checksum(json, &checksum, status) &&
        json_object_set_new(json, "checksum", print_hex(checksum)) == 0)
        text = json_dumps(json, JSON_INDENT(1));
    json_decref(json);
    if (!text) {
        status_set_memory(status);
        return NULL;
    }
    /* A newline takes the place of the terminating zero. */
    *bytes = strlen(text) + 1;
    text[*bytes - 1] = '\n';
    return text;
}
