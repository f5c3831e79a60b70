#include "server/lead/state/loading.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/model/record.h"
#include "server/lead/job/job.h"
#include "server/lead/state/manifest_fetch.h"
#include "server/lead/state/restore_relay.h"
#include "server/lead/state/transfer_tracker.h"

enum source {
    FROM_CHECKPOINT,
    FROM_CALLER,
    FROM_MEMBER,
};

struct loading {
    enum source source;
    struct link *caller;
    bool in_place;
    bool newest; /* so an older checkpoint will do in place of a damaged one */
    struct manifest_fetch fetch;
    struct message *given; /* the caller's record */
    struct restore_relay relay;
    struct transfer_tracker transfer;
};

/* NULL while the checkpoint is being opened. */
static const Wire__Record *record_of(const struct job *job)
{
    const struct loading *loading = job->loading;
    if (loading->source == FROM_CHECKPOINT)
        return loading->fetch.record ? message_frame(loading->fetch.record)->record : NULL;
    return loading->given ? message_record(loading->given) : vote_tally_plan(&job->tally)->record;
}

bool loading_is_in_place(const struct job *job)
{
    return job->loading && job->loading->in_place;
}

/* ---- Beginning and ending */

static struct loading *begin(struct job *job, enum source source, struct status *status)
{
    if (job->loading) {
        status_set(status, CODE_ABORTED, "job '%s' is being restored already; wait for that to end",
                   job->name);
        return NULL;
    }
    job->loading = calloc(1, sizeof *job->loading);
    if (!job->loading) {
        status_set_memory(status);
        return NULL;
    }
    job->loading->source = source;
    job->loading->in_place = !job->has_weights && !members_any_admitted(job);
    if (job->phase == JOB_FAILED)
        job->phase = JOB_GATHERING;
    return job->loading;
}

static void end(struct job *job, const struct status *failure)
{
    struct loading *loading = job->loading;
    job->loading = NULL;
    link_close(loading->caller, failure);
    manifest_fetch_clear(&loading->fetch);
    restore_relay_clear(&loading->relay);
    message_free(loading->given);
    free(loading);
}

static void call_off(struct job *job)
{
    if (job->loading->transfer.id)
        cluster_broadcast(job->cluster, job->round_id, &((Wire__Load)WIRE__LOAD__INIT).base);
    job->loading->transfer.id = 0;
}

void loading_cancel(struct job *job, bool members_only, const struct status *reason)
{
    if (!job->loading || (members_only && job->loading->source != FROM_MEMBER))
        return;
    bool spoilt = job->loading->in_place;
    call_off(job);
    end(job, reason);
    if (spoilt)
        job_vacate(job);
}

/* A job that has lost its state goes back along its own line, whatever other leads have saved. */
static const Wire__Lineage *own_lineage(const struct job *job)
{
    return !job->loading->caller && job->lineage.wire.writer ? &job->lineage.wire : NULL;
}

bool loading_from_checkpoint(struct job *job, uint64_t id, struct link *caller,
                             struct status *status)
{
    struct loading *loading = begin(job, FROM_CHECKPOINT, status);
    if (!loading)
        return false;
    loading->newest = id == 0;
    loading->fetch.storage_id = job->cluster->setup.storage.id;
    loading->caller = caller;
    if (manifest_fetch_begin(&loading->fetch, job->cluster, job->name, id, own_lineage(job),
                             status))
        return true;
    loading->caller = NULL;
    loading_cancel(job, false, status);
    return false;
}

bool loading_from_caller(struct job *job, struct message *record, struct link *caller,
                         struct status *status)
{
    if (!job_check_record(job, message_record(record), "the state", status) ||
        !begin(job, FROM_CALLER, status))
        return false;
    job->loading->given = record;
    job->loading->caller = caller;
    return true;
}

bool loading_from_member(struct job *job, struct status *status)
{
    return begin(job, FROM_MEMBER, status) != NULL;
}

void loading_fail(struct job *job, const struct status *cause)
{
    bool asked = job->loading->caller != NULL;
    enum source source = job->loading->source;
    struct status failure;
    status_set(&failure, cause->code, "the restore failed, and the job is as it was: %s",
               cause->message);
    loading_cancel(job, false, &failure);
    if (!asked && source == FROM_CHECKPOINT) {
        job_give_up_stored(job, cause);
        return;
    }
    /* After a broken connection the member fills the shards again, in another attempt. */
    if (source == FROM_MEMBER && cause->code == CODE_CANCELLED) {
        job->needs_new_attempt = true;
        return;
    }
    cluster_report(job->cluster, job->name, "%s", failure.message);
    if (source == FROM_MEMBER)
        job_decline_plan(job, &failure);
}

/* ---- Filling */

static bool order_loading(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    const Wire__Record *source = record_of(job);
    Wire__Record counters = WIRE__RECORD__INIT;
    counters.steps = source->steps;
    counters.n_steps = source->n_steps;
    counters.scalars = source->scalars;
    counters.n_scalars = source->n_scalars;
    counters.arrays = source->arrays;
    Wire__Record whole = job_record(job);
    whole.arrays = source->arrays;
    transfer_tracker_begin(&loading->transfer, job->cluster, &whole);

    Wire__Load load = WIRE__LOAD__INIT;
    load.id = loading->transfer.id;
    load.record = &counters;
    load.checkpoint = loading->source == FROM_CHECKPOINT ? source->source : NULL;
    load.in_place = loading->in_place;
    cluster_broadcast(job->cluster, job->round_id, &load.base);
    if (loading->source == FROM_CALLER)
        return restore_relay_begin(&loading->relay, job, &whole, load.id, status);
    if (loading->source == FROM_MEMBER) {
        Wire__TransferGrant access = WIRE__TRANSFER_GRANT__INIT;
        access.ticket = load.id;
        frame_send(members_lowest(job)->link, job->round_id, &access.base, NULL);
    }
    return true;
}

