#include "storage/catalog.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/checksum.h"
#include "common/base/text.h"

struct catalog catalog_of(const char *job)
{
    struct catalog catalog = {.folder = layout_job_folder(job)};
    text_format(catalog.job.text, sizeof catalog.job.text, "%s", job);
    return catalog;
}

static void note_item(struct catalog *catalog, const struct item *item)
{
    uint64_t retired_id = item->folder[0] ? 0 : layout_parse_marker(item->name);
    if (retired_id > catalog->retired_id)
        catalog->retired_id = retired_id;
    struct checkpoint_name name = layout_parse_checkpoint(item->folder);
    if (name.id == 0)
        return;
    if (catalog->count == 0 || !names_equal(catalog->checkpoints[catalog->count - 1].name, name))
        catalog->checkpoints[catalog->count++] =
            (struct stored){name, layout_checkpoint(catalog->folder.text, name), item, 0};
    catalog->checkpoints[catalog->count - 1].file_count++;
}

static int compare_names(const void *left, const void *right)
{
    const struct checkpoint_name *a = &((const struct stored *)left)->name;
    const struct checkpoint_name *b = &((const struct stored *)right)->name;
    if (a->id != b->id)
        return a->id < b->id ? -1 : 1;
    return (a->writer > b->writer) - (a->writer < b->writer);
}

bool catalog_load(struct catalog *catalog, const struct blob_store *blobs, struct status *status)
{
    catalog_free(catalog);
    if (!blob_store_list(blobs, catalog->folder.text, true, &catalog->listing, status))
        return false;
    catalog->checkpoints = calloc(catalog->listing.count + 1, sizeof *catalog->checkpoints);
    if (!catalog->checkpoints)
        return fail_memory(status);
    for (size_t i = 0; i < catalog->listing.count; i++)
        note_item(catalog, &catalog->listing.items[i]);
    qsort(catalog->checkpoints, catalog->count, sizeof *catalog->checkpoints, compare_names);
    catalog->last_id = catalog->retired_id;
    if (catalog->count > 0 && catalog->checkpoints[catalog->count - 1].name.id > catalog->last_id)
        catalog->last_id = catalog->checkpoints[catalog->count - 1].name.id;
    return true;
}

void catalog_free(struct catalog *catalog)
{
    free(catalog->checkpoints);
    listing_free(&catalog->listing);
    catalog->checkpoints = NULL;
    catalog->count = catalog->retired_id = catalog->last_id = 0;
}

static int compare_jobs(const void *a, const void *b)
{
    return strcmp(((const struct catalog *)a)->job.text, ((const struct catalog *)b)->job.text);
}

struct catalog *catalogs_of_all(const struct blob_store *blobs, size_t *count,
                                struct status *status)
{
    struct listing listing = {0};
    struct catalog *catalogs = NULL;
    if (blob_store_list(blobs, "", false, &listing, status) &&
        !(catalogs = calloc(listing.count + 1, sizeof *catalogs)))
        status_set_memory(status);
    *count = 0;
    for (size_t i = 0; catalogs && i < listing.count; i++) {
        struct catalog *next = &catalogs[*count];
        text_format(next->folder.text, sizeof next->folder.text, "%s", listing.items[i].folder);
        *count += layout_parse_job(listing.items[i].folder, &next->job);
    }
    if (catalogs)
        qsort(catalogs, *count, sizeof *catalogs, compare_jobs);
    listing_free(&listing);
    return catalogs;
}

const struct stored *catalog_find(const struct catalog *catalog, struct checkpoint_name name)
{
    for (size_t i = 0; i < catalog->count; i++)
        if (names_equal(catalog->checkpoints[i].name, name))
            return &catalog->checkpoints[i];
    return NULL;
}

bool catalog_lacks(const struct catalog *catalog, const struct blob_store *blobs, uint64_t id,
                   struct status *status)
{
    return fail(status, CODE_NOT_FOUND,
                "job '%s' has no checkpoint %" PRIu64
                " in %s; `stepwell checkpoint list` shows what there is",
                catalog->job.text, id, blobs->config->location);
}

