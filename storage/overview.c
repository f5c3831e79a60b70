#include "storage/overview.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

/* Returns a copy of a message that lasts as long as the overview, or NULL if out of memory. */
static void *keep_copy(struct overview *overview, const ProtobufCMessage *body)
{
    struct message *copy = message_clone(body);
    if (!copy)
        return NULL;
    copy->next = overview->memory;
    overview->memory = copy;
    return copy->body;
}

/* Returns whether the manifest was written for the job whose folder it is in. */
static bool is_of_job(const struct manifest *manifest, const struct catalog *catalog)
{
    return strcmp(layout_job_folder(manifest->record->job).text, catalog->folder.text) == 0;
}

/* Returns `checkpoint` with the manifest's facts added, or NULL if out of memory. The job and the
 * id stay those of the folder, so that a copy of a checkpoint can start another job. */
static Wire__Checkpoint *describe(struct overview *overview, const struct catalog *catalog,
                                  Wire__Checkpoint checkpoint, const struct manifest *manifest)
{
    const Wire__Record *record = manifest->record;
    if (is_of_job(manifest, catalog))
        checkpoint.job = record->job; /* the folder may have only the start of a long name */
    checkpoint.step = record->step;
    checkpoint.time = manifest->time;
    checkpoint.bytes = manifest->index.bytes + manifest->extra.bytes;
    for (uint32_t shard = 0; shard < record->map->shards; shard++)
        checkpoint.bytes += manifest->receipts[shard]->bytes;
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.step = progress.batches = record->step;
    if (record->progress)
        progress = *record->progress;
    progress.extra = (ProtobufCBinaryData){0};
    checkpoint.progress = &progress;
    char history[17];
    text_format(history, sizeof history, "%016" PRIx64, record->lineage->history);
    checkpoint.history = history;
    checkpoint.parent = lineage_parent(record->lineage);
    checkpoint.writer = manifest->process;
    checkpoint.nonfinite = manifest->nonfinite;
    checkpoint.skipping = record->skipping;
    checkpoint.version = manifest->version;
    return keep_copy(overview, &checkpoint.base);
}

static struct summary summarise(const Wire__Checkpoint *checkpoint, struct checkpoint_name name,
                                const Wire__Lineage *lineage)
{
    const Wire__Progress *progress = checkpoint->progress;
    struct summary summary = {
        .name = name,
        .lineage = lineage,
        .step = checkpoint->step,
        .health = checkpoint->skipping ? HEALTH_SKIPPING : HEALTH_SOUND,
        .retired = checkpoint->retired,
        .job = checkpoint->job,
        .experiment = *progress->experiment ? progress->experiment : "default",
        .trial = *progress->trial ? progress->trial : checkpoint->job,
        .time = checkpoint->time,
        .larger_is_better = progress->larger_is_better,
    };
    if (checkpoint->nonfinite)
        summary.health = HEALTH_NONFINITE;
    if (progress->n_metrics > 0) {
        summary.metric = progress->metrics[0]->name;
        summary.value = progress->metrics[0]->value;
    }
    return summary;
}

/* Makes room for one more item. The arrays double whenever the count is 0 or a power of two. */
static bool make_room(struct overview *overview)
{
    if (overview->count & (overview->count - 1))
        return true;
    size_t room = 2 * overview->count + 1;
    struct overview_item *items = reallocarray(overview->items, room, sizeof *items);
    if (!items)
        return false;
    overview->items = items;
    struct summary *summaries = reallocarray(overview->summaries, room, sizeof *summaries);
    if (!summaries)
        return false;
    overview->summaries = summaries;
    return true;
}

/* Adds an item from its manifest or, if that is NULL, from the `damage` that says why. Returns
 * false if out of memory. */