void loading_on(struct job *job, uint32_t shard, const Wire__TransferProgress *transfer_progress)
{
    if (job->loading &&
        transfer_tracker_on(&job->loading->transfer, job->cluster, shard, transfer_progress))
        job->shard_bytes[shard] = transfer_progress->held_bytes;
}

static void warn_of_choice(struct job *job, const Wire__Checkpoint *checkpoint)
{
    if (*checkpoint->notice)
        job_warn(job, "%s", checkpoint->notice);
    if (job->loading->fetch.damage.code != CODE_OK)
        job_warn(job,
                 "it goes on from checkpoint %" PRIu64 " (step %" PRIu64
                 "), as a later one is damaged",
                 checkpoint->id, checkpoint->step);
    if (checkpoint->nonfinite)
        job_warn(job,
                 "it goes on from checkpoint %" PRIu64 ", which holds values that are not finite; "
                 "`stepwell checkpoint restore --checkpoint ID` goes back to an earlier one",
                 checkpoint->id);
}

static void adopt(struct job *job)
{
    struct loading *loading = job->loading;
    Wire__RestoreResponse response = WIRE__RESTORE_RESPONSE__INIT;
    char source[600] = "a caller's state";
    if (loading->source == FROM_CHECKPOINT) {
        message_free(job->checkpoint);
        job->checkpoint = loading->fetch.checkpoint;
        loading->fetch.checkpoint = NULL;
        const Wire__Checkpoint *checkpoint = message_frame(job->checkpoint)->checkpoint;
        response.checkpoint = checkpoint->id;
        text_format(source, sizeof source, "checkpoint %" PRIu64 ", in %s", checkpoint->id,
                    checkpoint->location);
        warn_of_choice(job, checkpoint);
    }
    job_commit_load(job, record_of(job),
                    loading->source == FROM_MEMBER ? ADOPTION_PLANNED
                    : loading->caller              ? ADOPTION_ASKED
                                                   : ADOPTION_NEEDED);
    log_line(&job->cluster->setup.log, LOG_INFO, "job '%s' is now at step %" PRIu64 ", from %s",
             job->name, job->round_id.step, source);
    response.job = job->name;
    response.step = job->round_id.step;
    if (loading->caller && saves_add_restorer(job, loading->caller, response.checkpoint))
        loading->caller = NULL;
    if (loading->caller)
        link_send(loading->caller, &response.base, NULL);
    end(job, NULL);
}

static bool try_older(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    *status = loading->transfer.failure;
    /* The lead has just opened it, so it is not lost: a shard cannot see it, or another lead's
     * retention has replaced it. */
    if (loading->source == FROM_CHECKPOINT && status->code == CODE_NOT_FOUND)
        return fail(
            status, CODE_UNAVAILABLE,
            "%s. The lead had it, so check that every shard has the same --checkpoint-storage",
            loading->transfer.failure.message);
    if (!loading->newest || status->code != CODE_DATA_LOSS)
        return false;
    call_off(job);
    return manifest_fetch_pass_over(&loading->fetch, job->cluster, job->name, own_lineage(job),
                                    loading->transfer.failure.message, status);
}

static bool fill(struct job *job, bool *active, struct status *status)
{
    struct loading *loading = job->loading;
    struct transfer_tracker *transfer = &loading->transfer;
    if (transfer->failure.code != CODE_OK ||
        !transfer_tracker_check_stall(transfer, job->cluster)) {
        *active = true;
        return try_older(job, status);
    }
    if (loading->source == FROM_CALLER &&
        !restore_relay_poll(&loading->relay, loading->caller, active, status))
        return false;
    /* A caller must have ended its stream too: it may yet send too much, or be cut off. */
    if (transfer->finished.count == job->cluster->setup.shards && cluster_is_whole(job->cluster) &&
        (loading->source != FROM_CALLER || link_drained(loading->caller))) {
        adopt(job);
        *active = true;
    }
    return true;
}

static bool advance(struct job *job, bool *active, struct status *status)
{
    struct loading *loading = job->loading;
    if (loading->caller && loading->caller->ended)
        return fail(status, CODE_CANCELLED, "its caller went away");
    if (loading->transfer.id)
        return fill(job, active, status);
    if (!record_of(job))
        return manifest_fetch_poll(&loading->fetch, job->cluster, active, status) &&
               (!record_of(job) || job_check_record(job, record_of(job), "the checkpoint", status));
    if (job->phase != JOB_HELD || !cluster_is_whole(job->cluster))
        return true;
    *active = true;
    return order_loading(job, status);
}

bool loading_poll(struct job *job)
{
    bool active = false;
    struct status status;
    if (!job->loading || advance(job, &active, &status))
        return active;
    loading_fail(job, &status);
    return true;
}

void loading_describe(const struct job *job, char *text, size_t size)
{
    const struct loading *loading = job->loading;
    if (!loading)
        return;
    text_append(text, size, "%sloading %s", *text ? "; " : "",
                loading->source == FROM_CHECKPOINT ? "a checkpoint" : "a state");
    if (loading->transfer.id)
        transfer_tracker_describe(&loading->transfer, job->cluster, text, size);
    else
        text_append(text, size, ", waiting for the %s",
                    record_of(job) ? "shards" : "checkpoint storage");
}
