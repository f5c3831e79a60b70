/* A READ may be for any map, not only the one that the checkpoint was written with.
 *
 * Two span iterators advance side by side: one over the entries that are stored, and one over the
 * spans that are wanted. Both have the same order, so each file is only ever read forwards. No byte
 * is passed on before its entry has matched its checksum. */
#include "storage/shard_read.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/checksum.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "common/model/map.h"
#include "storage/entries.h"
#include "storage/finite.h"
#include "storage/handlers.h"

enum {
    MAX_OPEN_FILES = 8, /* in an object store, each open file is an rclone process */
    /* A file that is left unread for longer is opened again, as its download may have timed out. */
    IDLE_TIMEOUT_MS = 20000,
    SCRATCH_BYTES = 256 << 10,
};

/* The reader's place in one shard's file. */
struct shard_file {
    struct blob_stream *stream; /* NULL while the file is closed */
    uint64_t position;          /* of the stream, in the file */
    uint64_t used_ms;           /* when the file was last read */
    uint64_t header_bytes;
    bool header_checked;
    /* The next entry of this file that the iterator will come to. */
    size_t entry_index;
    uint64_t entry_offset; /* from the end of the header */
};

struct entry_reader {
    const struct blob_store *blobs;
    const struct stored_checkpoint *stored;
    const struct manifest *manifest;
    struct shard_file *files; /* by shard */
    size_t open_count;
    struct span_iter entries;     /* at the current entry */
    struct counted_buffer *entry; /* the current entry's bytes, or NULL if they are not loaded */
    char *scratch;                /* for bytes that are read only to be hashed or skipped */
    XXH3_state_t *hash;
    bool nonfinite; /* of the entries that have been verified */
};

/* ---- Reading entries */

static struct path path_of(const struct entry_reader *reader, uint32_t shard)
{
    return layout_join(reader->stored->folder.text, layout_shard_file(shard).text);
}

static void close_file(struct entry_reader *reader, struct shard_file *file)
{
    if (file->stream) {
        blob_store_close(reader->blobs, file->stream);
        reader->open_count--;
    }
    file->stream = NULL;
}

static void close_least_recent(struct entry_reader *reader)
{
    struct shard_file *least_recent = NULL;
    for (uint32_t shard = 0; shard < reader->manifest->record->map->shards; shard++) {
        struct shard_file *file = &reader->files[shard];
        if (file->stream && (!least_recent || file->used_ms < least_recent->used_ms))
            least_recent = file;
    }
    if (least_recent)
        close_file(reader, least_recent);
}

/* Reads the file up to offset `end`, and keeps only those bytes' checksum, in `reader->hash`. */
static bool hash_up_to(struct entry_reader *reader, struct shard_file *file, uint64_t end,
                       struct status *status)
{
    XXH3_64bits_reset(reader->hash);
    while (file->position < end) {
        uint64_t left = end - file->position;
        size_t bytes = left < SCRATCH_BYTES ? left : SCRATCH_BYTES;
        if (!blob_store_read(reader->blobs, file->stream, reader->scratch, bytes, status))
            return false;
        XXH3_64bits_update(reader->hash, reader->scratch, bytes);
        file->position += bytes;
    }
    return true;
}

/* Leaves a shard's file open at `offset`: by reading on if that is near, and otherwise by opening
 * the file again. */
static bool seek(struct entry_reader *reader, uint32_t shard, uint64_t offset,
                 struct status *status)
{
    const struct blob_store *blobs = reader->blobs;
    struct shard_file *file = &reader->files[shard];
    uint64_t now_ms = system_now_ms();
    uint64_t idle_ms = now_ms - file->used_ms;
    file->used_ms = now_ms;
    if (file->stream && idle_ms <= IDLE_TIMEOUT_MS &&
        offset - file->position <= blobs->kind->gap_bytes)
        return hash_up_to(reader, file, offset, status);
    close_file(reader, file);
    if (reader->open_count == MAX_OPEN_FILES)
        close_least_recent(reader);
    file->stream = blob_store_open(blobs, path_of(reader, shard).text, offset, status);
    if (!file->stream)
        return false;
    file->position = offset;
    reader->open_count++;
    return true;
}

/* Checks a file's header against its checksum, the first time that it is called for that file. */
static bool check_header(struct entry_reader *reader, uint32_t shard, struct status *status)
{
    struct shard_file *file = &reader->files[shard];
    if (file->header_checked)
        return true;
    if (!seek(reader, shard, 0, status))
        return false;
    if (!hash_up_to(reader, file, file->header_bytes, status))
        return false;
    file->header_checked = true;
    if (XXH3_64bits_digest(reader->hash) != reader->manifest->receipts[shard]->checksums[0])
        return blob_store_damaged(reader->blobs, path_of(reader, shard).text,
                                  "is damaged: its header does not match its checksum", status);
    return true;
}

