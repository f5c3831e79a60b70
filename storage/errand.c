/* The errands that deal in whole checkpoints. Errand, in training.proto, says what each does. */
#include "storage/errand.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/checksum.h"
#include "common/limits.h"
#include "common/text.h"

/* Takes the manifest, if it could be read, and what is wrong, if anything is. The folder decides
 * the job and the id, so that a checkpoint can be copied to start another job. */
static bool announce(struct errand *errand, const struct catalog *catalog, uint64_t id,
                     const struct manifest *manifest, const char *damage, struct status *status)
{
    struct location location =
        store_locate(&errand->store, layout_checkpoint(catalog->folder.text, id).text);
    Wire__Checkpoint checkpoint = WIRE__CHECKPOINT__INIT;
    checkpoint.job = catalog->job.text;
    checkpoint.id = id;
    checkpoint.location = location.text;
    checkpoint.retired = id <= catalog->retired_id;
    checkpoint.damage = damage;
    Wire__Progress progress;
    if (manifest) {
        const Wire__Record *record = manifest->record;
        if (strcmp(layout_job_folder(record->job).text, catalog->folder.text) == 0)
            checkpoint.job = record->job; /* the folder may have only the start of it */
        checkpoint.step = record->step;
        checkpoint.time = manifest->time;
        checkpoint.bytes = manifest->extra_bytes;
        for (uint32_t shard = 0; shard < record->map->shards; shard++)
            checkpoint.bytes += manifest->receipts[shard]->bytes;
        if (record->progress) {
            progress = *record->progress;
            progress.extra = (ProtobufCBinaryData){0};
            checkpoint.progress = &progress;
        }
    }
    return errand_answer(errand, &checkpoint.base, NULL, status);
}

/* ---- Making checkpoints */

static bool begin(struct errand *errand, struct status *status)
{
    const struct catalog *catalog = &errand->catalog;
    const struct store *store = &errand->store;
    Wire__Checkpoint checkpoint = WIRE__CHECKPOINT__INIT;
    checkpoint.id =
        errand->order->checkpoint > catalog->last_id ? errand->order->checkpoint : catalog->last_id;
    while (checkpoint.id++ < MAX_CHECKPOINT_ID) {
        struct path folder = layout_checkpoint(catalog->folder.text, checkpoint.id);
        if (store->kind->claim(store, folder.text, status))
            return errand_answer(errand, &checkpoint.base, NULL, status);
        if (status->code != CODE_EXISTS)
            return false;
    }
    return fail(status, CODE_OUT_OF_RANGE, "%s has run out of ids; give the job another name",
                store_locate(store, catalog->folder.text).text);
}