const struct stored *catalog_require(const struct catalog *catalog, const struct blob_store *blobs,
                                     uint64_t id, struct status *status)
{
    const struct stored *found = NULL;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        if (stored->name.id != id || !stored_is_finished(stored))
            continue;
        if (found) {
            status_set(status, CODE_PRECONDITION,
                       "both %s and %s are checkpoint %" PRIu64
                       "; rename one of the folders, to begin with an id that is free",
                       blob_store_locate(blobs, found->folder.text).text, stored->folder.text, id);
            return NULL;
        }
        found = stored;
    }
    if (!found)
        catalog_lacks(catalog, blobs, id, status);
    return found;
}

const struct item *stored_claim(const struct stored *stored, uint64_t *step)
{
    for (size_t i = 0; i < stored->file_count; i++)
        if (layout_parse_claim(stored->files[i].name, step))
            return &stored->files[i];
    return NULL;
}

const struct item *stored_file(const struct stored *stored, const char *name)
{
    for (size_t i = 0; i < stored->file_count; i++)
        if (strcmp(stored->files[i].name, name) == 0)
            return &stored->files[i];
    return NULL;
}

bool stored_is_finished(const struct stored *stored)
{
    if (!stored)
        return false;
    if (stored_has_manifest(stored))
        return true;
    size_t our_files = 0;
    bool any_partial = false;
    for (size_t i = 0; i < stored->file_count; i++) {
        const char *name = stored->files[i].name;
        if (layout_is_ours(name)) {
            our_files++;
            any_partial |= layout_is_partial(name);
        }
    }
    /* Version 1 has no markers, so only a partial file proves that its save never finished. */
    if (stored->name.writer == 0)
        return our_files > 0 && !any_partial;
    /* A marker with nothing beside it was written by a stalled lead, after a deletion. */
    return stored_file(stored, FINISHED_FILE) && our_files > 1;
}

/* Puts the file's name before a parser's words. Returns false. */
static bool explain_parsing(const struct blob_store *blobs, const char *path, struct status *status)
{
    if (status->code == CODE_DATA_LOSS)
        blob_store_damaged(blobs, path, status->message, status);
    else if (status->code == CODE_UNSUPPORTED)
        status_set(status, status->code, "%s %s", blob_store_locate(blobs, path).text,
                   status->message);
    return false;
}

bool stored_read_manifest(const struct stored *stored, const struct blob_store *blobs,
                          struct manifest *manifest, struct status *status)
{
    *manifest = (struct manifest){0};
    struct path path = layout_join(stored->folder.text, MANIFEST_FILE);
    if (!stored_has_manifest(stored))
        return blob_store_damaged(blobs, path.text, "is missing", status);
    uint64_t bytes = stored_file(stored, MANIFEST_FILE)->bytes;
    if (bytes > MAX_MANIFEST_BYTES)
        return blob_store_damaged(blobs, path.text, "is too large to be a manifest", status);
    char *text = blob_store_get(blobs, path.text, bytes, status);
    if (!text)
        return false;
    bool ok = manifest_parse(manifest, text, bytes, status);
    free(text);
    return ok || explain_parsing(blobs, path.text, status);
}

bool stored_check_size(const struct stored *stored, const struct blob_store *blobs,
                       const char *name, uint64_t bytes, struct status *status)
{
    const struct item *file = stored_file(stored, name);
    if (file && file->bytes == bytes)
        return true;
    char how[96] = "is missing";
    if (file)
        text_format(how, sizeof how, "is %s: it has %" PRIu64 " bytes in place of %" PRIu64,
                    file->bytes < bytes ? "truncated" : "damaged", file->bytes, bytes);
    return blob_store_damaged(blobs, layout_join(stored->folder.text, name).text, how, status);
}

/* The caller frees what it gets. */
static void *read_checked(const struct stored *stored, const struct blob_store *blobs,
                          const char *name, struct file_check file, struct status *status)
{
    struct path path = layout_join(stored->folder.text, name);
    if (!stored_check_size(stored, blobs, name, file.bytes, status))
        return NULL;
    void *data = blob_store_get(blobs, path.text, file.bytes, status);
    if (!data || XXH3_64bits(data, file.bytes) == file.checksum)
        return data;
    free(data);
    blob_store_damaged(blobs, path.text, "is damaged: it does not match its checksum", status);
    return NULL;
}

