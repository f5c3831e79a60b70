/* The errands that begin, commit and abandon a checkpoint.
 *
 * Any number of leads may save one job at once, and there is no lock. Each folder's name has its
 * writer in it, so no two writers share a file. Two further agreements rest on one fact: if two
 * parties each change the storage and then list it, at least one sees the other's change.
 *
 * - A lead writes a claim under its chosen id and then lists. If another folder has that id or a
 *   higher one, it withdraws and tries again. So at most one lead keeps an id, and ids only grow.
 * - A lead that clears away an unfinished folder (storage/prune.c) removes the claim and then
 * lists, and goes on only if there is no manifest. A lead that commits writes the manifest and then
 * lists, and goes on only if its claim is there. So no save is both cleared away and reported as
 * done.
 *
 * The finished marker follows the manifest. It tells a checkpoint that has lost its manifest, which
 * is damaged and is kept, from a save that never had one, which is cleared away. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/checksum.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "storage/storage_request.h"

enum {
    MAX_CLAIMS = 16,
    CLAIM_SPREAD = 4, /* how many ids leads that have collided choose among */
};

/* ---- Beginning */

static bool is_contested(const struct catalog *catalog, struct checkpoint_name name)
{
    for (size_t i = 0; i < catalog->count; i++)
        if (catalog->checkpoints[i].name.id == name.id &&
            catalog->checkpoints[i].name.writer != name.writer)
            return true;
    return catalog->last_id > name.id || catalog->retired_id == name.id;
}

bool storage_request_begin(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *order = request->order;
    const struct blob_store *blobs = &request->blobs;
    struct catalog *catalog = &request->catalog;
    struct label claim = layout_claim(order->step);
    struct checkpoint_name name = storage_request_checkpoint(request);
    if (name.writer == 0)
        return fail(status, CODE_INVALID, "a StorageRequest that claims an id needs a writer");
    storage_request_clear_unfinished(request, order->needs_room ? 0 : name.writer);
    for (unsigned attempt = 0; attempt < MAX_CLAIMS; attempt++) {
        if (name.id < catalog->last_id)
            name.id = catalog->last_id;
        if (name.id >= MAX_CHECKPOINT_ID - CLAIM_SPREAD)
            return fail(status, CODE_OUT_OF_RANGE,
                        "%s has run out of ids; give the job another name",
                        blob_store_locate(blobs, catalog->folder.text).text);
        name.id += 1 + (attempt > 0 ? (name.writer >> 2 * attempt) % CLAIM_SPREAD : 0);
        struct path folder = layout_checkpoint(catalog->folder.text, name);
        if (!blob_store_put(blobs, layout_join(folder.text, claim.text).text, "", 0, status)) {
            blob_store_remove_if_empty(blobs, folder.text);
            return false;
        }
        if (!catalog_load(catalog, blobs, status))
            return false;
        if (!is_contested(catalog, name)) {
            Wire__Checkpoint checkpoint = WIRE__CHECKPOINT__INIT;
            checkpoint.id = name.id;
            return storage_request_answer(request, &checkpoint.base, NULL, status);
        }
        if (!blob_store_remove(blobs, folder.text, (const char *[]){claim.text}, 1, status))
            return false;
        blob_store_remove_if_empty(blobs, folder.text);
    }
    return fail(status, CODE_ABORTED,
                "other leads keep taking the next id in %s; give each run a job name of its own",
                blob_store_locate(blobs, catalog->folder.text).text);
}

/* ---- Committing */

