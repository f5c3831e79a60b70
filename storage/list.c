/* The errands that list and verify checkpoints. */
#include <inttypes.h>
#include <stdlib.h>

#include "storage/storage_request.h"

/* A checkpoint whose manifest is damaged may be the latest all the same, so that nobody who asks
 * for the latest is given an older one unawares. */
static void mark_branches(struct overview *overview)
{
    struct summaries all = overview_summaries(overview, false);
    for (size_t i = 0; i < all.count; i++)
        overview_find(overview, &all.items[i])->checkpoint->ends_branch =
            history_ends_at(all, &all.items[i]);
    if (history_find_unrelated(all))
        return;
    const struct summary *chosen = history_choose(all, (struct resume){0});
    Wire__Checkpoint *latest = chosen ? overview_find(overview, chosen)->checkpoint : NULL;
    for (size_t i = 0; i < overview->count; i++) {
        Wire__Checkpoint *each = overview->items[i].checkpoint;
        if (*each->damage && !each->retired && overview_may_outrank(&overview->items[i], chosen))
            latest = each;
    }
    if (latest)
        latest->latest = true;
}

/* Answers, unless the checkpoint has been deleted meanwhile. */
static bool verify(struct storage_request *request, const struct overview_item *item,
                   struct status *status)
{
    const struct stored *stored = item->stored;
    const struct blob_store *blobs = &request->blobs;
    Wire__Checkpoint checkpoint = *item->checkpoint;
    struct manifest manifest;
    struct status failure;
    bool nonfinite = false;
    bool sound = (stored_read_manifest(stored, blobs, &manifest, &failure) &&
                  stored_read_index(stored, blobs, &manifest, &failure) &&
                  stored_read_extra(stored, blobs, &manifest, &failure) &&
                  shards_verify(stored, blobs, &manifest, &nonfinite, &failure)) ||
                 stored_confirm_damage(stored, blobs, &failure);
    manifest_free(&manifest);
    if (!sound && failure.code != CODE_DATA_LOSS && failure.code != CODE_UNSUPPORTED) {
        *status = failure;
        return failure.code == CODE_NOT_FOUND;
    }
    checkpoint.nonfinite |= nonfinite;
    if (!sound)
        checkpoint.damage = failure.message;
    return storage_request_answer(request, &checkpoint.base, NULL, status);
}

static bool list_job(struct storage_request *request, struct catalog *catalog, bool *found,
                     struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    uint64_t id = request->order->checkpoint;
    bool verifies = request->order->kind == WIRE__STORAGE_REQUEST__KIND__KIND_VERIFY;
    struct overview overview = {0};
    bool ok = catalog_load(catalog, blobs, status);
    /* Verifying one checkpoint needs nothing of the others. */
    bool reads_all = !verifies || !id;
    for (size_t i = 0; ok && i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        if (stored_is_finished(stored) && (reads_all || stored->name.id == id))
            ok = overview_add(&overview, catalog, stored, blobs, NULL, status);
    }
    if (ok && reads_all)
        mark_branches(&overview);
    for (size_t i = 0; ok && i < overview.count; i++) {
        const struct overview_item *item = &overview.items[i];
        if (id && item->checkpoint->id != id)
            continue;
        *found = true;
        ok = verifies && !*item->checkpoint->damage
                 ? verify(request, item, status)
                 : storage_request_answer(request, &item->checkpoint->base, NULL, status);
    }
    overview_free(&overview);
    catalog_free(catalog);
    return ok;
}

bool storage_request_list(struct storage_request *request, struct status *status)
{
    uint64_t id = request->order->checkpoint;
    bool found = false;
    if (*request->order->job)
        return list_job(request, &request->catalog, &found, status) &&
               (found || !id || catalog_lacks(&request->catalog, &request->blobs, id, status));
    size_t count;
    struct catalog *catalogs = catalogs_of_all(&request->blobs, &count, status);
    bool ok = catalogs != NULL;
    for (size_t i = 0; ok && i < count; i++)
        ok = list_job(request, &catalogs[i], &found, status);
    free(catalogs);
    if (ok && id && !found)
        return fail(status, CODE_NOT_FOUND,
                    "no job has a checkpoint %" PRIu64
                    " in %s; `stepwell checkpoint list` shows what there is",
                    id, request->blobs.config->location);
    return ok;
}
