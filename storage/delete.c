/* Handles the requests that come from a user's deletions: RETIRE for `stepwell delete`, which keeps
 * the job's checkpoints, and DELETE for `stepwell checkpoint delete`, which removes some. */
#include <string.h>

#include "storage/handlers.h"
#include "storage/prune.h"

/* Writes a retired marker for the highest id so far, in place of any older marker. The marker
 * outlives the checkpoints, so their ids are never given out again. */
bool storage_on_retire(struct storage_request *request, struct status *status)
{
    const struct catalog *catalog = &request->catalog;
    const struct blob_store *blobs = &request->blobs;
    if (catalog->last_id == catalog->retired_id)
        return true;
    struct path marker =
        layout_join(catalog->folder.text, layout_retired_marker(catalog->last_id).text);
    if (!blob_store_put(blobs, marker.text, "", 0, status))
        return false;
    if (catalog->retired_id > 0) {
        struct label old_marker = layout_retired_marker(catalog->retired_id);
        if (!blob_store_remove_file(blobs, catalog->folder.text, old_marker.text, status))
            prune_log_failure(request, status);
    }
    prune_unfinished(request, ALL_WRITERS);
    return true;
}

/* Deletes the checkpoints in the overview that have the id and the history that the request gives,
 * and answers with each. */
static bool delete_matching(struct storage_request *request, const struct overview *overview,
                            struct status *status)
{
    const Wire__StorageRequest *args = request->args;
    bool found = false;
    for (size_t i = 0; i < overview->count; i++) {
        const struct overview_item *item = &overview->items[i];
        if (args->checkpoint && item->checkpoint->id != args->checkpoint)
            continue;
        if (*args->history && strcmp(item->checkpoint->history, args->history) != 0)
            continue;
        found = true;
        if (!stored_remove(item->stored, &request->blobs, status))
            return false;
        prune_log_removal(request, item->stored, "a user asked to delete");
        if (!storage_request_answer(request, &item->checkpoint->base, NULL, status))
            return false;
    }
    if (!found)
        return fail(status, CODE_NOT_FOUND,
                    "job '%s' has no such checkpoint in %s; `stepwell checkpoint list` shows "
                    "the ids and the histories that there are",
                    args->job, request->blobs.config->location);
    return true;
}

bool storage_on_delete(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *args = request->args;
    const struct catalog *catalog = &request->catalog;
    const struct blob_store *blobs = &request->blobs;
    if (!args->checkpoint && !*args->history)
        return fail(status, CODE_INVALID, "say what to delete: a checkpoint's id, or a history");

    struct overview overview = {0};
    bool ok;
    if (*args->history) {
        ok = overview_add_all(&overview, catalog, blobs, status);
    } else {
        const struct stored_checkpoint *stored =
            catalog_require(catalog, blobs, args->checkpoint, status);
        if (!stored)
            return false;
        ok = overview_add(&overview, catalog, stored, blobs, NULL, status);
    }
    if (ok)
        ok = delete_matching(request, &overview, status);
    overview_free(&overview);
    return ok;
}
