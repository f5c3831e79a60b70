#include "storage/catalog.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

struct catalog catalog_of(const char *job)
{
    struct catalog catalog = {.folder = layout_job_folder(job)};
    text_format(catalog.job.text, sizeof catalog.job.text, "%s", job);
    return catalog;
}

/* Takes in the listing's next item. The listing is sorted, so each folder's items come together. */
static void add_item(struct catalog *catalog, const struct listing_item *item)
{
    if (!*item->folder) {
        uint64_t retired_id = layout_parse_retired_marker(item->name);
        if (retired_id > catalog->retired_id)
            catalog->retired_id = retired_id;
        return;
    }
    struct checkpoint_name name = layout_parse_checkpoint(item->folder);
    if (name.id == 0)
        return;
    if (catalog->count == 0 ||
        !checkpoint_names_equal(catalog->checkpoints[catalog->count - 1].name, name))
        catalog->checkpoints[catalog->count++] = (struct stored_checkpoint){
            .name = name, .folder = layout_checkpoint(catalog->folder.text, name), .files = item};
    catalog->checkpoints[catalog->count - 1].file_count++;
}

static int compare_names(const void *left, const void *right)
{
    const struct checkpoint_name *a = &((const struct stored_checkpoint *)left)->name;
    const struct checkpoint_name *b = &((const struct stored_checkpoint *)right)->name;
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
        add_item(catalog, &catalog->listing.items[i]);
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

struct catalog *catalog_list_jobs(const struct blob_store *blobs, size_t *count,
                                  struct status *status)
{
    *count = 0;
    struct listing listing = {0};
    if (!blob_store_list(blobs, "", false, &listing, status)) {
        listing_free(&listing);
        return NULL;
    }
    struct catalog *catalogs = calloc(listing.count + 1, sizeof *catalogs);
    if (!catalogs) {
        listing_free(&listing);
        status_set_memory(status);
        return NULL;
    }
    for (size_t i = 0; i < listing.count; i++) {
        const char *folder = listing.items[i].folder;
        struct catalog *next = &catalogs[*count];
        if (!layout_parse_job(folder, &next->job))
            continue;
        text_format(next->folder.text, sizeof next->folder.text, "%s", folder);
        ++*count;
    }
    listing_free(&listing);
    qsort(catalogs, *count, sizeof *catalogs, compare_jobs);
    return catalogs;
}

const struct stored_checkpoint *catalog_find(const struct catalog *catalog,
                                             struct checkpoint_name name)
{
    for (size_t i = 0; i < catalog->count; i++)
        if (checkpoint_names_equal(catalog->checkpoints[i].name, name))
            return &catalog->checkpoints[i];
    return NULL;
}

bool catalog_fail_not_found(const struct catalog *catalog, const struct blob_store *blobs,
                            uint64_t id, struct status *status)
{
    return fail(status, CODE_NOT_FOUND,
                "job '%s' has no checkpoint %" PRIu64
                " in %s; `stepwell checkpoint list` shows what there is",
                catalog->job.text, id, blobs->config->location);
}

const struct stored_checkpoint *catalog_require(const struct catalog *catalog,
                                                const struct blob_store *blobs, uint64_t id,
                                                struct status *status)
{
    const struct stored_checkpoint *found = NULL;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored_checkpoint *stored = &catalog->checkpoints[i];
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
        catalog_fail_not_found(catalog, blobs, id, status);
    return found;
}
