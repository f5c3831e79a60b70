/* Handles the BEGIN, COMMIT and ABANDON requests, by which a lead saves a checkpoint.
 *
 * A save writes these files, in this order:
 *
 * 1. BEGIN writes the claim, which takes the checkpoint's id.
 * 2. Each shard's WRITE writes its own file (shard_write.c).
 * 3. COMMIT writes the trainer's extra bytes, the index, and then the manifest, which makes the
 *    folder a checkpoint.
 * 4. COMMIT writes the finished marker. The marker tells a checkpoint that has lost its manifest,
 *    which is damaged and is kept, from a save that never had one, which is cleared away.
 *
 * Any number of leads may save one job at once, and there is no lock. Each folder's name has its
 * writer in it, so no two writers share a file. Two further agreements rest on one fact: if two
 * parties each change the storage and then list it, at least one sees the other's change.
 *
 * Ids. A lead writes its claim and then lists the job's folder. If another folder has that id or a
 * higher one, the lead withdraws its claim and tries again. So at most one lead keeps an id, and
 * ids only grow.
 *
 * Clearing. A lead that clears away an unfinished folder (prune.c) removes the claim and then
 * lists, and goes on only if there is no manifest. A lead that commits writes the manifest and then
 * lists, and goes on only if its claim is still there. So no save is both cleared away and reported
 * as done. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/checksum.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "storage/handlers.h"
#include "storage/prune.h"

enum {
    MAX_CLAIM_ATTEMPTS = 16,
    CLAIM_SPREAD = 4, /* leads that have collided each choose among this many ids */
};

/* ---- BEGIN */

/* Returns whether a claim must be withdrawn, because its id or a higher one is taken. */
static bool is_contested(const struct catalog *catalog, struct checkpoint_name name)
{
    for (size_t i = 0; i < catalog->count; i++) {
        struct checkpoint_name other = catalog->checkpoints[i].name;
        if (other.id == name.id && other.writer != name.writer)
            return true;
    }
    return catalog->last_id > name.id || catalog->retired_id == name.id;
}

bool storage_on_begin(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *args = request->args;
    const struct blob_store *blobs = &request->blobs;
    struct catalog *catalog = &request->catalog;
    struct checkpoint_name name = storage_request_checkpoint(request);
    if (name.writer == 0)
        return fail(status, CODE_INVALID, "a StorageRequest that claims an id needs a writer");
    prune_unfinished(request, args->needs_room ? ALL_WRITERS : name.writer);

    struct label claim = layout_claim(args->step);
    for (unsigned attempt = 0; attempt < MAX_CLAIM_ATTEMPTS; attempt++) {
        if (name.id < catalog->last_id)
            name.id = catalog->last_id;
        if (name.id >= MAX_CHECKPOINT_ID - CLAIM_SPREAD)
            return fail(status, CODE_OUT_OF_RANGE,
                        "%s has run out of ids; give the job another name",
                        blob_store_locate(blobs, catalog->folder.text).text);
        name.id++;
        /* Writers are random, so their bits send leads that have collided to different ids. */
        if (attempt > 0)
            name.id += (name.writer >> 2 * attempt) % CLAIM_SPREAD;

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
        if (!blob_store_remove_file(blobs, folder.text, claim.text, status))
            return false;
        blob_store_remove_if_empty(blobs, folder.text);
    }
    return fail(status, CODE_ABORTED,
                "other leads keep taking the next id in %s; give each run a job name of its own",
                blob_store_locate(blobs, catalog->folder.text).text);
}

/* ---- COMMIT: writing the checkpoint's own files */

static struct path own_folder(const struct storage_request *request)
{
    return layout_checkpoint(request->catalog.folder.text, storage_request_checkpoint(request));
}

/* Returns the request's folder as the catalog last listed it, or NULL if it was not there. */
static const struct stored_checkpoint *find_own(const struct storage_request *request)
{
    return catalog_find(&request->catalog, storage_request_checkpoint(request));
}

/* Checks that the request's folder is listed and still has its claim. */
static bool check_claim(const struct storage_request *request, struct status *status)
{
    const struct stored_checkpoint *stored = find_own(request);
    uint64_t step;
    if (stored && stored_claim(stored, &step))
        return true;
    return fail(
        status, CODE_ABORTED,
        "%s was cleared away while it was being written; check whether another cluster saves "
        "a job of this name",
        blob_store_locate(&request->blobs, own_folder(request).text).text);
}

