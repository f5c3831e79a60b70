/* Handles the LIST and VERIFY requests. Both answer with a Checkpoint for each checkpoint that they
 * cover. LIST reads only manifests, and VERIFY reads every byte. */
#include <inttypes.h>
#include <stdlib.h>

#include "storage/handlers.h"
#include "storage/shard_read.h"

/* Sets `ends_branch` and `latest` in the checkpoints of one job. */
static void mark_branches(struct overview *overview)
{
    struct summaries all = overview_summaries(overview);
    for (size_t i = 0; i < all.count; i++)
        overview_find(overview, &all.items[i])->checkpoint->ends_branch =
            history_ends_at(all, &all.items[i]);
    if (history_find_unrelated(all))
        return;

    const struct summary *chosen = history_choose(all, (struct resume){0});
    Wire__Checkpoint *latest = chosen ? overview_find(overview, chosen)->checkpoint : NULL;
    /* A checkpoint whose manifest cannot be read may be the latest all the same. Marking it so
     * means that nobody who asks for the latest is silently given an older one. */
    for (size_t i = 0; i < overview->count; i++) {
        Wire__Checkpoint *each = overview->items[i].checkpoint;
        if (*each->damage && !each->retired && overview_may_outrank(&overview->items[i], chosen))
            latest = each;
    }
    if (latest)
        latest->latest = true;
}

/* Reads a checkpoint whole, and answers with what it found. A checkpoint that has been deleted
 * meanwhile gets no answer. Damage is part of the answer; only an error of the storage fails. */
static bool verify_and_answer(struct storage_request *request, const struct overview_item *item,
                              struct status *status)
{
    const struct stored_checkpoint *stored = item->stored;
    const struct blob_store *blobs = &request->blobs;
    struct manifest manifest;
    struct status failure;
    bool nonfinite = false;
    bool sound = stored_read_record(stored, blobs, &manifest, &failure);
    if (sound)
        sound = shard_files_verify(stored, blobs, &manifest, &nonfinite, &failure);
    if (!sound)
        stored_confirm_damage(stored, blobs, &failure);
    manifest_free(&manifest);

    Wire__Checkpoint checkpoint = *item->checkpoint;
    checkpoint.nonfinite |= nonfinite;
    if (!sound) {
        if (failure.code == CODE_NOT_FOUND)
            return true;
        if (failure.code != CODE_DATA_LOSS && failure.code != CODE_UNSUPPORTED) {
            *status = failure;
            return false;
        }
        checkpoint.damage = failure.message;
    }
    return storage_request_answer(request, &checkpoint.base, NULL, status);
}

/* Loads a job's catalog, answers for its checkpoints that the request covers, and frees the
 * catalog. Sets `*found` if there was any such checkpoint. */
static bool list_job(struct storage_request *request, struct catalog *catalog, bool *found,
                     struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    uint64_t id = request->args->checkpoint; /* 0 for all */
    bool verifies = request->args->kind == WIRE__STORAGE_REQUEST__KIND__KIND_VERIFY;
    /* Listing one checkpoint needs the other manifests, to say whether it is the latest. Verifying
     * one does not. */
    bool reads_all = !verifies || !id;

    struct overview overview = {0};
    bool ok = catalog_load(catalog, blobs, status);
    for (size_t i = 0; ok && i < catalog->count; i++) {
        const struct stored_checkpoint *stored = &catalog->checkpoints[i];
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
        if (verifies && !*item->checkpoint->damage)
            ok = verify_and_answer(request, item, status);
        else
            ok = storage_request_answer(request, &item->checkpoint->base, NULL, status);
    }
    overview_free(&overview);
    catalog_free(catalog);
    return ok;
}

bool storage_on_list(struct storage_request *request, struct status *status)
{
    uint64_t id = request->args->checkpoint;
    bool found = false;
    if (*request->args->job) {
        if (!list_job(request, &request->catalog, &found, status))
            return false;
        if (id && !found)
            return catalog_fail_not_found(&request->catalog, &request->blobs, id, status);
        return true;
    }

    size_t job_count;
    struct catalog *jobs = catalog_list_jobs(&request->blobs, &job_count, status);
    if (!jobs)
        return false;
    bool ok = true;
    for (size_t i = 0; ok && i < job_count; i++)
        ok = list_job(request, &jobs[i], &found, status);
    free(jobs);
    if (ok && id && !found)
        return fail(status, CODE_NOT_FOUND,
                    "no job has a checkpoint %" PRIu64
                    " in %s; `stepwell checkpoint list` shows what there is",
                    id, request->blobs.config->location);
    return ok;
}