/* Reads the current entry into `reader->entry`, and checks it against its checksum. */
static bool load_entry(struct entry_reader *reader, struct status *status)
{
    const struct span *next = &reader->entries.next;
    struct shard_file *file = &reader->files[next->shard];
    size_t bytes = entry_bytes(&reader->entries);
    reader->entry = counted_buffer_new(bytes);
    if (!reader->entry)
        return fail_memory(status);
    if (!check_header(reader, next->shard, status))
        return false;
    if (!seek(reader, next->shard, file->header_bytes + file->entry_offset, status))
        return false;
    if (!blob_store_read(reader->blobs, file->stream, reader->entry->bytes, bytes, status))
        return false;
    file->position += bytes;

    const Wire__Receipt *receipt = reader->manifest->receipts[next->shard];
    if (XXH3_64bits(reader->entry->bytes, bytes) == receipt->checksums[1 + file->entry_index])
        return true;
    char how[320];
    text_format(how, sizeof how, "is damaged: a part of '%.200s' does not match its checksum",
                reader->entries.tensors[next->tensor]->name);
    return blob_store_damaged(reader->blobs, path_of(reader, next->shard).text, how, status);
}

static void drop_entry(struct entry_reader *reader)
{
    if (reader->entry)
        refcount_release(&reader->entry->refcount);
    reader->entry = NULL;
}

static void next_entry(struct entry_reader *reader)
{
    struct shard_file *file = &reader->files[reader->entries.next.shard];
    file->entry_offset += entry_bytes(&reader->entries);
    file->entry_index++;
    entry_skip(&reader->entries);
    drop_entry(reader);
}

/* Prepares a reader whose first three fields are set. The reader needs freeing even after a
 * failure. */
static bool reader_start(struct entry_reader *reader, struct status *status)
{
    const Wire__Record *record = reader->manifest->record;
    reader->files = calloc(record->map->shards, sizeof *reader->files);
    reader->scratch = malloc(SCRATCH_BYTES);
    reader->hash = XXH3_createState();
    if (!reader->files || !reader->scratch || !reader->hash)
        return fail_memory(status);
    reader->entries = span_iter_from_record(record);
    span_iter_start(&reader->entries);
    /* The header is never parsed. Its size is what is left of the file's without the entries. */
    for (uint32_t shard = 0; shard < record->map->shards; shard++)
        reader->files[shard].header_bytes = reader->manifest->receipts[shard]->bytes;
    for (struct span_iter iter = reader->entries; !span_iter_is_over(&iter); entry_skip(&iter))
        reader->files[iter.next.shard].header_bytes -= entry_bytes(&iter);
    return true;
}

static void reader_free(struct entry_reader *reader)
{
    for (uint32_t shard = 0; reader->open_count > 0; shard++)
        close_file(reader, &reader->files[shard]);
    drop_entry(reader);
    XXH3_freeState(reader->hash);
    free(reader->scratch);
    free(reader->files);
}

/* ---- Verifying */

static bool verify_entries(struct entry_reader *reader, uint32_t shard, struct status *status)
{
    const Wire__Record *record = reader->manifest->record;
    if (!stored_check_size(reader->stored, reader->blobs, layout_shard_file(shard).text,
                           reader->manifest->receipts[shard]->bytes, status))
        return false;
    if (!check_header(reader, shard, status))
        return false;
    reader->entries = entries_of_shard(record, shard);
    for (; !span_iter_is_over(&reader->entries); next_entry(reader)) {
        if (!load_entry(reader, status))
            return false;
        reader->nonfinite |= holds_nonfinite(record, &reader->entries, reader->entry->bytes,
                                             entry_bytes(&reader->entries));
    }
    return true;
}

static bool verify_file(struct entry_reader *reader, uint32_t shard, struct status *status)
{
    bool ok = verify_entries(reader, shard, status);
    drop_entry(reader);
    close_file(reader, &reader->files[shard]);
    return ok;
}

bool shard_files_verify(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                        const struct manifest *manifest, bool *nonfinite, struct status *status)
{
    struct entry_reader reader = {.blobs = blobs, .stored = stored, .manifest = manifest};
    const uint32_t shards = manifest->record->map->shards;
    uint32_t shard = 0;
    bool ok = reader_start(&reader, status);
    for (; ok && shard < shards; shard++)
        ok = verify_file(&reader, shard, status);

    /* A user who restores the first damaged file needs to know of the others too. */
    for (; !ok && status->code == CODE_DATA_LOSS && shard < shards; shard++) {
        struct status other;
        if (!verify_file(&reader, shard, &other) && other.code == CODE_DATA_LOSS)
            text_append(status->message, sizeof status->message, "; %s is damaged too",
                        layout_shard_file(shard).text);
    }
    *nonfinite = reader.nonfinite;
    reader_free(&reader);
    return ok;
}

/* ---- READ */

/* Returns whether two tensors are stored alike. A parameter's own type does not matter, since every
 * parameter is stored as float32. */
static bool same_tensor(const Wire__Tensor *a, const Wire__Tensor *b)
{
    bool same = strcmp(a->name, b->name) == 0 && a->buffer == b->buffer &&
                tensor_dtype(a, DTYPE_F32) == tensor_dtype(b, DTYPE_F32) &&
                a->n_shape == b->n_shape;
    for (size_t i = 0; same && i < a->n_shape; i++)
        same = a->shape[i] == b->shape[i];
    return same;
}

