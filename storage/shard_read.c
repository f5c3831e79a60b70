/* Reads a checkpoint's files, for any map.
 *
 * Two walks go side by side: one over the entries that are stored, and one over the spans that are
 * wanted. They have the same order, so each file is only ever read forwards. No byte is handed on
 * before its entry's checksum has passed. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/checksum.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "common/model/map.h"
#include "storage/entries.h"
#include "storage/finite.h"
#include "storage/storage_request.h"

enum {
    MAX_OPEN_FILES = 8,  /* in a bucket, each is a process */
    MAX_IDLE_MS = 20000, /* a download that is left for longer may have timed out */
    SCRATCH_BYTES = 256 << 10,
};

struct source {
    struct stream *stream;
    uint64_t position; /* of the stream */
    uint64_t header_bytes;
    bool header_checked;
    uint64_t entry_offset; /* of the next entry that the walk will meet, from the header's end */
    size_t entry_index;
    uint64_t used_ms;
};

struct reader {
    const struct blob_store *blobs;
    const struct stored *stored;
    const struct manifest *manifest;
    struct source *sources; /* by shard */
    size_t open_count;
    struct span_iter entries;
    struct counted_buffer *entry; /* the one that the walk is at, once it has been read */
    char *scratch;
    XXH3_state_t *hash;
    bool nonfinite; /* of the entries that have been verified */
};

static struct path path_of(const struct reader *reader, uint32_t shard)
{
    return layout_join(reader->stored->folder.text, layout_shard_file(shard).text);
}

static void close_source(struct reader *reader, struct source *source)
{
    if (source->stream) {
        blob_store_close(reader->blobs, source->stream);
        reader->open_count--;
    }
    source->stream = NULL;
}

static void close_stalest(struct reader *reader)
{
    struct source *stalest = NULL;
    for (uint32_t shard = 0; shard < reader->manifest->record->map->shards; shard++) {
        struct source *source = &reader->sources[shard];
        if (source->stream && (!stalest || source->used_ms < stalest->used_ms))
            stalest = source;
    }
    if (stalest)
        close_source(reader, stalest);
}

/* Reads up to `end`, keeping only the checksum, in `reader->hash`. */
static bool pass_over(struct reader *reader, struct source *source, uint64_t end,
                      struct status *status)
{
    XXH3_64bits_reset(reader->hash);
    while (source->position < end) {
        uint64_t left = end - source->position;
        size_t bytes = left < SCRATCH_BYTES ? left : SCRATCH_BYTES;
        if (!blob_store_read(reader->blobs, source->stream, reader->scratch, bytes, status))
            return false;
        XXH3_64bits_update(reader->hash, reader->scratch, bytes);
        source->position += bytes;
    }
    return true;
}

static bool seek(struct reader *reader, uint32_t shard, uint64_t offset, struct status *status)
{
    const struct blob_store *blobs = reader->blobs;
    struct source *source = &reader->sources[shard];
    uint64_t idle_ms = system_now_ms() - source->used_ms;
    source->used_ms += idle_ms;
    if (source->stream && idle_ms <= MAX_IDLE_MS &&
        offset - source->position <= blobs->kind->gap_bytes)
        return pass_over(reader, source, offset, status);
    close_source(reader, source);
    if (reader->open_count == MAX_OPEN_FILES)
        close_stalest(reader);
    source->stream = blob_store_open(blobs, path_of(reader, shard).text, offset, status);
    source->position = offset;
    reader->open_count += source->stream != NULL;
    return source->stream;
}

static bool check_header(struct reader *reader, uint32_t shard, struct status *status)
{
    struct source *source = &reader->sources[shard];
    if (source->header_checked)
        return true;
    if (!seek(reader, shard, 0, status) || !pass_over(reader, source, source->header_bytes, status))
        return false;
    source->header_checked = true;
    return XXH3_64bits_digest(reader->hash) == reader->manifest->receipts[shard]->checksums[0] ||
           blob_store_damaged(reader->blobs, path_of(reader, shard).text,
                              "is damaged: its header does not match its checksum", status);
}

