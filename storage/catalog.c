#include "storage/catalog.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/checksum.h"
#include "common/text.h"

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
        catalog->last_id = catalog->retired_id = retired_id;
    uint64_t id = layout_parse_id(item->folder);
    if (id == 0)
        return;
    if (catalog->count == 0 || catalog->checkpoints[catalog->count - 1].id != id)
        catalog->checkpoints[catalog->count++] =
            (struct stored){id, layout_checkpoint(catalog->folder.text, id), item, 0};
    catalog->checkpoints[catalog->count - 1].file_count++;
    if (id > catalog->last_id)
        catalog->last_id = id;
}

bool catalog_load(struct catalog *catalog, const struct store *store, struct status *status)
{
    catalog_free(catalog);
    if (!store_list(store, catalog->folder.text, true, &catalog->listing, status))
        return false;
    catalog->checkpoints = calloc(catalog->listing.count + 1, sizeof *catalog->checkpoints);
    if (!catalog->checkpoints)
        return fail_memory(status);
    for (size_t i = 0; i < catalog->listing.count; i++)
        note_item(catalog, &catalog->listing.items[i]);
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

struct catalog *catalogs_of_all(const struct store *store, size_t *count, struct status *status)
{
    struct listing listing = {0};
    struct catalog *catalogs = NULL;
    if (store_list(store, "", false, &listing, status) &&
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

const struct stored *catalog_find(const struct catalog *catalog, uint64_t id)
{
    for (size_t i = 0; i < catalog->count; i++)
        if (catalog->checkpoints[i].id == id)
            return &catalog->checkpoints[i];
    return NULL;
}

const struct stored *catalog_require(const struct catalog *catalog, const struct store *store,
                                     uint64_t id, struct status *status)
{
    const struct stored *stored = catalog_find(catalog, id);
    if (stored_is_finished(stored))
        return stored;
    status_set(status, CODE_NOT_FOUND,
               "job '%s' has no checkpoint %" PRIu64
               " in %s; `stepwell checkpoint list` shows what there is",
               catalog->job.text, id, store->config->location);
    return NULL;
}

const struct item *stored_file(const struct stored *stored, const char *name)
{
    for (size_t i = 0; i < stored->file_count; i++)
        if (strcmp(stored->files[i].name, name) == 0)
            return &stored->files[i];
    return NULL;
}

bool stored_read_manifest(const struct stored *stored, const struct store *store,
                          struct manifest *manifest, struct status *status)
{
    *manifest = (struct manifest){0};
    struct path path = layout_join(stored->folder.text, MANIFEST_FILE);
    uint64_t bytes = stored_file(stored, MANIFEST_FILE)->bytes;
    if (bytes > MAX_MANIFEST_BYTES)
        return store_damaged(store, path.text, "is too large to be a manifest", status);
    char *text = store_get(store, path.text, bytes, status);
    if (!text)
        return false;
    bool ok = manifest_parse(manifest, text, bytes, status);
    free(text);
    if (!ok && status->code == CODE_DATA_LOSS)
        store_damaged(store, path.text, status->message, status);
    else if (!ok && status->code == CODE_UNSUPPORTED)
        status_set(status, status->code, "%s %s", store_locate(store, path.text).text,
                   status->message);
    return ok;
}

bool stored_check_size(const struct stored *stored, const struct store *store, const char *name,
                       uint64_t bytes, struct status *status)
{
    const struct item *file = stored_file(stored, name);
    if (file && file->bytes == bytes)
        return true;
    char how[96] = "is missing";
    if (file)
        text_format(how, sizeof how, "is %s: it has %" PRIu64 " bytes in place of %" PRIu64,
                    file->bytes < bytes ? "truncated" : "damaged", file->bytes, bytes);
    return store_damaged(store, layout_join(stored->folder.text, name).text, how, status);
}

bool stored_read_extra(const struct stored *stored, const struct store *store,
                       struct manifest *manifest, struct status *status)
{
    size_t bytes = manifest->extra_bytes;
    if (bytes == 0)
        return true;
    struct path path = layout_join(stored->folder.text, EXTRA_FILE);
    void *extra = message_allocate(manifest->memory, bytes);
    if (!extra)
        return fail_memory(status);
    void *data = stored_check_size(stored, store, EXTRA_FILE, bytes, status)
                     ? store_get(store, path.text, bytes, status)
                     : NULL;
    if (!data)
        return false;
    manifest->record->progress->extra = (ProtobufCBinaryData){bytes, memcpy(extra, data, bytes)};
    free(data);
    return XXH3_64bits(extra, bytes) == manifest->extra_checksum ||
           store_damaged(store, path.text, "is damaged: it does not match its checksum", status);
}

bool stored_check_shards(const struct stored *stored, const struct store *store,
                         const struct manifest *manifest, struct status *status)
{
    for (uint32_t shard = 0; shard < manifest->record->map->shards; shard++)
        if (!stored_check_size(stored, store, layout_shard_file(shard).text,
                               manifest->receipts[shard]->bytes, status))
            return false;
    return true;
}

bool stored_remove(const struct stored *stored, const struct store *store, struct status *status)
{
    const char *folder = stored->folder.text;
    const char **names = calloc(stored->file_count + 1, sizeof *names);
    if (!names)
        return fail_memory(status);
    size_t count = 0;
    for (const struct item *file = stored->files; file < stored->files + stored->file_count; file++)
        if (layout_is_ours(file->name) && strcmp(file->name, MANIFEST_FILE) != 0)
            names[count++] = file->name;
    bool ok = (!stored_is_finished(stored) ||
               store->kind->remove(store, folder, (const char *[]){MANIFEST_FILE}, 1, status)) &&
              (count == 0 || store->kind->remove(store, folder, names, count, status));
    free(names);
    if (ok)
        store->kind->remove_if_empty(store, folder);
    return ok;
}