static bool add_item(struct overview *overview, const struct catalog *catalog,
                     const struct stored_checkpoint *stored, const struct blob_store *blobs,
                     const struct manifest *manifest, const struct status *damage)
{
    struct location location = blob_store_locate(blobs, stored->folder.text);
    Wire__Checkpoint checkpoint = WIRE__CHECKPOINT__INIT;
    checkpoint.job = catalog->job.text;
    checkpoint.id = stored->name.id;
    checkpoint.location = location.text;
    checkpoint.retired = stored->name.id <= catalog->retired_id;
    struct overview_item item = {.stored = stored};
    if (manifest) {
        item.checkpoint = describe(overview, catalog, checkpoint, manifest);
        const Wire__Lineage *lineage = keep_copy(overview, &manifest->record->lineage->base);
        if (!item.checkpoint || !lineage)
            return false;
        item.summary = summarise(item.checkpoint, stored->name, lineage);
        item.summary.written_id = manifest->id == stored->name.id ? 0 : manifest->id;
        struct status ignored;
        struct checkpoint_name written_name = {manifest->id, lineage->writer};
        bool is_in_place =
            checkpoint_names_equal(stored->name, written_name) && is_of_job(manifest, catalog);
        item.whole = is_in_place && stored_check_files(stored, blobs, manifest, &ignored);
    } else {
        checkpoint.damage = damage->message;
        item.checkpoint = keep_copy(overview, &checkpoint.base);
        item.unsupported = damage->code == CODE_UNSUPPORTED;
    }
    if (!item.checkpoint || !make_room(overview))
        return false;
    overview->items[overview->count++] = item;
    return true;
}

bool overview_add(struct overview *overview, const struct catalog *catalog,
                  const struct stored_checkpoint *stored, const struct blob_store *blobs,
                  const struct manifest *manifest, struct status *status)
{
    struct manifest read = {0};
    if (!manifest && stored_read_manifest(stored, blobs, &read, status))
        manifest = &read;
    if (!manifest) {
        manifest_free(&read);
        stored_confirm_damage(stored, blobs, status);
        if (status->code == CODE_NOT_FOUND)
            return true;
        if (status->code != CODE_DATA_LOSS && status->code != CODE_UNSUPPORTED)
            return false;
    }
    bool added = add_item(overview, catalog, stored, blobs, manifest, status);
    manifest_free(&read);
    if (!added)
        return fail_memory(status);
    return true;
}

bool overview_add_all(struct overview *overview, const struct catalog *catalog,
                      const struct blob_store *blobs, struct status *status)
{
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored_checkpoint *stored = &catalog->checkpoints[i];
        if (!stored_is_finished(stored))
            continue;
        if (!overview_add(overview, catalog, stored, blobs, NULL, status))
            return false;
    }
    return true;
}

static struct summaries collect_summaries(struct overview *overview, bool whole_only)
{
    /* Callers add the count to the pointer, which C does not allow if the pointer is NULL. */
    static const struct summary none;
    if (overview->count == 0)
        return (struct summaries){&none, 0};
    size_t count = 0;
    for (size_t i = 0; i < overview->count; i++) {
        const struct overview_item *item = &overview->items[i];
        if (item->summary.lineage && (item->whole || !whole_only))
            overview->summaries[count++] = item->summary;
    }
    return (struct summaries){overview->summaries, count};
}

struct summaries overview_summaries(struct overview *overview)
{
    return collect_summaries(overview, false);
}

struct summaries overview_whole_summaries(struct overview *overview)
{
    return collect_summaries(overview, true);
}

struct overview_item *overview_find(const struct overview *overview, const struct summary *summary)
{
    /* Each item has its own copy of its lineage, so that pointer identifies it. */
    struct overview_item *item = overview->items;
    while (item->summary.lineage != summary->lineage)
        item++;
    return item;
}

bool overview_may_outrank(const struct overview_item *damaged, const struct summary *chosen)
{
    uint64_t id = damaged->stored->name.id;
    uint64_t step;
    if (!chosen || id > chosen->name.id)
        return true;
    return id > chosen->lineage->restore && stored_claim(damaged->stored, &step) &&
           step > chosen->step;
}

void overview_free(struct overview *overview)
{
    while (overview->memory) {
        struct message *next = overview->memory->next;
        message_free(overview->memory);
        overview->memory = next;
    }
    free(overview->items);
    free(overview->summaries);
    *overview = (struct overview){0};
}