static struct label time_now(void)
{
    struct timespec now;
    struct label text;
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(text.text, sizeof text.text, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    text_append(text.text, sizeof text.text, ".%03ldZ", now.tv_nsec / 1000000);
    return text;
}

static struct path own_folder(const struct storage_request *request)
{
    return layout_checkpoint(request->catalog.folder.text, storage_request_checkpoint(request));
}

/* The errand's folder, if its claim still stands. */
static const struct stored *find_claimed(const struct storage_request *request,
                                         struct status *status)
{
    const struct stored *stored =
        catalog_find(&request->catalog, storage_request_checkpoint(request));
    uint64_t step;
    if (stored && stored_claim(stored, &step))
        return stored;
    status_set(
        status, CODE_ABORTED,
        "%s was cleared away while it was being written; check whether another cluster saves "
        "a job of this name",
        blob_store_locate(&request->blobs, own_folder(request).text).text);
    return NULL;
}

static bool check_parts(const struct storage_request *request, const struct manifest *manifest,
                        struct status *status)
{
    const Wire__StorageRequest *order = request->order;
    const Wire__Record *record = order->record;
    if (!record->map || order->n_receipts != record->map->shards || !record->lineage ||
        record->lineage->writer != order->writer)
        return fail(status, CODE_INVALID,
                    "a checkpoint needs a map, its writer's lineage, and each shard's receipt");
    if (!manifest_check_receipts(manifest, status))
        return false;
    const struct stored *stored = find_claimed(request, status);
    if (!stored)
        return false;
    if (stored_is_finished(stored))
        return fail(status, CODE_EXISTS, "%s is a checkpoint already",
                    blob_store_locate(&request->blobs, stored->folder.text).text);
    if (stored_check_shards(stored, &request->blobs, manifest, status))
        return true;
    char *remedy = strrchr(status->message, ';');
    if (remedy)
        *remedy = '\0';
    return fail(status, CODE_PRECONDITION,
                "as the lead sees it, %s; every shard must have the same checkpoint storage, so "
                "a folder must be on a file system that they share",
                status->message);
}

/* Keeps the parent, and the writers that still have a checkpoint. So a lineage does not grow with
 * each restart. */
static void trim_lineage(Wire__Lineage *lineage, const struct catalog *catalog, uint64_t id)
{
    size_t kept = 0;
    for (size_t i = 0; i < lineage->n_ancestors; i++) {
        bool needed = i == 0;
        for (size_t k = 0; !needed && k < catalog->count; k++)
            needed = catalog->checkpoints[k].name.writer == lineage->ancestors[i]->writer;
        if (needed)
            lineage->ancestors[kept++] = lineage->ancestors[i];
    }
    lineage->n_ancestors = kept;
    if (lineage->restore > id)
        lineage->restore = id;
}

static bool put_checked(const struct storage_request *request, const char *name, const void *data,
                        size_t bytes, struct file_check *file, struct status *status)
{
    *file = (struct file_check){bytes, XXH3_64bits(data, bytes)};
    return blob_store_put(&request->blobs, layout_join(own_folder(request).text, name).text, data,
                          bytes, status);
}

static bool write_files(const struct storage_request *request, struct manifest *manifest,
                        struct status *status)
{
    const Wire__Progress *progress = manifest->record->progress;
    if (progress && progress->extra.len > 0 &&
        !put_checked(request, EXTRA_FILE, progress->extra.data, progress->extra.len,
                     &manifest->extra, status))
        return false;
    size_t bytes;
    char *text = index_print(manifest, &bytes, status);
    bool ok = text && put_checked(request, INDEX_FILE, text, bytes, &manifest->index, status);
    free(text);
    if (!ok)
        return false;
    text = manifest_print(manifest, &bytes, status);
    ok = text &&
         blob_store_put(&request->blobs, layout_join(own_folder(request).text, MANIFEST_FILE).text,
                        text, bytes, status);
    free(text);
    return ok &&
           blob_store_put(&request->blobs,
                          layout_join(own_folder(request).text, FINISHED_FILE).text, "", 0, status);
}

/* Lists the job's folder again, and withdraws the checkpoint if it is being cleared away. */
static bool confirm(struct storage_request *request, const struct manifest *manifest,
                    struct status *status)
{
    if (!catalog_load(&request->catalog, &request->blobs, status))
        return false;
    const struct stored *stored = find_claimed(request, status);
    if (stored_has_manifest(stored) &&
        stored_check_files(stored, &request->blobs, manifest, status))
        return true;
    if (stored)
        status_set(status, CODE_UNAVAILABLE,
                   "%s lacks a file that was just written; check the checkpoint storage",
                   blob_store_locate(&request->blobs, stored->folder.text).text);
    struct status ignored;
    stored = catalog_find(&request->catalog, storage_request_checkpoint(request));
    if (stored)
        stored_remove(stored, &request->blobs, &ignored);
    return false;
}

static void describe_rival(struct overview *overview, const struct summary *saved, char *text,
                           size_t size)
{
    struct summaries all = overview_summaries(overview, false);
    const struct summary *rival = history_find_rival(all, saved);
    if (!rival)
        return;
    const Wire__Checkpoint *theirs = overview_find(overview, rival)->checkpoint;
    text_format(text, size,
                "checkpoint %" PRIu64 " (step %" PRIu64 ") does not go on from checkpoint %" PRIu64
                " (step %" PRIu64 "), which %s saved under the same job name. Both are kept, and ",
                saved->name.id, saved->step, theirs->id, theirs->step,
                *theirs->writer ? theirs->writer : "an earlier release");
    const struct summary *chosen = history_choose(all, (struct resume){0});
    if (chosen && !history_find_unrelated(all))
        text_append(text, size, "a resume would take checkpoint %" PRIu64, chosen->name.id);
    else
        text_append(text, size, "a resume is refused until one is restored or deleted");
    text_append(text, size, "; give each run a job name of its own");
}

/* A folder that is not mounted looks empty, and takes a save all the same. */
static void describe_gap(const struct storage_request *request, const Wire__Checkpoint *saved,
                         char *text, size_t size)
{
    if (saved->parent && request->catalog.count == 1)
        text_format(
            text, size,
            "%s has none of the job's earlier checkpoints; unless they were deleted, check that it "
            "is still mounted, since a new mount would hide checkpoint %" PRIu64,
            request->blobs.config->location, saved->id);
}

static void follow_up(struct storage_request *request, const struct manifest *manifest)
{
    const struct catalog *catalog = &request->catalog;
    struct overview overview = {0};
    struct status status;
    size_t saved = 0;
    bool ok = true;
    for (size_t i = 0; ok && i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        bool is_own = names_equal(stored->name, storage_request_checkpoint(request));
        saved = is_own ? overview.count : saved;
        if (stored_is_finished(stored))
            ok = overview_add(&overview, catalog, stored, &request->blobs, is_own ? manifest : NULL,
                              &status);
    }
    if (ok && saved < overview.count) {
        char notice[STATUS_MESSAGE_BYTES] = "";
        Wire__Checkpoint checkpoint = *overview.items[saved].checkpoint;
        checkpoint.notice = notice;
        describe_rival(&overview, &overview.items[saved].summary, notice, sizeof notice);
        describe_gap(request, &checkpoint, notice, sizeof notice);
        ok = !*notice || storage_request_answer(request, &checkpoint.base, NULL, &status);
        storage_request_prune(request, &overview, saved);
    }
    if (!ok && status.code != CODE_CANCELLED)
        log_line(&request->log, LOG_WARNING, "retention failed: %s", status.message);
    overview_free(&overview);
}

/* It answers before retention, so that no trouble there can make the save seem to have failed. */
static bool conclude(struct storage_request *request, const struct manifest *manifest,
                     struct status *status)
{
    const struct stored *stored =
        catalog_find(&request->catalog, storage_request_checkpoint(request));
    struct overview own = {0};
    bool ok = overview_add(&own, &request->catalog, stored, &request->blobs, manifest, status) &&
              storage_request_answer(request, &own.items->checkpoint->base, NULL, status);
    overview_free(&own);
    if (ok)
        follow_up(request, manifest);
    return ok;
}

bool storage_request_commit(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *order = request->order;
    struct label time = time_now();
    struct process_name process = system_process_name();
    struct manifest manifest = {.version = MANIFEST_VERSION,
                                .id = order->checkpoint,
                                .time = time.text,
                                .process = process.text,
                                .record = order->record,
                                .receipts = order->receipts};
    if (!record_check(order->record, status) || !check_parts(request, &manifest, status))
        return false;
    order->record->job = order->job;
    trim_lineage(order->record->lineage, &request->catalog, manifest.id);
    for (size_t shard = 0; shard < order->n_receipts; shard++)
        manifest.nonfinite |= order->receipts[shard]->nonfinite;
    return write_files(request, &manifest, status) && confirm(request, &manifest, status) &&
           conclude(request, &manifest, status);
}

/* If its COMMIT got through after all, the checkpoint is whole, and older ones may be gone. */
bool storage_request_abandon(struct storage_request *request, struct status *status)
{
    const struct stored *stored =
        catalog_find(&request->catalog, storage_request_checkpoint(request));
    return !stored || stored_is_finished(stored) || stored_remove(stored, &request->blobs, status);
}