static struct label time_now(void)
{
    struct timespec now;
    struct label text;
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(text.text, sizeof text.text, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    text_append(text.text, sizeof text.text, ".%03ldZ", now.tv_nsec / 1000000);
    return text;
}

static bool check_parts(struct errand *errand, const struct manifest *manifest,
                        struct status *status)
{
    const Wire__Errand *order = errand->order;
    if (!order->record->map || order->n_receipts != order->record->map->shards)
        return fail(status, CODE_INVALID, "a checkpoint needs a map, and each shard's receipt");
    const struct stored none = {
        .folder = layout_checkpoint(errand->catalog.folder.text, order->checkpoint)};
    const struct stored *stored = catalog_find(&errand->catalog, order->checkpoint);
    if (stored_is_finished(stored))
        return fail(status, CODE_EXISTS,
                    "%s is a checkpoint already; clusters that share a storage must name their "
                    "jobs differently",
                    store_locate(&errand->store, none.folder.text).text);
    if (!manifest_check_receipts(manifest, status))
        return false;
    if (stored_check_shards(stored ? stored : &none, &errand->store, manifest, status))
        return true;
    char *remedy = strrchr(status->message, ';');
    if (remedy)
        *remedy = '\0';
    return fail(status, CODE_PRECONDITION,
                "as the lead sees it, %s; every shard must have the same checkpoint storage, so "
                "a folder must be on a file system that they share",
                status->message);
}

static bool write_manifest(struct errand *errand, struct manifest *manifest, struct status *status)
{
    struct path folder = layout_checkpoint(errand->catalog.folder.text, manifest->id);
    const Wire__Progress *progress = manifest->record->progress;
    if (progress && progress->extra.len > 0) {
        manifest->extra_bytes = progress->extra.len;
        manifest->extra_checksum = XXH3_64bits(progress->extra.data, progress->extra.len);
        if (!store_put(&errand->store, layout_join(folder.text, EXTRA_FILE).text,
                       progress->extra.data, progress->extra.len, status))
            return false;
    }
    char *text = manifest_print(manifest, status);
    if (!text)
        return false;
    size_t length = strlen(text);
    text[length] = '\n';
    bool ok = store_put(&errand->store, layout_join(folder.text, MANIFEST_FILE).text, text,
                        length + 1, status);
    free(text);
    return ok;
}

static bool commit(struct errand *errand, struct status *status)
{
    const Wire__Errand *order = errand->order;
    struct label time = time_now();
    struct manifest manifest = {.id = order->checkpoint,
                                .time = time.text,
                                .record = order->record,
                                .receipts = order->receipts};
    if (!record_check(order->record, status))
        return false;
    order->record->job = order->job;
    if (!check_parts(errand, &manifest, status) || !write_manifest(errand, &manifest, status))
        return false;
    errand_prune(errand, &manifest);
    return announce(errand, &errand->catalog, manifest.id, &manifest, "", status);
}

/* If its COMMIT got through after all, the checkpoint is whole, and older ones may be gone. */
static bool abandon(struct errand *errand, struct status *status)
{
    const struct stored *stored = catalog_find(&errand->catalog, errand->order->checkpoint);
    return !stored || stored_is_finished(stored) || stored_remove(stored, &errand->store, status);
}

/* The marker outlives the checkpoints, so their ids are never given again. */
static bool retire(struct errand *errand, struct status *status)
{
    const struct catalog *catalog = &errand->catalog;
    const struct store *store = &errand->store;
    if (catalog->count == 0)
        return true;
    if (catalog->last_id > catalog->retired_id) {
        struct path marker =
            layout_join(catalog->folder.text, layout_marker(catalog->last_id).text);
        if (!store_put(store, marker.text, "", 0, status))
            return false;
        struct label old = layout_marker(catalog->retired_id);
        if (catalog->retired_id > 0 && !store->kind->remove(store, catalog->folder.text,
                                                            (const char *[]){old.text}, 1, status))
            log_line(&errand->log, LOG_WARNING, "%s", status->message);
    }
    errand_prune(errand, NULL);
    return true;
}

/* ---- Finding checkpoints */

static bool open_one(struct errand *errand, const struct stored *stored, struct status *status)
{
    struct manifest manifest;
    bool ok = stored_read_manifest(stored, &errand->store, &manifest, status) &&
              stored_read_extra(stored, &errand->store, &manifest, status) &&
              announce(errand, &errand->catalog, stored->id, &manifest, "", status);
    if (ok) {
        manifest.record->job = errand->order->job;
        ok = errand_answer(errand, &manifest.record->base, NULL, status);
    }
    manifest_free(&manifest);
    return ok;
}

static bool open_checkpoint(struct errand *errand, struct status *status)
{
    const struct catalog *catalog = &errand->catalog;
    const Wire__Errand *order = errand->order;
    if (order->checkpoint) {
        const struct stored *stored =
            catalog_require(catalog, &errand->store, order->checkpoint, status);
        return stored && open_one(errand, stored, status);
    }
    for (size_t i = catalog->count; i-- > 0 && catalog->checkpoints[i].id > catalog->retired_id;) {
        const struct stored *stored = &catalog->checkpoints[i];
        if (!stored_is_finished(stored) || (order->before && stored->id >= order->before))
            continue;
        if (open_one(errand, stored, status))
            return true;
        if (status->code != CODE_DATA_LOSS ||
            !announce(errand, catalog, stored->id, NULL, status->message, status))
            return false;
    }
    return fail(status, CODE_NOT_FOUND,
                "job '%s' has no whole checkpoint to go on from in %s; `stepwell checkpoint list` "
                "shows what there is",
                order->job, errand->store.config->location);
}

/* What retention deletes while it is being read is gone, not damaged. */
static bool has_vanished(const struct store *store, const struct stored *stored)
{
    struct listing listing = {0};
    struct status ignored;
    bool vanished =
        store_list(store, stored->folder.text, false, &listing, &ignored) &&
        !stored_is_finished(&(struct stored){.files = listing.items, .file_count = listing.count});
    listing_free(&listing);
    return vanished;
}

static bool list_one(struct errand *errand, const struct catalog *catalog,
                     const struct stored *stored, struct status *status)
{
    const struct store *store = &errand->store;
    struct manifest manifest;
    bool readable = stored_read_manifest(stored, store, &manifest, status);
    bool sound = readable && (errand->order->kind == WIRE__ERRAND__KIND__KIND_LIST ||
                              (stored_read_extra(stored, store, &manifest, status) &&
                               shards_verify(stored, store, &manifest, status)));
    bool ok = sound || status->code == CODE_DATA_LOSS || status->code == CODE_UNSUPPORTED;
    if (ok && (sound || !has_vanished(store, stored)))
        ok = announce(errand, catalog, stored->id, readable ? &manifest : NULL,
                      sound ? "" : status->message, status);
    manifest_free(&manifest);
    return ok;
}

static bool list_job(struct errand *errand, const struct catalog *catalog, bool *found,
                     struct status *status)
{
    uint64_t id = errand->order->checkpoint;
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored *stored = &catalog->checkpoints[i];
        if (!stored_is_finished(stored) || (id && stored->id != id))
            continue;
        *found = true;
        if (!list_one(errand, catalog, stored, status))
            return false;
    }
    return true;
}