/* Checks that the request describes a whole checkpoint, and that each shard's file is there. */
static bool check_ready_to_commit(const struct storage_request *request,
                                  const struct manifest *manifest, struct status *status)
{
    const Wire__StorageRequest *args = request->args;
    Wire__Record *record = args->record;
    if (!record_check(record, status))
        return false;
    if (!record->map || args->n_receipts != record->map->shards || !record->lineage ||
        record->lineage->writer != args->writer)
        return fail(status, CODE_INVALID,
                    "a checkpoint needs a map, its writer's lineage, and each shard's receipt");
    if (!manifest_check_receipts(manifest, status))
        return false;
    if (!check_claim(request, status))
        return false;
    const struct stored_checkpoint *stored = find_own(request);
    if (stored_is_finished(stored))
        return fail(status, CODE_EXISTS, "%s is a checkpoint already",
                    blob_store_locate(&request->blobs, stored->folder.text).text);
    if (stored_check_shards(stored, &request->blobs, manifest, status))
        return true;

    /* A shard has just written that file, so the remedy for damage does not apply. */
    char *remedy = strrchr(status->message, ';');
    if (remedy)
        *remedy = '\0';
    return fail(status, CODE_PRECONDITION,
                "as the lead sees it, %s; every shard must have the same checkpoint storage, so "
                "a folder must be on a file system that they share",
                status->message);
}

/* Drops the ancestors whose writers have no folder left, so that a lineage does not grow with each
 * restart. The parent, which is the first, always stays. */
static void trim_lineage(Wire__Lineage *lineage, const struct catalog *catalog)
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
}

static bool put_own_file(const struct storage_request *request, const char *name, const void *data,
                         size_t bytes, struct status *status)
{
    struct path path = layout_join(own_folder(request).text, name);
    return blob_store_put(&request->blobs, path.text, data, bytes, status);
}

/* Writes the extra bytes, the index, the manifest and the finished marker. The sizes and checksums
 * of the first two go into the manifest. */
static bool write_files(const struct storage_request *request, struct manifest *manifest,
                        struct status *status)
{
    const Wire__Progress *progress = manifest->record->progress;
    if (progress && progress->extra.len > 0) {
        ProtobufCBinaryData extra = progress->extra;
        manifest->extra = (struct file_check){extra.len, XXH3_64bits(extra.data, extra.len)};
        if (!put_own_file(request, EXTRA_FILE, extra.data, extra.len, status))
            return false;
    }

    size_t bytes;
    char *index = index_print(manifest, &bytes, status);
    if (!index)
        return false;
    manifest->index = (struct file_check){bytes, XXH3_64bits(index, bytes)};
    bool ok = put_own_file(request, INDEX_FILE, index, bytes, status);
    free(index);
    if (!ok)
        return false;

    char *text = manifest_print(manifest, &bytes, status);
    if (!text)
        return false;
    ok = put_own_file(request, MANIFEST_FILE, text, bytes, status);
    free(text);
    if (!ok)
        return false;

    return put_own_file(request, FINISHED_FILE, "", 0, status);
}

/* Lists the job's folder again, and checks that the checkpoint has its claim and all of its files.
 * If it has not, another lead may be clearing it away, so the checkpoint is withdrawn. */
static bool confirm_or_withdraw(struct storage_request *request, const struct manifest *manifest,
                                struct status *status)
{
    const struct blob_store *blobs = &request->blobs;
    if (!catalog_load(&request->catalog, blobs, status))
        return false;
    const struct stored_checkpoint *stored = find_own(request);
    if (check_claim(request, status)) {
        if (stored_has_manifest(stored) && stored_check_files(stored, blobs, manifest, status))
            return true;
        status_set(status, CODE_UNAVAILABLE,
                   "%s lacks a file that was just written; check the checkpoint storage",
                   blob_store_locate(blobs, own_folder(request).text).text);
    }
    struct status ignored;
    if (stored)
        stored_remove(stored, blobs, &ignored);
    return false;
}

/* ---- COMMIT: after the checkpoint is durable */

static bool answer_committed(struct storage_request *request, const struct manifest *manifest,
                             struct status *status)
{
    struct overview overview = {0};
    bool ok = overview_add(&overview, &request->catalog, find_own(request), &request->blobs,
                           manifest, status);
    if (ok)
        ok = storage_request_answer(request, &overview.items[0].checkpoint->base, NULL, status);
    overview_free(&overview);
    return ok;
}

