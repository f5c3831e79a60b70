#include "server/lead/state/loading.h"

#include <stdlib.h>

#include "common/model/record.h"
#include "server/lead/job/job.h"

const Wire__Record *loading_record(const struct job *job)
{
    const struct loading *loading = job->loading;
    if (loading->source == LOAD_FROM_CHECKPOINT)
        return manifest_fetch_record(&loading->fetch);
    if (loading->source == LOAD_FROM_CALLER)
        return message_record(loading->callers_record);
    return job_plan(job)->record;
}

/* Returns the lineage whose checkpoints the storage is to prefer, or NULL. A job that has lost its
 * state goes back along its own branch, whatever other leads have saved under its name. */
static const Wire__Lineage *preferred_lineage(const struct job *job)
{
    const Wire__Lineage *own = &job->metadata.lineage.wire;
    return !job->loading->caller && own->writer ? own : NULL;
}

/* ---- Beginning and ending */

static bool begin(struct job *job, enum load_source source, struct status *status)
{
    if (job->loading)
        return fail(status, CODE_ABORTED,
                    "job '%s' is being restored already; wait for that to end", job->name);
    job->loading = calloc(1, sizeof *job->loading);
    if (!job->loading)
        return fail_memory(status);
    job->loading->source = source;
    job->loading->in_place = !job_is_resident(job) && !members_any_admitted(job);
    return true;
}

bool loading_from_checkpoint(struct job *job, uint64_t id, struct link *caller,
                             struct status *status)
{
    if (!begin(job, LOAD_FROM_CHECKPOINT, status))
        return false;
    struct loading *loading = job->loading;
    loading->may_fall_back = id == 0;
    loading->fetch.storage_id = job->cluster->setup.storage.id;
    loading->caller = caller;
    if (manifest_fetch_begin(&loading->fetch, job->cluster, job->name, id, preferred_lineage(job),
                             status))
        return true;
    loading->caller = NULL;
    loading_cancel(job, status);
    return false;
}

bool loading_from_caller(struct job *job, struct message *record, struct link *caller,
                         struct status *status)
{
    if (!job_check_record(job, message_record(record), "the state", status))
        return false;
    if (!begin(job, LOAD_FROM_CALLER, status))
        return false;
    job->loading->callers_record = record;
    job->loading->caller = caller;
    return true;
}

bool loading_from_member(struct job *job, struct status *status)
{
    return begin(job, LOAD_FROM_MEMBER, status);
}

struct message *loading_take_checkpoint(struct job *job)
{
    return manifest_fetch_take_checkpoint(&job->loading->fetch);
}

struct link *loading_take_caller(struct job *job)
{
    struct link *caller = job->loading->caller;
    job->loading->caller = NULL;
    return caller;
}

struct message *loading_take_optimizer_state(struct job *job)
{
    struct message *state = job->loading->optimizer_state;
    job->loading->optimizer_state = NULL;
    return state;
}

struct message *loading_take_assignment(struct job *job)
{
    struct message *assignment = job->loading->assignment;
    job->loading->assignment = NULL;
    return assignment;
}

void loading_free(struct job *job)
{
    struct loading *loading = job->loading;
    job->loading = NULL;
    manifest_fetch_clear(&loading->fetch);
    restore_relay_clear(&loading->relay);
    message_free(loading->callers_record);
    message_free(loading->optimizer_state);
    message_free(loading->assignment);
    message_free(loading->spans);
    free(loading);
}

/* Tells the shards to give up what they have taken in, if they have been sent a Load. */
static void stop_shards(struct job *job)
{
    if (!job->loading->transfer.id)
        return;
    Wire__Load no_load = WIRE__LOAD__INIT;
    cluster_broadcast(job->cluster, job->round.id, &no_load.base);
    job->loading->transfer.id = 0;
}

void loading_cancel(struct job *job, const struct status *reason)
{
    struct loading *loading = job->loading;
    if (!loading)
        return;
    bool has_spoilt_partitions = loading->in_place;
    stop_shards(job);
    link_close(loading_take_caller(job), reason);
    loading_free(job);
    if (has_spoilt_partitions)
        partitions_drop(job);
}

/* ---- The transfer */

/* Copies the description of the optimizer state that the load brings. A member may bring none, and
 * a job that has a state then keeps it. */
static bool copy_optimizer_state(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    Wire__OptimizerState recorded = WIRE__OPTIMIZER_STATE__INIT;
    const Wire__OptimizerState *state = &recorded;
    if (loading->source != LOAD_FROM_MEMBER)
        recorded = record_optimizer_state(loading_record(job));
    else if (job_plan(job)->optimizer_state || job_is_resident(job))
        state = job_plan(job)->optimizer_state;
    message_free(loading->optimizer_state);
    loading->optimizer_state = state ? message_clone(&state->base) : NULL;
    if (state && !loading->optimizer_state)
        return fail_memory(status);
    return true;
}

static bool copy_cursor(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    const Wire__DataCursor *cursor = loading_record(job)->cursor;
    message_free(loading->assignment);
    loading->assignment = cursor ? sampling_new_assignment(cursor) : NULL;
    if (cursor && !loading->assignment)
        return fail_memory(status);
    return true;
}

