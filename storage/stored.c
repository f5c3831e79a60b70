#include "storage/stored.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/checksum.h"
#include "common/base/text.h"

/* ---- What the listing shows */

const struct listing_item *stored_claim(const struct stored_checkpoint *stored, uint64_t *step)
{
    for (size_t i = 0; i < stored->file_count; i++)
        if (layout_parse_claim(stored->files[i].name, step))
            return &stored->files[i];
    return NULL;
}

const struct listing_item *stored_file(const struct stored_checkpoint *stored, const char *name)
{
    for (size_t i = 0; i < stored->file_count; i++)
        if (strcmp(stored->files[i].name, name) == 0)
            return &stored->files[i];
    return NULL;
}

static size_t count_our_files(const struct stored_checkpoint *stored)
{
    size_t count = 0;
    for (size_t i = 0; i < stored->file_count; i++)
        count += layout_is_ours(stored->files[i].name);
    return count;
}

bool stored_is_finished(const struct stored_checkpoint *stored)
{
    if (!stored)
        return false;
    if (stored_has_manifest(stored))
        return true;
    /* A marker with nothing beside it was written by a stalled lead, after a deletion. */
    return stored_file(stored, FINISHED_FILE) && count_our_files(stored) > 1;
}

bool stored_may_have_lost_manifest(const struct stored_checkpoint *stored)
{
    if (stored->name.writer != 0 || stored_is_finished(stored))
        return false;
    for (size_t i = 0; i < stored->file_count; i++)
        if (layout_is_ours(stored->files[i].name) && layout_is_partial(stored->files[i].name))
            return false;
    return count_our_files(stored) > 0;
}

bool stored_check_size(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                       const char *name, uint64_t bytes, struct status *status)
{
    const struct listing_item *file = stored_file(stored, name);
    if (file && file->bytes == bytes)
        return true;
    char how[96] = "is missing";
    if (file)
        text_format(how, sizeof how, "is %s: it has %" PRIu64 " bytes in place of %" PRIu64,
                    file->bytes < bytes ? "truncated" : "damaged", file->bytes, bytes);
    return blob_store_damaged(blobs, layout_join(stored->folder.text, name).text, how, status);
}

bool stored_check_shards(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                         const struct manifest *manifest, struct status *status)
{
    for (uint32_t shard = 0; shard < manifest->record->map->shards; shard++)
        if (!stored_check_size(stored, blobs, layout_shard_file(shard).text,
                               manifest->receipts[shard]->bytes, status))
            return false;
    return true;
}

bool stored_check_files(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                        const struct manifest *manifest, struct status *status)
{
    uint64_t index_bytes = manifest->index.bytes;
    if (index_bytes > 0 && !stored_check_size(stored, blobs, INDEX_FILE, index_bytes, status))
        return false;
    uint64_t extra_bytes = manifest->extra.bytes;
    if (extra_bytes > 0 && !stored_check_size(stored, blobs, EXTRA_FILE, extra_bytes, status))
        return false;
    return stored_check_shards(stored, blobs, manifest, status);
}

/* ---- Reading */

/* Puts the file's name in front of a parser's message. */
static void add_file_name(const struct blob_store *blobs, const char *path, struct status *status)
{
    if (status->code == CODE_DATA_LOSS)
        blob_store_damaged(blobs, path, status->message, status);
    else if (status->code == CODE_UNSUPPORTED)
        status_set(status, status->code, "%s %s", blob_store_locate(blobs, path).text,
                   status->message);
}

bool stored_read_manifest(const struct stored_checkpoint *stored, const struct blob_store *blobs,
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
    if (!ok)
        add_file_name(blobs, path.text, status);
    return ok;
}

/* Returns the contents of a file, which the caller frees, if it has the size and the checksum that
 * the manifest gives. */
static void *read_checked(const struct stored_checkpoint *stored, const struct blob_store *blobs,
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

bool stored_read_index(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                       struct manifest *manifest, struct status *status)
{
    if (manifest->index.bytes == 0)
        return true; /* version 1 has the tensors in the manifest */
    char *text = read_checked(stored, blobs, INDEX_FILE, manifest->index, status);
    if (!text)
        return false;
    bool ok = index_parse(manifest, text, manifest->index.bytes, status);
    free(text);
    if (!ok)
        add_file_name(blobs, layout_join(stored->folder.text, INDEX_FILE).text, status);
    return ok;
}

static bool read_extra(const struct stored_checkpoint *stored, const struct blob_store *blobs,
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
    memcpy(extra, data, bytes);
    free(data);
    manifest->record->progress->extra = (ProtobufCBinaryData){bytes, extra};
    return true;
}

bool stored_read_record(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                        struct manifest *manifest, struct status *status)
{
    if (!stored_read_manifest(stored, blobs, manifest, status))
        return false;
    if (!stored_read_index(stored, blobs, manifest, status))
        return false;
    return read_extra(stored, blobs, manifest, status);
}

bool stored_list_again(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                       struct listing *listing, struct stored_checkpoint *again,
                       struct status *status)
{
    bool ok = blob_store_list(blobs, stored->folder.text, false, listing, status);
    *again =
        (struct stored_checkpoint){stored->name, stored->folder, listing->items, listing->count};
    return ok;
}

void stored_confirm_damage(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                           struct status *status)
{
    if (status->code != CODE_DATA_LOSS)
        return;
    struct listing listing = {0};
    struct stored_checkpoint again;
    if (stored_list_again(stored, blobs, &listing, &again, status)) {
        /* Listing a folder is not atomic, so a manifest counts as lost only if both listings lack
         * it. If they differ, the caller must look afresh. */
        bool listings_differ = stored_has_manifest(&again) != stored_has_manifest(stored);
        if (!stored_is_finished(&again) || listings_differ)
            status_set(status, CODE_NOT_FOUND, "%s was deleted while it was being read; try again",
                       blob_store_locate(blobs, stored->folder.text).text);
    }
    listing_free(&listing);
}

/* ---- Removing */

/* Removes the claim and the finished marker. The claim goes too so that a lead which has yet to
 * write its marker withdraws the checkpoint, marker and all. */
static bool remove_markers(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                           struct status *status)
{
    const char *names[2];
    size_t count = 0;
    uint64_t step;
    const struct listing_item *claim = stored_claim(stored, &step);
    if (claim)
        names[count++] = claim->name;
    names[count++] = FINISHED_FILE;
    return blob_store_remove(blobs, stored->folder.text, names, count, status);
}

bool stored_remove(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                   struct status *status)
{
    const char *folder = stored->folder.text;
    if (stored_is_finished(stored) && !remove_markers(stored, blobs, status))
        return false;
    if (stored_has_manifest(stored) &&
        !blob_store_remove_file(blobs, folder, MANIFEST_FILE, status))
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
    bool ok = true;
    if (count > 0)
        ok = blob_store_remove(blobs, folder, names, count, status);
    free(names);
    if (ok)
        blob_store_remove_if_empty(blobs, folder);
    return ok;
}
