/* Everything that takes checkpoints away: retention, the clearing of unfinished saves, and a user's
 * retiring or deleting.
 *
 * Only a checkpoint that is plainly whole, and is where Stepwell put it, takes part in retention.
 * Any other neither takes a place that a good one could have had, nor is deleted. */
#include <stdlib.h>
#include <string.h>

#include "storage/errand.h"

static void log_removal(struct errand *errand, const struct stored *stored, const char *why)
{
    log_line(&errand->log, LOG_INFO, "removed %s, which %s",
             store_locate(&errand->store, stored->folder.text).text, why);
}

static void log_failure(struct errand *errand, const struct status *status)
{
    if (status->code != CODE_CANCELLED)
        log_line(&errand->log, LOG_WARNING, "retention failed: %s", status->message);
}

/* ---- Unfinished saves */

/* Its writer may still be at work. storage/commit.c says why this order of steps is safe. */
static bool clear_unfinished(struct errand *errand, const struct stored *stored,
                             struct status *status)
{
    const struct store *store = &errand->store;
    bool any_ours = false;
    for (size_t i = 0; i < stored->file_count; i++)
        any_ours |= layout_is_ours(stored->files[i].name);
    if (!any_ours) {
        store_remove_if_empty(store, stored->folder.text);
        return true;
    }
    uint64_t step;
    const struct item *claim = stored_claim(stored, &step);
    if (claim &&
        !store_remove(store, stored->folder.text, (const char *[]){claim->name}, 1, status))
        return false;
    struct listing listing = {0};
    struct stored again;
    bool ok = stored_list_again(stored, store, &listing, &again, status);
    if (ok && !stored_is_finished(&again) && !stored_claim(&again, &step)) {
        ok = stored_remove(&again, store, status);
        if (ok)
            log_removal(errand, stored, "was never finished");
    }
    listing_free(&listing);
    return ok;
}

void errand_clear_unfinished(struct errand *errand, uint64_t writer)
{
    const struct catalog *catalog = &errand->catalog;
    struct status status;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        if ((!writer || stored->name.writer == writer) && !stored_is_finished(stored) &&
            !clear_unfinished(errand, stored, &status))
            log_failure(errand, &status);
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
static void add_other_jobs(struct errand *errand, struct overview *overview, struct catalog *others,
                           size_t count)
{
    const struct store *store = &errand->store;
    struct status status;
    for (struct catalog *other = others; other < others + count; other++) {
        if (strcmp(other->folder.text, errand->catalog.folder.text) == 0 ||
            (catalog_load(other, store, &status) &&
             overview_add_all(overview, other, store, &status)))
            continue;
        if (status.code == CODE_CANCELLED)
            return;
        log_line(&errand->log, LOG_WARNING, "retention passes over job '%s': %s", other->job.text,
                 status.message);
    }
}

static bool apply_retention(struct errand *errand, struct overview *overview, size_t saved,
                            struct status *status)
{
    struct summaries whole = overview_summaries(overview, true);
    const struct summary *own = whole.items;
    while (own->lineage != overview->items[saved].summary.lineage)
        own++;
    bool *deletable = calloc(whole.count, sizeof *deletable);
    bool ok = deletable && retention_decide(errand->store.config->retention, whole, own, deletable);
    for (size_t i = 0; ok && i < whole.count; i++) {
        if (!deletable[i])
            continue;
        const struct stored *stored = overview_find(overview, &whole.items[i])->stored;
        if (stored_remove(stored, &errand->store, status))
            log_removal(errand, stored, "retention no longer keeps");
        else
            log_failure(errand, status);
    }
    free(deletable);
    return ok || fail_memory(status);
}

void errand_prune(struct errand *errand, struct overview *overview, size_t saved)
{
    const struct catalog *catalog = &errand->catalog;
    struct status status;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        if (!stored_is_finished(stored) &&
            is_overtaken(catalog, stored, &overview->items[saved].summary) &&
            !clear_unfinished(errand, stored, &status))
            log_failure(errand, &status);
    }
    /* No other count compares the checkpoints of different jobs. */
    size_t count = 0;
    struct catalog *others = NULL;
    if (errand->store.config->retention.experiment_best > 0) {
        others = catalogs_of_all(&errand->store, &count, &status);
        if (others)
            add_other_jobs(errand, overview, others, count);
        else
            log_failure(errand, &status);
    }
    if (!apply_retention(errand, overview, saved, &status))
        log_failure(errand, &status);
    for (size_t i = 0; others && i < count; i++)
        catalog_free(&others[i]);
    free(others);
}

/* ---- At a user's word */

/* The marker outlives the checkpoints, so their ids are never given again. */
bool errand_retire(struct errand *errand, struct status *status)
{
    const struct catalog *catalog = &errand->catalog;
    const struct store *store = &errand->store;
    if (catalog->last_id == catalog->retired_id)
        return true;
    struct path marker = layout_join(catalog->folder.text, layout_marker(catalog->last_id).text);
    if (!store_put(store, marker.text, "", 0, status))
        return false;
    struct label old = layout_marker(catalog->retired_id);
    if (catalog->retired_id > 0 &&
        !store_remove(store, catalog->folder.text, (const char *[]){old.text}, 1, status))
        log_failure(errand, status);
    errand_clear_unfinished(errand, 0);
    return true;
}

static bool delete_matching(struct errand *errand, const struct overview *overview,
                            struct status *status)
{
    const Wire__Errand *order = errand->order;
    bool found = false;
    for (size_t i = 0; i < overview->count; i++) {
        const struct overview_item *item = &overview->items[i];
        if ((order->checkpoint && item->checkpoint->id != order->checkpoint) ||
            (*order->history && strcmp(item->checkpoint->history, order->history) != 0))
            continue;
        found = true;
        if (!stored_remove(item->stored, &errand->store, status))
            return false;
        log_removal(errand, item->stored, "a user asked to delete");
        if (!errand_answer(errand, &item->checkpoint->base, NULL, status))
            return false;
    }
    return found || fail(status, CODE_NOT_FOUND,
                         "job '%s' has no such checkpoint in %s; `stepwell checkpoint list` shows "
                         "the ids and the histories that there are",
                         order->job, errand->store.config->location);
}

bool errand_delete(struct errand *errand, struct status *status)
{
    const Wire__Errand *order = errand->order;
    const struct catalog *catalog = &errand->catalog;
    const struct store *store = &errand->store;
    if (!order->checkpoint && !*order->history)
        return fail(status, CODE_INVALID, "say what to delete: a checkpoint's id, or a history");
    struct overview overview = {0};
    bool ok;
    if (*order->history) {
        ok = overview_add_all(&overview, catalog, store, status);
    } else {
        const struct stored *stored = catalog_require(catalog, store, order->checkpoint, status);
        ok = stored && overview_add(&overview, catalog, stored, store, NULL, status);
    }
    ok = ok && delete_matching(errand, &overview, status);
    overview_free(&overview);
    return ok;
}