/* Sends the shards a Load, and sets the state's source going. */
static bool start_transfer(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    if (!copy_optimizer_state(job, status) || !copy_cursor(job, status))
        return false;
    Wire__OptimizerState *state = message_optimizer_state(loading->optimizer_state);
    Wire__Map map;
    const Wire__Record model_part = record_without_optimizer_state(loading_record(job), &map);
    const Wire__Record *record = &model_part;
    /* The spans that will travel are the record's arrays, under the job's own map. */
    Wire__Record spans = job_record(job);
    spans.arrays = record->arrays;
    spans.rules = record->rules;
    message_free(loading->spans);
    loading->spans = record_with_optimizer_state(&spans, state);
    if (!loading->spans)
        return fail_memory(status);
    transfer_tracker_begin(&loading->transfer, job->cluster, message_record(loading->spans));

    Wire__Record counters = WIRE__RECORD__INIT;
    counters.rules = record->rules;
    counters.steps = record->steps;
    counters.n_steps = record->n_steps;
    counters.scalars = record->scalars;
    counters.n_scalars = record->n_scalars;
    counters.arrays = record->arrays;
    Wire__Load load = WIRE__LOAD__INIT;
    load.id = loading->transfer.id;
    load.record = &counters;
    load.checkpoint = loading->source == LOAD_FROM_CHECKPOINT ? record->source : NULL;
    load.in_place = loading->in_place;
    load.optimizer_state = state;
    cluster_broadcast(job->cluster, job->round.id, &load.base);

    if (loading->source == LOAD_FROM_CALLER)
        return restore_relay_begin(&loading->relay, job, message_record(loading->spans), load.id,
                                   status);
    if (loading->source == LOAD_FROM_MEMBER) {
        Wire__TransferGrant grant = WIRE__TRANSFER_GRANT__INIT;
        grant.ticket = load.id;
        frame_send(members_lowest(job)->link, job->round.id, &grant.base, NULL);
    }
    return true;
}

void loading_on_progress(struct job *job, uint32_t shard, const Wire__TransferProgress *progress)
{
    if (!job->loading)
        return;
    if (transfer_tracker_on_progress(&job->loading->transfer, job->cluster, shard, progress))
        partitions_note_bytes(job, shard, progress->held_bytes);
}

/* Follows a failed transfer with the next best checkpoint, if the failure allows. Otherwise it
 * fails with the cause. */
static bool fall_back(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    const struct status *failure = &loading->transfer.failure;
    /* The lead has just opened the checkpoint, so it is not lost. Either a shard cannot see it, or
     * another lead's retention has replaced it. */
    if (loading->source == LOAD_FROM_CHECKPOINT && failure->code == CODE_NOT_FOUND)
        return fail(
            status, CODE_UNAVAILABLE,
            "%s. The lead had it, so check that every shard has the same --checkpoint-storage",
            failure->message);
    if (!loading->may_fall_back || failure->code != CODE_DATA_LOSS) {
        *status = *failure;
        return false;
    }
    stop_shards(job);
    return manifest_fetch_pass_over(&loading->fetch, job->cluster, job->name,
                                    preferred_lineage(job), failure->message, status);
}

static enum load_progress poll_transfer(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    struct transfer_tracker *transfer = &loading->transfer;
    if (transfer->failure.code == CODE_OK)
        transfer_tracker_check_stall(transfer, job);
    if (transfer->failure.code != CODE_OK)
        return fall_back(job, status) ? LOAD_ADVANCED : LOAD_FAILED;

    bool active = false;
    bool has_source_ended = true;
    if (loading->source == LOAD_FROM_CALLER) {
        if (!restore_relay_poll(&loading->relay, loading->caller, &active, status))
            return LOAD_FAILED;
        /* Until the caller has ended its stream, it may yet send too much or be cut off. */
        has_source_ended = link_at_eof(loading->caller);
    }
    if (has_source_ended && transfer->finished.count == job->cluster->setup.shards &&
        cluster_is_whole(job->cluster))
        return LOAD_COMPLETE;
    return active ? LOAD_ADVANCED : LOAD_WAITING;
}

enum load_progress loading_poll(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    if (loading->caller && loading->caller->ended) {
        status_set(status, CODE_CANCELLED, "its caller went away");
        return LOAD_FAILED;
    }
    if (loading->transfer.id)
        return poll_transfer(job, status);

    if (!loading_record(job)) {
        bool active = false;
        if (!manifest_fetch_poll(&loading->fetch, job->cluster, &active, status))
            return LOAD_FAILED;
        const Wire__Record *record = loading_record(job);
        if (record && !job_check_record(job, record, "the checkpoint", status))
            return LOAD_FAILED;
        return active ? LOAD_ADVANCED : LOAD_WAITING;
    }

    if (job->partitions.phase != PARTITIONS_READY || !cluster_is_whole(job->cluster))
        return LOAD_WAITING;
    return start_transfer(job, status) ? LOAD_ADVANCED : LOAD_FAILED;
}
