/* Handles the OPEN request, which answers with a checkpoint and its record. The caller either names
 * the checkpoint, or asks for the one to resume from. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "storage/handlers.h"

enum {
    /* How often a resume lists the job's folder again because a checkpoint has gone between its
     * listing and its reading, as happens when another lead applies retention. */
    MAX_RELISTINGS = 8,
};

/* Answers with the checkpoint, and then with its record as the state that goes on from it. */
static bool answer_with_record(struct storage_request *request, const struct overview_item *item,
                               struct manifest *manifest, const char *notice, struct status *status)
{
    struct lineage *lineage = malloc(sizeof *lineage);
    if (!lineage)
        return fail_memory(status);
    Wire__Record *record = manifest->record;
    struct checkpoint_name name = item->stored->name;
    /* The parent's id comes from the manifest and not from the folder. Otherwise a checkpoint that
     * was copied to a higher id would seem to go on from all that its writer saved in between. */
    lineage_copy(lineage, record->lineage);
    lineage_set_parent(lineage, manifest->id, record->lineage->writer);
    if (lineage->wire.restore > name.id)
        lineage->wire.restore = name.id;
    Wire__CheckpointName source = WIRE__CHECKPOINT_NAME__INIT;
    source.id = name.id;
    source.writer = name.writer;
    record->job = request->args->job;
    record->lineage = &lineage->wire;
    record->source = &source;

    Wire__Checkpoint checkpoint = *item->checkpoint;
    checkpoint.notice = notice;
    bool ok = storage_request_answer(request, &checkpoint.base, NULL, status);
    if (ok)
        ok = storage_request_answer(request, &record->base, NULL, status);
    free(lineage);
    return ok;
}

/* Reads a checkpoint's record, and answers with both. It fails with CODE_DATA_LOSS if the
 * checkpoint is damaged, and with CODE_NOT_FOUND if it has been deleted meanwhile. */
static bool open_item(struct storage_request *request, const struct overview_item *item,
                      const char *notice, struct status *status)
{
    const struct stored_checkpoint *stored = item->stored;
    const struct blob_store *blobs = &request->blobs;
    struct manifest manifest;
    bool ok = stored_read_record(stored, blobs, &manifest, status);
    if (ok && request->args->checks_files)
        ok = stored_check_files(stored, blobs, &manifest, status);
    if (ok)
        ok = answer_with_record(request, item, &manifest, notice, status);
    else
        stored_confirm_damage(stored, blobs, status);
    manifest_free(&manifest);
    return ok;
}

/* Fails with the reason why an item's manifest could not be used. */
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
    uint64_t id = request->args->checkpoint;
    const struct stored_checkpoint *stored = catalog_require(catalog, blobs, id, status);
    if (!stored)
        return false;
    if (!overview_add(overview, catalog, stored, blobs, NULL, status))
        return false;
    if (overview->count == 0)
        return catalog_fail_not_found(catalog, blobs, id, status);
    const struct overview_item *item = &overview->items[0];
    if (*item->checkpoint->damage)
        return fail_unreadable(item, status);
    return open_item(request, item, "", status);
}

/* ---- Resuming */

/* Returns whether the state that the lead has lost goes on from this checkpoint. */
static bool is_own(struct resume resume, struct checkpoint_name name)
{
    return resume.own && lineage_includes(resume.own, UINT64_MAX, name.id, name.writer);
}

/* Returns whether a manifest need not be read, because a candidate that has been read goes on from
 * that checkpoint. So a first choice costs one manifest for each branch, however many checkpoints
 * are kept. */
static bool is_outranked(const struct overview *overview, struct checkpoint_name name,
                         struct resume resume)
{
    if (resume.after.id)
        return false; /* the first choice was damaged, so its ancestors are candidates now */
    for (size_t i = 0; i < overview->count; i++) {
        const struct summary *read = &overview->items[i].summary;
        if (!read->lineage)
            continue;
        bool is_candidate = resume.own ? is_own(resume, read->name) : !read->retired;
        if (is_candidate && history_includes(read, name))
            return true;
    }
    return false;
}

