#include "storage/prune.h"

#include <stdlib.h>
#include <string.h>

void prune_log_removal(struct storage_request *request, const struct stored_checkpoint *stored,
                       const char *why)
{
    log_line(&request->log, LOG_INFO, "removed %s, which %s",
             blob_store_locate(&request->blobs, stored->folder.text).text, why);
}

void prune_log_failure(struct storage_request *request, const struct status *status)
{
    if (status->code != CODE_CANCELLED)
        log_line(&request->log, LOG_WARNING, "retention failed: %s", status->message);
}

/* ---- Unfinished saves */

/* Removes an unfinished folder, unless its writer commits first. The writer may still be at work;
 * commit.c says why removing the claim and then listing again makes that safe. */
static bool clear_unfinished(struct storage_request *request,
                             const struct stored_checkpoint *stored, struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    if (stored_may_have_lost_manifest(stored))
        return true;
    bool any_ours = false;
    for (size_t i = 0; i < stored->file_count; i++)
        any_ours |= layout_is_ours(stored->files[i].name);
    if (!any_ours) {
        blob_store_remove_if_empty(blobs, stored->folder.text);
        return true;
    }

    uint64_t step;
    const struct listing_item *claim = stored_claim(stored, &step);
    if (claim && !blob_store_remove_file(blobs, stored->folder.text, claim->name, status))
        return false;

    struct listing listing = {0};
    struct stored_checkpoint again;
    bool ok = stored_list_again(stored, blobs, &listing, &again, status);
    if (ok && !stored_is_finished(&again) && !stored_claim(&again, &step)) {
        ok = stored_remove(&again, blobs, status);
        if (ok)
            prune_log_removal(request, stored, "was never finished");
    }
    listing_free(&listing);
    return ok;
}

void prune_unfinished(struct storage_request *request, uint64_t writer)
{
    const struct catalog *catalog = &request->catalog;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored_checkpoint *stored = &catalog->checkpoints[i];
        if (stored_is_finished(stored) || (writer != ALL_WRITERS && stored->name.writer != writer))
            continue;
        struct status status;
        if (!clear_unfinished(request, stored, &status))
            prune_log_failure(request, &status);
    }
}

/* Returns whether the checkpoint that was just saved makes an unfinished save pointless. */
static bool is_overtaken(const struct catalog *catalog, const struct stored_checkpoint *unfinished,
                         const struct summary *saved)
{
    if (unfinished->name.id >= saved->name.id)
        return false;
    uint64_t step;
    if (unfinished->name.writer == saved->name.writer ||
        unfinished->name.id <= catalog->retired_id || !stored_claim(unfinished, &step))
        return true;

    /* Another lead may still be writing it. Its save is given up only for a sound checkpoint that
     * is at least as far on, and that goes on from all that the other lead has saved before. */
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored_checkpoint *earlier = &catalog->checkpoints[i];
        if (earlier->name.writer == unfinished->name.writer && stored_is_finished(earlier) &&
            !lineage_includes(saved->lineage, saved->name.id, earlier->name.id,
                              earlier->name.writer))
            return false;
    }
    return saved->health == HEALTH_SOUND && step <= saved->step;
}

/* ---- Retention */

/* Loads the other jobs' catalogs, and adds their checkpoints to the overview. A job that cannot be
 * read is skipped, which is safe: missing some checkpoints can only make retention keep more. */
static void add_other_jobs(struct storage_request *request, struct overview *overview,
                           struct catalog *jobs, size_t job_count)
{
    const struct blob_store *blobs = &request->blobs;
    for (struct catalog *job = jobs; job < jobs + job_count; job++) {
        if (strcmp(job->folder.text, request->catalog.folder.text) == 0)
            continue;
        struct status status;
        bool ok = catalog_load(job, blobs, &status);
        if (ok)
            ok = overview_add_all(overview, job, blobs, &status);
        if (ok)
            continue;
        if (status.code == CODE_CANCELLED)
            return;
        log_line(&request->log, LOG_WARNING, "retention passes over job '%s': %s", job->job.text,
                 status.message);
    }
}

/* Deletes the checkpoints that the counts do not keep. Only a checkpoint that is plainly whole, and
 * is where Stepwell put it, takes part. Any other neither takes the place of a good one, nor is
 * deleted. */
static void apply_retention(struct storage_request *request, struct overview *overview,
                            size_t saved)
{
    struct summaries whole = overview_whole_summaries(overview);
    const struct summary *own = whole.items;
    while (own->lineage != overview->items[saved].summary.lineage)
        own++;

    struct status status;
    bool *deletable = calloc(whole.count, sizeof *deletable);
    if (!deletable || !retention_decide(request->blobs.config->retention, whole, own, deletable)) {
        free(deletable);
        status_set_memory(&status);
        prune_log_failure(request, &status);
        return;
    }
    for (size_t i = 0; i < whole.count; i++) {
        if (!deletable[i])
            continue;
        const struct stored_checkpoint *stored = overview_find(overview, &whole.items[i])->stored;
        if (stored_remove(stored, &request->blobs, &status))
            prune_log_removal(request, stored, "retention no longer keeps");
        else
            prune_log_failure(request, &status);
    }
    free(deletable);
}

void prune_after_commit(struct storage_request *request, struct overview *overview, size_t saved)
{
    const struct catalog *catalog = &request->catalog;
    struct status status;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored_checkpoint *stored = &catalog->checkpoints[i];
        if (stored_is_finished(stored) ||
            !is_overtaken(catalog, stored, &overview->items[saved].summary))
            continue;
        if (!clear_unfinished(request, stored, &status))
            prune_log_failure(request, &status);
    }

    /* Only save_experiment_best compares the checkpoints of different jobs. */
    struct catalog *jobs = NULL;
    size_t job_count = 0;
    if (request->blobs.config->retention.experiment_best > 0) {
        jobs = catalog_list_jobs(&request->blobs, &job_count, &status);
        if (jobs)
            add_other_jobs(request, overview, jobs, job_count);
        else
            prune_log_failure(request, &status);
    }
    apply_retention(request, overview, saved);
    for (size_t i = 0; jobs && i < job_count; i++)
        catalog_free(&jobs[i]);
    free(jobs);
}
