/* The errand that opens a checkpoint: one that is named, or the one to resume from. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "storage/errand.h"

enum {
    /* Another lead's retention may delete a checkpoint between its listing and its reading. */
    MAX_LISTINGS = 8,
};

/* Answers with the checkpoint and its record. */
static bool open_item(struct errand *errand, const struct overview_item *item, const char *notice,
                      struct status *status)
{
    const struct stored *stored = item->stored;
    const struct store *store = &errand->store;
    struct manifest manifest;
    struct lineage *lineage = NULL;
    bool ok =
        (stored_read_manifest(stored, store, &manifest, status) &&
         stored_read_index(stored, store, &manifest, status) &&
         stored_read_extra(stored, store, &manifest, status) &&
         (!errand->order->checks_files || stored_check_files(stored, store, &manifest, status))) ||
        stored_confirm_damage(stored, store, status);
    if (ok && !(lineage = malloc(sizeof *lineage)))
        ok = fail_memory(status);
    if (ok) {
        Wire__Record *record = manifest.record;
        /* The parent is what the manifest says it is: a copy under another id is no descendant. */
        lineage_copy(lineage, record->lineage);
        lineage_set_parent(lineage, manifest.id, record->lineage->writer);
        if (lineage->wire.restore > stored->name.id)
            lineage->wire.restore = stored->name.id;
        Wire__CheckpointName source = WIRE__CHECKPOINT_NAME__INIT;
        source.id = stored->name.id;
        source.writer = stored->name.writer;
        record->job = errand->order->job;
        record->lineage = &lineage->wire;
        record->source = &source;
        Wire__Checkpoint checkpoint = *item->checkpoint;
        checkpoint.notice = notice;
        ok = errand_answer(errand, &checkpoint.base, NULL, status) &&
             errand_answer(errand, &record->base, NULL, status);
    }
    free(lineage);
    manifest_free(&manifest);
    return ok;
}

static bool fail_unreadable(const struct overview_item *item, struct status *status)
{
    return fail(status, item->unsupported ? CODE_UNSUPPORTED : CODE_DATA_LOSS, "%s",
                item->checkpoint->damage);
}

static bool open_by_id(struct errand *errand, struct overview *overview, struct status *status)
{
    const struct catalog *catalog = &errand->catalog;
    const struct store *store = &errand->store;
    uint64_t id = errand->order->checkpoint;
    const struct stored *stored = catalog_require(catalog, store, id, status);
    if (!stored || !overview_add(overview, catalog, stored, store, NULL, status))
        return false;
    if (overview->count == 0)
        return catalog_lacks(catalog, store, id, status);
    if (*overview->items->checkpoint->damage)
        return fail_unreadable(overview->items, status);
    return open_item(errand, overview->items, "", status);
}

/* ---- Resuming */

static bool is_own(struct resume resume, struct checkpoint_name name)
{
    return resume.own && lineage_includes(resume.own, UINT64_MAX, name.id, name.writer);
}

/* Whether a checkpoint that has been read ranks above this one, whatever its manifest says. So a
 * first choice costs a manifest for each branch, however many checkpoints are kept. */
static bool is_outranked(const struct overview *overview, struct checkpoint_name name,
                         struct resume resume)
{
    for (size_t i = 0; !resume.after.id && i < overview->count; i++) {
        const struct summary *read = &overview->items[i].summary;
        if (read->lineage && (resume.own ? is_own(resume, read->name) : !read->retired) &&
            history_includes(read, name))
            return true;
    }
    return false;
}

/* Leaves the overview by id. Sets `*stale` if a checkpoint that the catalog lists has gone. */
static bool read_candidates(struct errand *errand, struct overview *overview, struct resume resume,
                            bool *stale, struct status *status)
{
    const struct catalog *catalog = &errand->catalog;
    for (size_t i = catalog->count; i-- > 0;) {
        const struct stored *stored = &catalog->checkpoints[i];
        bool retired = stored->name.id <= catalog->retired_id;
        if (!stored_is_finished(stored) || (retired && !is_own(resume, stored->name)) ||
            is_outranked(overview, stored->name, resume))
            continue;
        size_t before = overview->count;
        if (!overview_add(overview, catalog, stored, &errand->store, NULL, status))
            return false;
        *stale |= overview->count == before;
    }
    for (size_t i = 0; i < overview->count / 2; i++) {
        struct overview_item first = overview->items[i];
        overview->items[i] = overview->items[overview->count - 1 - i];
        overview->items[overview->count - 1 - i] = first;
    }
    return true;
}

/* Announces each checkpoint whose manifest is damaged, if it may have been the better. One
 * that a later release wrote is not passed over. */
static bool pass_over_unreadable(struct errand *errand, const struct overview *overview,
                                 const struct summary *chosen, struct status *status)
{
    for (size_t i = overview->count; i-- > 0;) {
        const struct overview_item *item = &overview->items[i];
        if (!*item->checkpoint->damage || !overview_may_outrank(item, chosen))
            continue;
        if (item->unsupported)
            return fail_unreadable(item, status);
        if (!errand_answer(errand, &item->checkpoint->base, NULL, status))
            return false;
    }
    return true;
}

