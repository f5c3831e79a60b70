/* The errand that opens a checkpoint: one that is named, or the one to resume from. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "storage/storage_request.h"

enum {
    /* Another lead's retention may delete a checkpoint between its listing and its reading. */
    MAX_LISTINGS = 8,
};

/* Answers with the checkpoint and its record. */
static bool open_item(struct storage_request *request, const struct overview_item *item,
                      const char *notice, struct status *status)
{
    const struct stored *stored = item->stored;
    const struct blob_store *blobs = &request->blobs;
    struct manifest manifest;
    struct lineage *lineage = NULL;
    bool ok =
        (stored_read_manifest(stored, blobs, &manifest, status) &&
         stored_read_index(stored, blobs, &manifest, status) &&
         stored_read_extra(stored, blobs, &manifest, status) &&
         (!request->order->checks_files || stored_check_files(stored, blobs, &manifest, status))) ||
        stored_confirm_damage(stored, blobs, status);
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
        record->job = request->order->job;
        record->lineage = &lineage->wire;
        record->source = &source;
        Wire__Checkpoint checkpoint = *item->checkpoint;
        checkpoint.notice = notice;
        ok = storage_request_answer(request, &checkpoint.base, NULL, status) &&
             storage_request_answer(request, &record->base, NULL, status);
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

static bool open_by_id(struct storage_request *request, struct overview *overview,
                       struct status *status)
{
    const struct catalog *catalog = &request->catalog;
    const struct blob_store *blobs = &request->blobs;
    uint64_t id = request->order->checkpoint;
    const struct stored *stored = catalog_require(catalog, blobs, id, status);
    if (!stored || !overview_add(overview, catalog, stored, blobs, NULL, status))
        return false;
    if (overview->count == 0)
        return catalog_lacks(catalog, blobs, id, status);
    if (*overview->items->checkpoint->damage)
        return fail_unreadable(overview->items, status);
    return open_item(request, overview->items, "", status);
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
static bool read_candidates(struct storage_request *request, struct overview *overview,
                            struct resume resume, bool *stale, struct status *status)
{
    const struct catalog *catalog = &request->catalog;
    for (size_t i = catalog->count; i-- > 0;) {
        const struct stored *stored = &catalog->checkpoints[i];
        bool retired = stored->name.id <= catalog->retired_id;
        if (!stored_is_finished(stored) || (retired && !is_own(resume, stored->name)) ||
            is_outranked(overview, stored->name, resume))
            continue;
        size_t before = overview->count;
        if (!overview_add(overview, catalog, stored, &request->blobs, NULL, status))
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
static bool pass_over_unreadable(struct storage_request *request, const struct overview *overview,
                                 const struct summary *chosen, struct status *status)
{
    for (size_t i = overview->count; i-- > 0;) {
        const struct overview_item *item = &overview->items[i];
        if (!*item->checkpoint->damage || !overview_may_outrank(item, chosen))
            continue;
        if (item->unsupported)
            return fail_unreadable(item, status);
        if (!storage_request_answer(request, &item->checkpoint->base, NULL, status))
            return false;
    }
    return true;
}

static bool refuse_unrelated(const struct storage_request *request, const struct overview *overview,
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
        request->order->job, list);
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
static bool try_resuming(struct storage_request *request, struct overview *overview,
                         struct resume *resume, bool *again, struct status *status)
{
    if (!read_candidates(request, overview, *resume, again, status))
        return false;
    if (*again)
        return true;
    struct summaries all = overview_summaries(overview, false);
    if (!resume->own && history_find_unrelated(all))
        return refuse_unrelated(request, overview, status);
    const struct summary *chosen = history_choose(all, *resume);
    if (!pass_over_unreadable(request, overview, chosen, status))
        return false;
    if (!chosen)
        return fail(
            status, CODE_NOT_FOUND,
            "job '%s' has no whole checkpoint to go on from in %s; `stepwell checkpoint list` "
            "shows what there is",
            request->order->job, request->blobs.config->location);
    char notice[STATUS_MESSAGE_BYTES] = "";
    describe_choice(all, chosen, *resume, notice, sizeof notice);
    const struct overview_item *item = overview_find(overview, chosen);
    if (open_item(request, item, notice, status))
        return true;
    *again = status->code == CODE_NOT_FOUND || status->code == CODE_DATA_LOSS;
    if (status->code != CODE_DATA_LOSS)
        return *again;
    resume->after = chosen->name;
    struct status damage = *status;
    Wire__Checkpoint damaged = *item->checkpoint;
    damaged.damage = damage.message;
    return storage_request_answer(request, &damaged.base, NULL, status);
}

/* A folder that is not mounted looks empty, and a run must not start afresh for that. */
static bool check_mounted(struct storage_request *request, struct status *status)
{
    uint64_t storage_id = request->order->storage_id;
    if (request->catalog.last_id > 0 || !storage_id || storage_request_identify(request, status))
        return true;
    if (status->code == CODE_NOT_FOUND)
        status_set(status, CODE_UNAVAILABLE,
                   "the storage no longer has %s; mount it again or, if it was emptied on purpose, "
                   "restart the shards or write any line to that file",
                   blob_store_locate(&request->blobs, layout_storage_mark(storage_id).text).text);
    return false;
}

static bool open_to_resume(struct storage_request *request, struct overview *overview,
                           struct status *status)
{
    const Wire__StorageRequest *order = request->order;
    struct resume resume = {.own = order->lineage};
    if (order->after)
        resume.after = (struct checkpoint_name){order->after->id, order->after->writer};
    if (!check_mounted(request, status))
        return false;
    for (size_t left = MAX_LISTINGS + request->catalog.count; left > 0; left--) {
        bool again = false;
        if (!try_resuming(request, overview, &resume, &again, status))
            return false;
        if (!again)
            return true;
        overview_free(overview);
        if (!catalog_load(&request->catalog, &request->blobs, status))
            return false;
    }
    return fail(status, CODE_UNAVAILABLE,
                "the checkpoints of job '%s' keep being deleted as they are read; stop the other "
                "cluster that saves it",
                order->job);
}

bool storage_request_open(struct storage_request *request, struct status *status)
{
    struct overview overview = {0};
    bool ok = request->order->checkpoint ? open_by_id(request, &overview, status)
                                         : open_to_resume(request, &overview, status);
    overview_free(&overview);
    return ok;
}