static bool list(struct errand *errand, struct status *status)
{
    uint64_t id = errand->order->checkpoint;
    bool found;
    return (!id || catalog_require(&errand->catalog, &errand->store, id, status)) &&
           list_job(errand, &errand->catalog, &found, status);
}

static bool list_all(struct errand *errand, struct status *status)
{
    size_t count;
    struct catalog *catalogs = catalogs_of_all(&errand->store, &count, status);
    bool ok = catalogs != NULL;
    bool found = false;
    for (size_t i = 0; ok && i < count; i++) {
        ok = catalog_load(&catalogs[i], &errand->store, status) &&
             list_job(errand, &catalogs[i], &found, status);
        catalog_free(&catalogs[i]);
    }
    free(catalogs);
    if (ok && errand->order->checkpoint && !found)
        return fail(status, CODE_NOT_FOUND,
                    "no job has a checkpoint %" PRIu64
                    " in %s; `stepwell checkpoint list` shows what there is",
                    errand->order->checkpoint, errand->store.config->location);
    return ok;
}

/* ---- Dispatch */

bool errand_run(struct errand *errand, struct status *status)
{
    static const struct {
        bool (*run)(struct errand *errand, struct status *status);
        bool needs_id;
    } kinds[] = {
        [WIRE__ERRAND__KIND__KIND_BEGIN] = {begin, false},
        [WIRE__ERRAND__KIND__KIND_WRITE] = {errand_write, true},
        [WIRE__ERRAND__KIND__KIND_COMMIT] = {commit, true},
        [WIRE__ERRAND__KIND__KIND_ABANDON] = {abandon, false},
        [WIRE__ERRAND__KIND__KIND_OPEN] = {open_checkpoint, false},
        [WIRE__ERRAND__KIND__KIND_READ] = {errand_read, false},
        [WIRE__ERRAND__KIND__KIND_LIST] = {list, false},
        [WIRE__ERRAND__KIND__KIND_VERIFY] = {list, false},
        [WIRE__ERRAND__KIND__KIND_RETIRE] = {retire, false},
    };
    const Wire__Errand *order = errand->order;
    size_t kind = (size_t)order->kind;
    if (kind >= sizeof kinds / sizeof *kinds || !kinds[kind].run)
        return fail(status, CODE_INVALID, "an Errand has the unknown kind %zu", kind);
    if (kinds[kind].needs_id && (order->checkpoint == 0 || order->checkpoint > MAX_CHECKPOINT_ID))
        return fail(status, CODE_INVALID, "an Errand that writes needs the id that BEGIN gave");
    if (kinds[kind].run == list && !order->job[0])
        return list_all(errand, status);
    if (!name_check("job", order->job, MAX_JOB_NAME_BYTES, status))
        return false;
    errand->catalog = catalog_of(order->job);
    bool ok = (kinds[kind].run == errand_write ||
               catalog_load(&errand->catalog, &errand->store, status)) &&
              kinds[kind].run(errand, status);
    catalog_free(&errand->catalog);
    return ok;
}
