/* Everything that takes checkpoints away: retention, the clearing of unfinished saves, and a user's
 * retiring or deleting.
 *
 * Only a checkpoint that is plainly whole, and is where Stepwell put it, takes part in retention.
 * Any other neither takes a place that a good one could have had, nor is deleted. */
#include <stdlib.h>
#include <string.h>

#include "storage/storage_request.h"

static void log_removal(struct storage_request *request, const struct stored *stored,
                        const char *why)
{
    log_line(&request->log, LOG_INFO, "removed %s, which %s",
             blob_store_locate(&request->blobs, stored->folder.text).text, why);
}

static void log_failure(struct storage_request *request, const struct status *status)
{
    if (status->code != CODE_CANCELLED)
        log_line(&request->log, LOG_WARNING, "retention failed: %s", status->message);
}

/* ---- Unfinished saves */

/* Its writer may still be at work. storage/commit.c says why this order of steps is safe. */
static bool clear_unfinished(struct storage_request *request, const struct stored *stored,
                             struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    bool any_ours = false;
    for (size_t i = 0; i < stored->file_count; i++)
        any_ours |= layout_is_ours(stored->files[i].name);
    if (!any_ours) {
        blob_store_remove_if_empty(blobs, stored->folder.text);
        return true;
    }
    uint64_t step;
    const struct item *claim = stored_claim(stored, &step);
    if (claim &&
        !blob_store_remove(blobs, stored->folder.text, (const char *[]){claim->name}, 1, status))
        return false;
    struct listing listing = {0};
    struct stored again;
    bool ok = stored_list_again(stored, blobs, &listing, &again, status);
    if (ok && !stored_has_manifest(&again) && !stored_claim(&again, &step)) {
        ok = stored_remove(&again, blobs, status);
        if (ok)
            log_removal(request, stored, "was never finished");
    }
    listing_free(&listing);
    return ok;
}

void storage_request_clear_unfinished(struct storage_request *request, uint64_t writer)
{
    const struct catalog *catalog = &request->catalog;
    struct status status;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        if ((!writer || stored->name.writer == writer) && !stored_is_finished(stored) &&
            !clear_unfinished(request, stored, &status))
            log_failure(request, &status);
    }
}

/* Another writer's save is given up only for a sound checkpoint that is at least as far on, and
 * that goes on from all that the writer has saved before. */
static bool is_overtaken(const struct catalog *catalog, const struct stored *stored,
                         const struct summary *saved)
{
    uint64_t step;
    if (stored->name.id >= saved->name.id)
        return false;
    if (stored->name.writer == saved->name.writer || stored->name.id <= catalog->retired_id ||
        !stored_claim(stored, &step))
        return true;
    for (size_t i = 0; i < catalog->count; i++) {
        struct checkpoint_name name = catalog->checkpoints[i].name;
        if (name.writer == stored->name.writer && stored_is_finished(&catalog->checkpoints[i]) &&
            !lineage_includes(saved->lineage, saved->name.id, name.id, name.writer))
            return false;
    }
    return saved->health == HEALTH_SOUND && step <= saved->step;
}

/* ---- Retention */

/* To miss some of another job's checkpoints can only make more be kept. */
static void add_other_jobs(struct storage_request *request, struct overview *overview,
                           struct catalog *others, size_t count)
{
    const struct blob_store *blobs = &request->blobs;
    struct status status;
    for (struct catalog *other = others; other < others + count; other++) {
        if (strcmp(other->folder.text, request->catalog.folder.text) == 0 ||
            (catalog_load(other, blobs, &status) &&
             overview_add_all(overview, other, blobs, &status)))
            continue;
        if (status.code == CODE_CANCELLED)
            return;
        log_line(&request->log, LOG_WARNING, "retention passes over job '%s': %s", other->job.text,
                 status.message);
    }
}