bool stored_read_index(const struct stored *stored, const struct blob_store *blobs,
                       struct manifest *manifest, struct status *status)
{
    if (manifest->index.bytes == 0)
        return true;
    char *text = read_checked(stored, blobs, INDEX_FILE, manifest->index, status);
    if (!text)
        return false;
    bool ok = index_parse(manifest, text, manifest->index.bytes, status);
    free(text);
    return ok || explain_parsing(blobs, layout_join(stored->folder.text, INDEX_FILE).text, status);
}

bool stored_read_extra(const struct stored *stored, const struct blob_store *blobs,
                       struct manifest *manifest, struct status *status)
{
    size_t bytes = manifest->extra.bytes;
    if (bytes == 0)
        return true;
    void *extra = message_allocate(manifest->memory, bytes);
    if (!extra)
        return fail_memory(status);
    void *data = read_checked(stored, blobs, EXTRA_FILE, manifest->extra, status);
    if (!data)
        return false;
    manifest->record->progress->extra = (ProtobufCBinaryData){bytes, memcpy(extra, data, bytes)};
    free(data);
    return true;
}

bool stored_check_shards(const struct stored *stored, const struct blob_store *blobs,
                         const struct manifest *manifest, struct status *status)
{
    for (uint32_t shard = 0; shard < manifest->record->map->shards; shard++)
        if (!stored_check_size(stored, blobs, layout_shard_file(shard).text,
                               manifest->receipts[shard]->bytes, status))
            return false;
    return true;
}

bool stored_check_files(const struct stored *stored, const struct blob_store *blobs,
                        const struct manifest *manifest, struct status *status)
{
    uint64_t index_bytes = manifest->index.bytes;
    uint64_t extra_bytes = manifest->extra.bytes;
    return (index_bytes == 0 ||
            stored_check_size(stored, blobs, INDEX_FILE, index_bytes, status)) &&
           (extra_bytes == 0 ||
            stored_check_size(stored, blobs, EXTRA_FILE, extra_bytes, status)) &&
           stored_check_shards(stored, blobs, manifest, status);
}

bool stored_list_again(const struct stored *stored, const struct blob_store *blobs,
                       struct listing *listing, struct stored *again, struct status *status)
{
    bool ok = blob_store_list(blobs, stored->folder.text, false, listing, status);
    *again = (struct stored){stored->name, stored->folder, listing->items, listing->count};
    return ok;
}

bool stored_confirm_damage(const struct stored *stored, const struct blob_store *blobs,
                           struct status *status)
{
    struct listing listing = {0};
    struct stored again;
    /* A listing of a folder is not atomic, so a manifest counts as lost only if two lack it. */
    if (status->code == CODE_DATA_LOSS &&
        stored_list_again(stored, blobs, &listing, &again, status) &&
        (!stored_is_finished(&again) || stored_has_manifest(&again) != stored_has_manifest(stored)))
        status_set(status, CODE_NOT_FOUND, "%s was deleted while it was being read; try again",
                   blob_store_locate(blobs, stored->folder.text).text);
    listing_free(&listing);
    return false;
}

/* Removes the claim and the finished marker. The claim goes too so that a lead which has yet to
 * write its marker withdraws the checkpoint, marker and all. */
static bool remove_markers(const struct stored *stored, const struct blob_store *blobs,
                           struct status *status)
{
    const char *names[2];
    size_t count = 0;
    uint64_t step;
    const struct item *claim = stored_claim(stored, &step);
    if (claim)
        names[count++] = claim->name;
    names[count++] = FINISHED_FILE;
    return blob_store_remove(blobs, stored->folder.text, names, count, status);
}

bool stored_remove(const struct stored *stored, const struct blob_store *blobs,
                   struct status *status)
{
    const char *folder = stored->folder.text;
    if (stored_is_finished(stored) && !remove_markers(stored, blobs, status))
        return false;
    if (stored_has_manifest(stored) &&
        !blob_store_remove(blobs, folder, (const char *[]){MANIFEST_FILE}, 1, status))
        return false;

    const char **names = calloc(stored->file_count + 1, sizeof *names);
    if (!names)
        return fail_memory(status);
    size_t count = 0;
    for (size_t i = 0; i < stored->file_count; i++) {
        const char *name = stored->files[i].name;
        if (layout_is_ours(name) && strcmp(name, MANIFEST_FILE) != 0)
            names[count++] = name;
    }
    bool ok = count == 0 || blob_store_remove(blobs, folder, names, count, status);
    free(names);
    if (ok)
        blob_store_remove_if_empty(blobs, folder);
    return ok;
}