/* Fills the overview, in order of id, with the checkpoints that a resume might take. Sets `*stale`
 * if a checkpoint that the catalog lists has gone. */
static bool read_candidates(struct storage_request *request, struct overview *overview,
                            struct resume resume, bool *stale, struct status *status)
{
    /* The newest are read first, since they rule out their ancestors. */
    const struct catalog *catalog = &request->catalog;
    for (size_t i = catalog->count; i-- > 0;) {
        const struct stored_checkpoint *stored = &catalog->checkpoints[i];
        bool retired = stored->name.id <= catalog->retired_id;
        if (!stored_is_finished(stored) || (retired && !is_own(resume, stored->name)) ||
            is_outranked(overview, stored->name, resume))
            continue;
        size_t count_before = overview->count;
        if (!overview_add(overview, catalog, stored, &request->blobs, NULL, status))
            return false;
        if (overview->count == count_before)
            *stale = true;
    }
    for (size_t i = 0; i < overview->count / 2; i++) {
        struct overview_item swapped = overview->items[i];
        overview->items[i] = overview->items[overview->count - 1 - i];
        overview->items[overview->count - 1 - i] = swapped;
    }
    return true;
}

/* Answers with each checkpoint whose manifest is damaged or lost, if it may have been a better
 * choice than `chosen`. If a later release wrote such a checkpoint, the resume fails instead. */