static bool apply_retention(struct storage_request *request, struct overview *overview,
                            size_t saved, struct status *status)
{
    struct summaries whole = overview_summaries(overview, true);
    const struct summary *own = whole.items;
    while (own->lineage != overview->items[saved].summary.lineage)
        own++;
    bool *deletable = calloc(whole.count, sizeof *deletable);
    bool ok =
        deletable && retention_decide(request->blobs.config->retention, whole, own, deletable);
    for (size_t i = 0; ok && i < whole.count; i++) {
        if (!deletable[i])
            continue;
        const struct stored *stored = overview_find(overview, &whole.items[i])->stored;
        if (stored_remove(stored, &request->blobs, status))
            log_removal(request, stored, "retention no longer keeps");
        else
            log_failure(request, status);
    }
    free(deletable);
    return ok || fail_memory(status);
}

void storage_request_prune(struct storage_request *request, struct overview *overview, size_t saved)
{
    const struct catalog *catalog = &request->catalog;
    struct status status;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        if (!stored_is_finished(stored) &&
            is_overtaken(catalog, stored, &overview->items[saved].summary) &&
            !clear_unfinished(request, stored, &status))
            log_failure(request, &status);
    }
    /* No other count compares the checkpoints of different jobs. */
    size_t count = 0;
    struct catalog *others = NULL;
    if (request->blobs.config->retention.experiment_best > 0) {
        others = catalogs_of_all(&request->blobs, &count, &status);
        if (others)
            add_other_jobs(request, overview, others, count);
        else
            log_failure(request, &status);
    }
    if (!apply_retention(request, overview, saved, &status))
        log_failure(request, &status);
    for (size_t i = 0; others && i < count; i++)
        catalog_free(&others[i]);
    free(others);
}

/* ---- At a user's word */

/* The marker outlives the checkpoints, so their ids are never given again. */
bool storage_request_retire(struct storage_request *request, struct status *status)
{
    const struct catalog *catalog = &request->catalog;
    const struct blob_store *blobs = &request->blobs;
    if (catalog->last_id == catalog->retired_id)
        return true;
    struct path marker = layout_join(catalog->folder.text, layout_marker(catalog->last_id).text);
    if (!blob_store_put(blobs, marker.text, "", 0, status))
        return false;
    struct label old = layout_marker(catalog->retired_id);
    if (catalog->retired_id > 0 &&
        !blob_store_remove(blobs, catalog->folder.text, (const char *[]){old.text}, 1, status))
        log_failure(request, status);
    storage_request_clear_unfinished(request, 0);
    return true;
}

static bool delete_matching(struct storage_request *request, const struct overview *overview,
                            struct status *status)
{
    const Wire__StorageRequest *order = request->order;
    bool found = false;
    for (size_t i = 0; i < overview->count; i++) {
        const struct overview_item *item = &overview->items[i];
        if ((order->checkpoint && item->checkpoint->id != order->checkpoint) ||
            (*order->history && strcmp(item->checkpoint->history, order->history) != 0))
            continue;
        found = true;
        if (!stored_remove(item->stored, &request->blobs, status))
            return false;
        log_removal(request, item->stored, "a user asked to delete");
        if (!storage_request_answer(request, &item->checkpoint->base, NULL, status))
            return false;
    }
    return found || fail(status, CODE_NOT_FOUND,
                         "job '%s' has no such checkpoint in %s; `stepwell checkpoint list` shows "
                         "the ids and the histories that there are",
                         order->job, request->blobs.config->location);
}

bool storage_request_delete(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *order = request->order;
    const struct catalog *catalog = &request->catalog;
    const struct blob_store *blobs = &request->blobs;
    if (!order->checkpoint && !*order->history)
        return fail(status, CODE_INVALID, "say what to delete: a checkpoint's id, or a history");
    struct overview overview = {0};
    bool ok;
    if (*order->history) {
        ok = overview_add_all(&overview, catalog, blobs, status);
    } else {
        const struct stored *stored = catalog_require(catalog, blobs, order->checkpoint, status);
        ok = stored && overview_add(&overview, catalog, stored, blobs, NULL, status);
    }
    ok = ok && delete_matching(request, &overview, status);
    overview_free(&overview);
    return ok;
}