static bool load_entry(struct reader *reader, struct status *status)
{
    const struct span *next = &reader->entries.next;
    struct source *source = &reader->sources[next->shard];
    size_t bytes = entry_bytes(&reader->entries);
    reader->entry = counted_buffer_new(bytes);
    if (!reader->entry)
        return fail_memory(status);
    if (!check_header(reader, next->shard, status) ||
        !seek(reader, next->shard, source->header_bytes + source->entry_offset, status) ||
        !blob_store_read(reader->blobs, source->stream, reader->entry->bytes, bytes, status))
        return false;
    source->position += bytes;
    if (XXH3_64bits(reader->entry->bytes, bytes) ==
        reader->manifest->receipts[next->shard]->checksums[1 + source->entry_index])
        return true;
    char how[320];
    text_format(how, sizeof how, "is damaged: a part of '%.200s' does not match its checksum",
                reader->entries.tensors[next->tensor]->name);
    return blob_store_damaged(reader->blobs, path_of(reader, next->shard).text, how, status);
}

static void drop_entry(struct reader *reader)
{
    if (reader->entry)
        refcount_release(&reader->entry->refcount);
    reader->entry = NULL;
}

static void next_entry(struct reader *reader)
{
    struct source *source = &reader->sources[reader->entries.next.shard];
    source->entry_offset += entry_bytes(&reader->entries);
    source->entry_index++;
    entry_skip(&reader->entries);
    drop_entry(reader);
}

/* Even after a failure the reader needs freeing. */
static bool reader_start(struct reader *reader, struct status *status)
{
    const Wire__Record *record = reader->manifest->record;
    reader->sources = calloc(record->map->shards, sizeof *reader->sources);
    reader->scratch = malloc(SCRATCH_BYTES);
    reader->hash = XXH3_createState();
    if (!reader->sources || !reader->scratch || !reader->hash)
        return fail_memory(status);
    reader->entries = iter_of(record);
    span_iter_start(&reader->entries);
    for (uint32_t shard = 0; shard < record->map->shards; shard++)
        reader->sources[shard].header_bytes = reader->manifest->receipts[shard]->bytes;
    for (struct span_iter iter = reader->entries; !span_iter_is_over(&iter); entry_skip(&iter))
        reader->sources[iter.next.shard].header_bytes -= entry_bytes(&iter);
    return true;
}

static void reader_free(struct reader *reader)
{
    for (uint32_t shard = 0; reader->open_count > 0; shard++)
        close_source(reader, &reader->sources[shard]);
    drop_entry(reader);
    XXH3_freeState(reader->hash);
    free(reader->scratch);
    free(reader->sources);
}

static bool verify_shard(struct reader *reader, uint32_t shard, struct status *status)
{
    bool ok = stored_check_size(reader->stored, reader->blobs, layout_shard_file(shard).text,
                                reader->manifest->receipts[shard]->bytes, status) &&
              check_header(reader, shard, status);
    drop_entry(reader);
    reader->entries = entries_of_shard(reader->manifest->record, shard);
    for (; ok && !span_iter_is_over(&reader->entries); next_entry(reader)) {
        ok = load_entry(reader, status);
        reader->nonfinite |=
            ok && holds_nonfinite(reader->manifest->record, &reader->entries, reader->entry->bytes,
                                  entry_bytes(&reader->entries));
    }
    close_source(reader, &reader->sources[shard]);
    return ok;
}

static bool verify_shards(struct reader *reader, struct status *status)
{
    const uint32_t shards = reader->manifest->record->map->shards;
    uint32_t shard = 0;
    bool ok = true;
    while (ok && shard < shards)
        ok = verify_shard(reader, shard++, status);
    /* Whoever mends the first file needs to know of the rest. */
    for (struct status other; shard < shards && status->code == CODE_DATA_LOSS; shard++)
        if (!verify_shard(reader, shard, &other) && other.code == CODE_DATA_LOSS)
            text_append(status->message, sizeof status->message, "; %s is damaged too",
                        layout_shard_file(shard).text);
    return ok;
}

bool shards_verify(const struct stored *stored, const struct blob_store *blobs,
                   const struct manifest *manifest, bool *nonfinite, struct status *status)
{
    struct reader reader = {.blobs = blobs, .stored = stored, .manifest = manifest};
    bool ok = reader_start(&reader, status) && verify_shards(&reader, status);
    *nonfinite = reader.nonfinite;
    reader_free(&reader);
    return ok;
}

/* ---- READ */

/* A parameter's own type does not matter: what is stored is float32. */
static bool same_tensor(const Wire__Tensor *a, const Wire__Tensor *b)
{
    bool same = strcmp(a->name, b->name) == 0 && a->buffer == b->buffer &&
                tensor_dtype(a, DTYPE_F32) == tensor_dtype(b, DTYPE_F32) &&
                a->n_shape == b->n_shape;
    for (size_t i = 0; same && i < a->n_shape; i++)
        same = a->shape[i] == b->shape[i];
    return same;
}