/* Writes a notice if another lead has saved the job since this checkpoint's parent. */
static void describe_rival(struct overview *overview, const struct summary *saved, char *text,
                           size_t size)
{
    struct summaries all = overview_summaries(overview);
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

/* Writes a notice if the checkpoint has a parent but is alone in the job's folder. The likely cause
 * is a folder that is no longer mounted, which looks empty and accepts a save all the same. */
static void describe_missing_parent(const struct storage_request *request,
                                    const Wire__Checkpoint *saved, char *text, size_t size)
{
    if (saved->parent && request->catalog.count == 1)
        text_format(
            text, size,
            "%s has none of the job's earlier checkpoints; unless they were deleted, check that it "
            "is still mounted, since a new mount would hide checkpoint %" PRIu64,
            request->blobs.config->location, saved->id);
}

/* Reads the job's other manifests, answers again if they call for a notice, and applies retention.
 * The save has succeeded by now, so any failure only goes to the log. */
static void notify_and_prune(struct storage_request *request, const struct manifest *manifest)
{
    const struct catalog *catalog = &request->catalog;
    const struct stored_checkpoint *own = find_own(request);
    struct overview overview = {0};
    struct status status;
    size_t saved = 0; /* the index of the new checkpoint in the overview */
    bool ok = true;
    for (size_t i = 0; ok && i < catalog->count; i++) {
        const struct stored_checkpoint *stored = &catalog->checkpoints[i];
        if (stored == own)
            saved = overview.count;
        if (stored_is_finished(stored))
            ok = overview_add(&overview, catalog, stored, &request->blobs,
                              stored == own ? manifest : NULL, &status);
    }
    if (ok && saved < overview.count) {
        char notice[STATUS_MESSAGE_BYTES] = "";
        Wire__Checkpoint checkpoint = *overview.items[saved].checkpoint;
        checkpoint.notice = notice;
        describe_rival(&overview, &overview.items[saved].summary, notice, sizeof notice);
        describe_missing_parent(request, &checkpoint, notice, sizeof notice);
        if (*notice)
            ok = storage_request_answer(request, &checkpoint.base, NULL, &status);
        prune_after_commit(request, &overview, saved);
    }
    if (!ok)
        prune_log_failure(request, &status);
    overview_free(&overview);
}

/* Returns the time in RFC 3339, in UTC, to the millisecond. */
static struct label format_time_now(void)
{
    struct timespec now;
    struct label text;
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(text.text, sizeof text.text, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    text_append(text.text, sizeof text.text, ".%03ldZ", now.tv_nsec / 1000000);
    return text;
}

bool storage_on_commit(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *args = request->args;
    struct label time = format_time_now();
    struct process_name process = system_process_name();
    struct manifest manifest = {.version = MANIFEST_VERSION,
                                .id = args->checkpoint,
                                .time = time.text,
                                .process = process.text,
                                .record = args->record,
                                .receipts = args->receipts};
    if (!check_ready_to_commit(request, &manifest, status))
        return false;

    args->record->job = args->job;
    Wire__Lineage *lineage = args->record->lineage;
    trim_lineage(lineage, &request->catalog);
    /* The first checkpoint after a restore replaces RESTORE_PENDING with its own id. */
    if (lineage->restore > manifest.id)
        lineage->restore = manifest.id;
    for (size_t shard = 0; shard < args->n_receipts; shard++)
        manifest.nonfinite |= args->receipts[shard]->nonfinite;

    if (!write_files(request, &manifest, status))
        return false;
    if (!confirm_or_withdraw(request, &manifest, status))
        return false;
    /* The answer comes before retention, so that trouble there cannot make the save look failed. */
    if (!answer_committed(request, &manifest, status))
        return false;
    notify_and_prune(request, &manifest);
    return true;
}

/* ---- ABANDON */

bool storage_on_abandon(struct storage_request *request, struct status *status)
{
    /* The COMMIT may have got through although the lead saw it fail. The checkpoint must then stay,
     * since retention may have deleted older ones on the strength of it. */
    const struct stored_checkpoint *stored = find_own(request);
    if (!stored || stored_is_finished(stored))
        return true;
    return stored_remove(stored, &request->blobs, status);
}