static bool refuse_unrelated(const struct errand *errand, const struct overview *overview,
                             struct status *status)
{
    char list[600] = "";
    for (size_t i = overview->count; i-- > 0;) {
        const struct overview_item *item = &overview->items[i];
        const Wire__Checkpoint *each = item->checkpoint;
        if (each->version > 1 && !strstr(list, each->history))
            text_append(list, sizeof list,
                        "%s%s ends at checkpoint %" PRIu64 " (step %" PRIu64 ", by %s)",
                        *list ? "; " : "", each->history, each->id, each->step, each->writer);
    }
    return fail(
        status, CODE_EXISTS,
        "unrelated runs have saved job '%s', so it is not clear which to resume. Choose one "
        "with `stepwell checkpoint restore --checkpoint ID`, or remove the others with "
        "`stepwell checkpoint delete --history HISTORY`. The histories: %s",
        errand->order->job, list);
}

static void describe_choice(struct summaries all, const struct summary *chosen,
                            struct resume resume, char *text, size_t size)
{
    const struct summary *other = history_find_other_branch(all, chosen);
    if (!other || resume.after.id || is_own(resume, chosen->name))
        return;
    text_format(text, size,
                "its checkpoints branch, and it goes on from checkpoint %" PRIu64 " (step %" PRIu64
                "), %s. Another branch ends at checkpoint %" PRIu64 " (step %" PRIu64
                "), and stays until `stepwell checkpoint delete` removes it",
                chosen->name.id, chosen->step,
                chosen->lineage->restore > other->lineage->restore
                    ? "on the branch that a restore chose"
                    : "which got furthest",
                other->name.id, other->step);
}

/* Returns true if it has answered, or if the caller must load the catalog and try `*again`. */
static bool try_resuming(struct errand *errand, struct overview *overview, struct resume *resume,
                         bool *again, struct status *status)
{
    if (!read_candidates(errand, overview, *resume, again, status))
        return false;
    if (*again)
        return true;
    struct summaries all = overview_summaries(overview, false);
    if (!resume->own && history_find_unrelated(all))
        return refuse_unrelated(errand, overview, status);
    const struct summary *chosen = history_choose(all, *resume);
    if (!pass_over_unreadable(errand, overview, chosen, status))
        return false;
    if (!chosen)
        return fail(
            status, CODE_NOT_FOUND,
            "job '%s' has no whole checkpoint to go on from in %s; `stepwell checkpoint list` "
            "shows what there is",
            errand->order->job, errand->store.config->location);
    char notice[STATUS_MESSAGE_BYTES] = "";
    describe_choice(all, chosen, *resume, notice, sizeof notice);
    const struct overview_item *item = overview_find(overview, chosen);
    if (open_item(errand, item, notice, status))
        return true;
    *again = status->code == CODE_NOT_FOUND || status->code == CODE_DATA_LOSS;
    if (status->code != CODE_DATA_LOSS)
        return *again;
    resume->after = chosen->name;
    struct status damage = *status;
    Wire__Checkpoint damaged = *item->checkpoint;
    damaged.damage = damage.message;
    return errand_answer(errand, &damaged.base, NULL, status);
}

/* A folder that is not mounted looks empty, and a run must not start afresh for that. */
static bool check_mounted(struct errand *errand, struct status *status)
{
    uint64_t storage_id = errand->order->storage_id;
    if (errand->catalog.last_id > 0 || !storage_id || errand_identify(errand, status))
        return true;
    if (status->code == CODE_NOT_FOUND)
        status_set(status, CODE_UNAVAILABLE,
                   "the storage no longer has %s; mount it again or, if it was emptied on purpose, "
                   "restart the shards or write any line to that file",
                   store_locate(&errand->store, layout_storage_mark(storage_id).text).text);
    return false;
}

static bool open_to_resume(struct errand *errand, struct overview *overview, struct status *status)
{
    const Wire__Errand *order = errand->order;
    struct resume resume = {.own = order->lineage};
    if (order->after)
        resume.after = (struct checkpoint_name){order->after->id, order->after->writer};
    if (!check_mounted(errand, status))
        return false;
    for (size_t left = MAX_LISTINGS + errand->catalog.count; left > 0; left--) {
        bool again = false;
        if (!try_resuming(errand, overview, &resume, &again, status))
            return false;
        if (!again)
            return true;
        overview_free(overview);
        if (!catalog_load(&errand->catalog, &errand->store, status))
            return false;
    }
    return fail(status, CODE_UNAVAILABLE,
                "the checkpoints of job '%s' keep being deleted as they are read; stop the other "
                "cluster that saves it",
                order->job);
}

bool errand_open(struct errand *errand, struct status *status)
{
    struct overview overview = {0};
    bool ok = errand->order->checkpoint ? open_by_id(errand, &overview, status)
                                        : open_to_resume(errand, &overview, status);
    overview_free(&overview);
    return ok;
}