static bool report_unreadable(struct storage_request *request, const struct overview *overview,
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

/* Fails with CODE_EXISTS, and names the last checkpoint of each history. */
static bool fail_unrelated(const struct storage_request *request, const struct overview *overview,
                           struct status *status)
{
    char list[600] = "";
    for (size_t i = overview->count; i-- > 0;) {
        const Wire__Checkpoint *each = overview->items[i].checkpoint;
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
        request->args->job, list);
}

/* Writes a notice if the resume has had to choose between branches. */
static void describe_choice(struct summaries all, const struct summary *chosen,
                            struct resume resume, char *text, size_t size)
{
    const struct summary *other = history_find_other_branch(all, chosen);
    if (!other || resume.after.id || is_own(resume, chosen->name))
        return;
    bool by_restore = chosen->lineage->restore > other->lineage->restore;
    text_format(text, size,
                "its checkpoints branch, and it goes on from checkpoint %" PRIu64 " (step %" PRIu64
                "), %s. Another branch ends at checkpoint %" PRIu64 " (step %" PRIu64
                "), and stays until `stepwell checkpoint delete` removes it",
                chosen->name.id, chosen->step,
                by_restore ? "on the branch that a restore chose" : "which got furthest",
                other->name.id, other->step);
}

/* Warns of the newest folder after `chosen` that may have been a checkpoint of version 1. The
 * warning is added to the notice or, if `chosen` is NULL and so there is no notice, is logged. */
static void warn_of_missing_manifest(const struct storage_request *request,
                                     const struct summary *chosen, char *notice, size_t size)
{
    const struct catalog *catalog = &request->catalog;
    for (size_t i = catalog->count; i-- > 0;) {
        const struct stored_checkpoint *stored = &catalog->checkpoints[i];
        if (stored->name.id <= catalog->retired_id ||
            (chosen && stored->name.id <= chosen->name.id))
            return;
        if (!stored_may_have_lost_manifest(stored))
            continue;
        char warning[STATUS_MESSAGE_BYTES];
        text_format(
            warning, sizeof warning,
            "%s has no manifest, so it is passed over; put the manifest back or, if that save "
            "never finished, remove the folder",
            blob_store_locate(&request->blobs, stored->folder.text).text);
        if (chosen)
            text_append(notice, size, "%s%s", *notice ? ". " : "", warning);
        else
            log_line(&request->log, LOG_WARNING, "%s", warning);
        return;
    }
}

enum resume_result {
    RESUME_ANSWERED,
    RESUME_FAILED,
    RESUME_TRY_AGAIN, /* with a fresh catalog, since a checkpoint has gone or has proved damaged */
};

/* Chooses a checkpoint from the catalog, and opens it. If that one proves damaged, this reports it
 * to the caller and sets `resume->after`, so that the next try takes the next best. */
static enum resume_result try_resume(struct storage_request *request, struct overview *overview,
                                     struct resume *resume, struct status *status)
{
    bool stale = false;
    if (!read_candidates(request, overview, *resume, &stale, status))
        return RESUME_FAILED;
    if (stale)
        return RESUME_TRY_AGAIN;

    struct summaries all = overview_summaries(overview);
    if (!resume->own && history_find_unrelated(all)) {
        fail_unrelated(request, overview, status);
        return RESUME_FAILED;
    }
    const struct summary *chosen = history_choose(all, *resume);
    if (!report_unreadable(request, overview, chosen, status))
        return RESUME_FAILED;
    char notice[STATUS_MESSAGE_BYTES] = "";
    if (chosen)
        describe_choice(all, chosen, *resume, notice, sizeof notice);
    warn_of_missing_manifest(request, chosen, notice, sizeof notice);
    if (!chosen) {
        status_set(
            status, CODE_NOT_FOUND,
            "job '%s' has no whole checkpoint to go on from in %s; `stepwell checkpoint list` "
            "shows what there is",
            request->args->job, request->blobs.config->location);
        return RESUME_FAILED;
    }

    const struct overview_item *item = overview_find(overview, chosen);
    if (open_item(request, item, notice, status))
        return RESUME_ANSWERED;
    if (status->code == CODE_NOT_FOUND)
        return RESUME_TRY_AGAIN;
    if (status->code != CODE_DATA_LOSS)
        return RESUME_FAILED;

    resume->after = chosen->name;
    struct status damage = *status;
    Wire__Checkpoint damaged = *item->checkpoint;
    damaged.damage = damage.message;
    if (!storage_request_answer(request, &damaged.base, NULL, status))
        return RESUME_FAILED;
    return RESUME_TRY_AGAIN;
}

/* Fails if there is no trace of the job and the storage mark has gone too. A folder that is not
 * mounted looks empty, and a run must not start afresh for that reason. */
static bool check_mounted(struct storage_request *request, struct status *status)
{
    uint64_t storage_id = request->args->storage_id;
    if (request->catalog.last_id > 0 || !storage_id)
        return true;
    if (storage_on_identify(request, status))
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
    const Wire__StorageRequest *args = request->args;
    struct resume resume = {.own = args->lineage};
    if (args->after)
        resume.after = (struct checkpoint_name){args->after->id, args->after->writer};
    if (!check_mounted(request, status))
        return false;

    /* Each checkpoint may also cost one try by being damaged. */
    size_t max_tries = MAX_RELISTINGS + request->catalog.count;
    for (size_t i = 0; i < max_tries; i++) {
        enum resume_result result = try_resume(request, overview, &resume, status);
        if (result != RESUME_TRY_AGAIN)
            return result == RESUME_ANSWERED;
        overview_free(overview);
        if (!catalog_load(&request->catalog, &request->blobs, status))
            return false;
    }
    return fail(status, CODE_UNAVAILABLE,
                "the checkpoints of job '%s' keep being deleted as they are read; stop the other "
                "cluster that saves it",
                args->job);
}

bool storage_on_open(struct storage_request *request, struct status *status)
{
    struct overview overview = {0};
    bool ok = request->args->checkpoint ? open_by_id(request, &overview, status)
                                        : open_to_resume(request, &overview, status);
    overview_free(&overview);
    return ok;
}
