/* Manifests to text. Jansson's builders take NULL and hand it on, so a failed allocation needs
 * looking for only at the top. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <jansson.h>

#include "common/checksum.h"
#include "common/text.h"
#include "storage/layout.h"
#include "storage/manifest.h"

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

/* Many readers of JSON hold numbers as doubles. */
static json_t *print_count(uint64_t value)
{
    return value <= UINT64_C(1) << 53 ? json_integer((json_int_t)value)
                                      : json_sprintf("%" PRIu64, value);
}

/* As text, since JSON has no NaN and no one way to spell a fraction. */
static json_t *print_real(double value)
{
    char text[32] = "nan";
    for (int digits = 15; !isnan(value) && strtod(text, NULL) != value; digits++)
        text_format(text, sizeof text, "%.*g", digits, value);
    return json_string(text);
}

static json_t *print_arrays(unsigned set, const struct rule *rule)
{
    json_t *names = json_array();
    for (unsigned array = 0; set >> array; array++)
        if (set >> array & 1)
            append(&names, json_string(array ? rule->moments[array - 1] : "weights"));
    return names;
}

/* `*run` is the tensor's first, and becomes the next tensor's. */
static json_t *print_tensor(const Wire__Record *record, const struct rule *rule, size_t index,
                            Wire__Run *const **run)
{
    const Wire__Tensor *tensor = record->tensors[index];
    json_t *shape = json_array();
    for (size_t i = 0; i < tensor->n_shape; i++)
        append(&shape, print_count(tensor->shape[i]));
    json_t *aliases = json_array();
    for (size_t i = 0; i < tensor->n_aliases; i++)
        append(&aliases, json_string(tensor->aliases[i]));
    json_t *runs = json_array();
    for (uint64_t left = tensor->elements; left > 0; left -= (*(*run)++)->elements)
        append(&runs, json_pack("{s:o, s:o}", "shard", print_count((**run)->shard), "elements",
                                print_count((**run)->elements)));
    json_t *json =
        json_pack("{s:s, s:o, s:s, s:o, s:b, s:o, s:o, s:o}", "name", tensor->name, "aliases",
                  aliases, "dtype", dtype_name((enum dtype)tensor->dtype), "shape", shape, "buffer",
                  tensor->buffer, "steps", print_count(record->steps[index]), "arrays",
                  print_arrays(record->arrays.data[index], rule), "runs", runs);
    if (!rule->scalar || json_object_set_new(json, rule->scalar,
                                             print_real((double)record_scalar(record, index))) == 0)
        return json;
    json_decref(json);
    return NULL;
}

static json_t *print_tensors(const Wire__Record *record, const struct rule *rule)
{
    json_t *tensors = json_array();
    Wire__Run *const *run = record->map->runs;
    for (size_t i = 0; i < record->n_tensors; i++)
        append(&tensors, print_tensor(record, rule, i, &run));
    return tensors;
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
    json_t *extra = manifest->extra_bytes == 0
                        ? json_null()
                        : json_pack("{s:s, s:o, s:o}", "file", EXTRA_FILE, "bytes",
                                    print_count(manifest->extra_bytes), "checksum",
                                    print_hex(manifest->extra_checksum));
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

static json_t *print_shards(const struct manifest *manifest)
{
    json_t *shards = json_array();
    for (uint32_t shard = 0; shard < manifest->record->map->shards; shard++) {
        const Wire__Receipt *receipt = manifest->receipts[shard];
        json_t *entries = json_array();
        for (size_t i = 1; i < receipt->n_checksums; i++)
            append(&entries, print_hex(receipt->checksums[i]));
        append(&shards, json_pack("{s:s, s:o, s:o, s:o}", "file", layout_shard_file(shard).text,
                                  "bytes", print_count(receipt->bytes), "header_checksum",
                                  print_hex(receipt->checksums[0]), "entry_checksums", entries));
    }
    return shards;
}

static json_t *print_document(const struct manifest *manifest, const struct rule *rule)
{
    const Wire__Record *record = manifest->record;
    json_t *map = json_pack("{s:o, s:o}", "version", print_count(record->map->version),
                            "bucket_elements", print_count(record->map->bucket_elements));
    return json_pack("{s:s, s:i, s:s, s:o, s:s, s:s, s:o, s:o, s:b, s:o, s:o, s:o, s:o, s:o}",
                     "format", MANIFEST_FORMAT, "version", MANIFEST_VERSION, "job", record->job,
                     "id", print_count(manifest->id), "time", manifest->time, "rule", record->rule,
                     "step", print_count(record->step), "skipped_steps",
                     print_count(record->skipped_steps), "parked", record->parked, "progress",
                     print_progress(manifest), "last", print_outcome(record->last), "map", map,
                     "tensors", print_tensors(record, rule), "shards", print_shards(manifest));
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

char *manifest_print(const struct manifest *manifest, struct status *status)
{
    const struct rule *rule = rule_find(manifest->record->rule, status);
    if (!rule)
        return NULL;
    json_t *json = print_document(manifest, rule);
    uint64_t checksum;
    char *text = NULL;
    if (manifest_checksum(json, &checksum, status) &&
        json_object_set_new(json, "checksum", print_hex(checksum)) == 0)
        text = json_dumps(json, JSON_INDENT(1));
    json_decref(json);
    if (!text) {
        status_set_memory(status);
    } else if (strlen(text) > MAX_MANIFEST_BYTES) {
        status_set(status, CODE_OUT_OF_RANGE,
                   "the manifest would pass the limit of %s; split the model among jobs",
                   text_bytes(MAX_MANIFEST_BYTES).text);
        free(text);
        text = NULL;
    }
    return text;
}