/* Checks that the saved record has all that the request's record asks for, and fills in the element
 * counts of the request's tensors. */
static bool check_wanted(const Wire__StorageRequest *args, const Wire__Record *saved,
                         struct status *status)
{
    Wire__Record *wanted = args->record;
    if (!wanted || wanted->arrays.len != wanted->n_tensors || wanted->n_tensors != saved->n_tensors)
        return fail(status, CODE_INVALID, "it has %zu tensors, and %zu were asked for",
                    saved->n_tensors, wanted ? wanted->arrays.len : 0);
    if (!rules_check(wanted->rules, wanted->n_tensors, status))
        return false;
    for (size_t i = 0; i < saved->n_tensors; i++) {
        Wire__Tensor *tensor = wanted->tensors[i];
        if (!same_tensor(tensor, saved->tensors[i]))
            return fail(status, CODE_INVALID,
                        "its tensor %zu, '%s', differs from '%s' in name, shape or type", i,
                        saved->tensors[i]->name, tensor->name);
        if (wanted->arrays.data[i] & ~saved->arrays.data[i])
            return fail(status, CODE_INVALID, "it lacks weights or moments of '%s'", tensor->name);
        if (wanted->arrays.data[i] & ARRAYS_MOMENTS &&
            record_rule(wanted, i) != record_rule(saved, i))
            return fail(status, CODE_INVALID, "its moments of '%s' are for %s, not %s",
                        tensor->name, rule_describe(record_rule(saved, i)),
                        rule_describe(record_rule(wanted, i)));
        tensor->elements = saved->tensors[i]->elements;
    }
    if (!wanted->map)
        return true;
    struct model model = {.tensors = saved->tensors, .count = saved->n_tensors};
    if (!map_check(wanted->map, &model, status))
        return false;
    if (args->shard >= wanted->map->shards)
        return fail(status, CODE_INVALID, "the map has no shard %u", args->shard);
    return true;
}

/* Returns whether the current entry contains the first element of the wanted span. */
static bool entry_contains(const struct span_iter *entries, const struct span *wanted)
{
    const struct span *entry = &entries->next;
    return entry->tensor == wanted->tensor && entry->array == wanted->array &&
           wanted->first - entry->first < entry_elements(entries);
}

/* Sends as much of the next wanted span as lies in one entry and fits one message. The payload
 * shares the entry's buffer. */
static bool send_next_span(struct storage_request *request, struct entry_reader *reader,
                           struct span_iter *wanted, struct status *status)
{
    while (!entry_contains(&reader->entries, &wanted->next))
        next_entry(reader);
    if (!reader->entry && !load_entry(reader, status))
        return false;
    uint64_t skipped = wanted->next.first - reader->entries.next.first;
    uint64_t count = entry_elements(&reader->entries) - skipped;
    if (count > span_iter_message_elements(wanted))
        count = span_iter_message_elements(wanted);
    size_t element_bytes = dtype_bytes(span_iter_dtype(wanted, DTYPE_F32));
    struct iovec part = {reader->entry->bytes + skipped * element_bytes, count * element_bytes};
    Wire__Span span = WIRE__SPAN__INIT;
    span.tensor = wanted->next.tensor;
    span.array = wanted->next.array;
    span.first = wanted->next.first;
    span_iter_advance(wanted, count);
    return storage_request_answer(
        request, &span.base, &(struct payload){&part, 1, part.iov_len, &reader->entry->refcount},
        status);
}

static bool send_spans(struct storage_request *request, const struct stored_checkpoint *stored,
                       const struct manifest *manifest, struct status *status)
{
    if (!check_wanted(request->args, manifest->record, status))
        return fail(status, status->code,
                    "the checkpoint in %s does not fit: %s; use one of the same model and rule",
                    blob_store_locate(&request->blobs, stored->folder.text).text, status->message);
    if (!stored_check_shards(stored, &request->blobs, manifest, status))
        return false;

    struct span_iter wanted = entries_of_shard(request->args->record, request->args->shard);
    struct entry_reader reader = {.blobs = &request->blobs, .stored = stored, .manifest = manifest};
    bool ok = reader_start(&reader, status);
    while (ok && !span_iter_is_over(&wanted))
        ok = send_next_span(request, &reader, &wanted, status);
    reader_free(&reader);
    return ok;
}

bool storage_on_read(struct storage_request *request, struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    const struct stored_checkpoint *stored =
        catalog_find(&request->catalog, storage_request_checkpoint(request));
    if (!stored_is_finished(stored))
        return catalog_fail_not_found(&request->catalog, blobs, request->args->checkpoint, status);
    struct manifest manifest;
    bool ok = stored_read_manifest(stored, blobs, &manifest, status);
    if (ok)
        ok = stored_read_index(stored, blobs, &manifest, status);
    if (ok)
        ok = send_spans(request, stored, &manifest, status);
    manifest_free(&manifest);
    if (!ok)
        stored_confirm_damage(stored, blobs, status);
    return ok;
}