static bool check_wanted(const Wire__StorageRequest *order, const Wire__Record *held,
                         struct status *status)
{
    Wire__Record *wanted = order->record;
    if (!wanted || wanted->arrays.len != wanted->n_tensors || wanted->n_tensors != held->n_tensors)
        return fail(status, CODE_INVALID, "it has %zu tensors, and %zu were asked for",
                    held->n_tensors, wanted ? wanted->arrays.len : 0);
    for (size_t i = 0; i < held->n_tensors; i++) {
        Wire__Tensor *tensor = wanted->tensors[i];
        if (!same_tensor(tensor, held->tensors[i]))
            return fail(status, CODE_INVALID,
                        "its tensor %zu, '%s', differs from '%s' in name, shape or type", i,
                        held->tensors[i]->name, tensor->name);
        if (wanted->arrays.data[i] & ~held->arrays.data[i])
            return fail(status, CODE_INVALID, "it lacks weights or moments of '%s'", tensor->name);
        if (wanted->arrays.data[i] & ARRAYS_MOMENTS && wanted->rule[0] &&
            strcmp(wanted->rule, held->rule) != 0)
            return fail(status, CODE_INVALID, "its moments are for %s, not %s", held->rule,
                        wanted->rule);
        tensor->elements = held->tensors[i]->elements;
    }
    struct model model = record_model(held);
    return !wanted->map || (map_check(wanted->map, &model, status) &&
                            (order->shard < wanted->map->shards ||
                             fail(status, CODE_INVALID, "the map has no shard %u", order->shard)));
}

static bool entry_holds(const struct span_iter *entries, const struct span *wanted)
{
    const struct span *entry = &entries->next;
    return entry->tensor == wanted->tensor && entry->array == wanted->array &&
           wanted->first - entry->first < entry_elements(entries);
}

static bool send_next(struct storage_request *request, struct reader *reader,
                      struct span_iter *wanted, struct status *status)
{
    while (!entry_holds(&reader->entries, &wanted->next))
        next_entry(reader);
    if (!reader->entry && !load_entry(reader, status))
        return false;
    uint64_t skipped = wanted->next.first - reader->entries.next.first;
    uint64_t count = entry_elements(&reader->entries) - skipped;
    if (count > span_iter_portion(wanted))
        count = span_iter_portion(wanted);
    size_t each = dtype_bytes(span_iter_dtype(wanted, DTYPE_F32));
    struct iovec part = {reader->entry->bytes + skipped * each, count * each};
    Wire__Span span = WIRE__SPAN__INIT;
    span.tensor = wanted->next.tensor;
    span.array = wanted->next.array;
    span.first = wanted->next.first;
    span_iter_advance(wanted, count);
    return storage_request_answer(
        request, &span.base, &(struct payload){&part, 1, part.iov_len, &reader->entry->refcount},
        status);
}

static bool send_spans(struct storage_request *request, const struct stored *stored,
                       const struct manifest *manifest, struct status *status)
{
    if (!check_wanted(request->order, manifest->record, status))
        return fail(status, status->code,
                    "the checkpoint in %s does not fit: %s; use one of the same model and rule",
                    blob_store_locate(&request->blobs, stored->folder.text).text, status->message);
    struct span_iter wanted = entries_of_shard(request->order->record, request->order->shard);
    struct reader reader = {.blobs = &request->blobs, .stored = stored, .manifest = manifest};
    bool ok = stored_check_shards(stored, &request->blobs, manifest, status) &&
              reader_start(&reader, status);
    while (ok && !span_iter_is_over(&wanted))
        ok = send_next(request, &reader, &wanted, status);
    reader_free(&reader);
    return ok;
}

bool storage_request_read(struct storage_request *request, struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    const struct stored *stored =
        catalog_find(&request->catalog, storage_request_checkpoint(request));
    if (!stored_is_finished(stored))
        return catalog_lacks(&request->catalog, blobs, request->order->checkpoint, status);
    struct manifest manifest;
    bool ok = stored_read_manifest(stored, blobs, &manifest, status) &&
              stored_read_index(stored, blobs, &manifest, status) &&
              send_spans(request, stored, &manifest, status);
    manifest_free(&manifest);
    return ok || stored_confirm_damage(stored, blobs, status);
}
