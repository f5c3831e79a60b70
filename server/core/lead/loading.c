#include "server/core/lead/loading.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/text.h"
#include "kernels/record.h"
#include "server/core/lead/chore.h"
#include "server/core/lead/job.h"
#include "server/core/lead/opening.h"
#include "server/core/lead/upload.h"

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
    struct opening opening;
    struct message *given; /* the caller's record */
    struct upload upload;
    struct chore chore;
};

/* NULL while the checkpoint is being opened. */
static const Wire__Record *record_of(const struct job *job)
{
    const struct loading *loading = job->loading;
    if (loading->source == FROM_CHECKPOINT)
        return loading->opening.record ? message_frame(loading->opening.record)->record : NULL;
    return loading->given ? message_record(loading->given) : ballot_plan(&job->ballot)->record;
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
    job->loading->in_place = !job->has_weights && !roster_has_welcomed(job);
    if (job->phase == JOB_FAILED)
        job->phase = JOB_GATHERING;
    return job->loading;
}

static void end(struct job *job, const struct status *failure)
{
    struct loading *loading = job->loading;
    job->loading = NULL;
    link_close(loading->caller, failure);
    opening_clear(&loading->opening);
    upload_clear(&loading->upload);
    message_free(loading->given);
    free(loading);
}

static void call_off(struct job *job)
{
    if (job->loading->chore.id)
        cluster_broadcast(job->cluster, job->stamp, &((Wire__Load)WIRE__LOAD__INIT).base);
    job->loading->chore.id = 0;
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
    loading->opening.storage_id = job->cluster->setup.storage.id;
    loading->caller = caller;
    if (opening_begin(&loading->opening, job->cluster, job->name, id, own_lineage(job), status))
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
        job->unsettled = true;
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
    Wire__Record tallies = WIRE__RECORD__INIT;
    tallies.steps = source->steps;
    tallies.n_steps = source->n_steps;
    tallies.scalars = source->scalars;
    tallies.n_scalars = source->n_scalars;
    tallies.arrays = source->arrays;
    Wire__Record whole = job_record(job);
    whole.arrays = source->arrays;
    chore_begin(&loading->chore, job->cluster, &whole);

    Wire__Load load = WIRE__LOAD__INIT;
    load.id = loading->chore.id;
    load.record = &tallies;
    load.checkpoint = loading->source == FROM_CHECKPOINT ? source->source : NULL;
    load.in_place = loading->in_place;
    cluster_broadcast(job->cluster, job->stamp, &load.base);
    if (loading->source == FROM_CALLER)
        return upload_begin(&loading->upload, job, &whole, load.id, status);
    if (loading->source == FROM_MEMBER) {
        Wire__Access access = WIRE__ACCESS__INIT;
        access.ticket = load.id;
        frame_send(roster_lowest(job)->link, job->stamp, &access.base, NULL);
    }
    return true;
}

void loading_hear(struct job *job, uint32_t shard, const Wire__Headway *headway)
{
    if (job->loading && chore_hear(&job->loading->chore, job->cluster, shard, headway))
        job->shard_bytes[shard] = headway->held_bytes;
}

static void warn_of_choice(struct job *job, const Wire__Checkpoint *checkpoint)
{
    if (*checkpoint->notice)
        job_warn(job, "%s", checkpoint->notice);
    if (job->loading->opening.damage.code != CODE_OK)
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
        job->checkpoint = loading->opening.checkpoint;
        loading->opening.checkpoint = NULL;
        const Wire__Checkpoint *checkpoint = message_frame(job->checkpoint)->checkpoint;
        response.checkpoint = checkpoint->id;
        text_format(source, sizeof source, "checkpoint %" PRIu64 ", in %s", checkpoint->id,
                    checkpoint->location);
        warn_of_choice(job, checkpoint);
    }
    job_adopt(job, record_of(job),
              loading->source == FROM_MEMBER ? ADOPTION_PLANNED
              : loading->caller              ? ADOPTION_ASKED
                                             : ADOPTION_NEEDED);
    log_line(&job->cluster->setup.log, LOG_INFO, "job '%s' is now at step %" PRIu64 ", from %s",
             job->name, job->stamp.step, source);
    response.job = job->name;
    response.step = job->stamp.step;
    if (loading->caller && saves_add_restorer(job, loading->caller, response.checkpoint))
        loading->caller = NULL;
    if (loading->caller)
        link_send(loading->caller, &response.base, NULL);
    end(job, NULL);
}

static bool try_older(struct job *job, struct status *status)
{
    struct loading *loading = job->loading;
    *status = loading->chore.failure;
    /* The lead has just opened it, so it is not lost: a shard cannot see it, or another lead's
     * retention has replaced it. */
    if (loading->source == FROM_CHECKPOINT && status->code == CODE_NOT_FOUND)
        return fail(
            status, CODE_UNAVAILABLE,
            "%s. The lead had it, so check that every shard has the same --checkpoint-storage",
            loading->chore.failure.message);
    if (!loading->newest || status->code != CODE_DATA_LOSS)
        return false;
    call_off(job);
    return opening_pass_over(&loading->opening, job->cluster, job->name, own_lineage(job),
                             loading->chore.failure.message, status);
}

static bool fill(struct job *job, bool *active, struct status *status)
{
    struct loading *loading = job->loading;
    struct chore *chore = &loading->chore;
    if (chore->failure.code != CODE_OK || !chore_check_stall(chore, job->cluster)) {
        *active = true;
        return try_older(job, status);
    }
    if (loading->source == FROM_CALLER &&
        !upload_poll(&loading->upload, loading->caller, active, status))
        return false;
    /* A caller must have ended its stream too: it may yet send too much, or be cut off. */
    if (chore->finished.count == job->cluster->setup.shards && cluster_is_whole(job->cluster) &&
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
    if (loading->chore.id)
        return fill(job, active, status);
    if (!record_of(job))
        return opening_poll(&loading->opening, job->cluster, active, status) &&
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
    if (loading->chore.id)
        chore_describe(&loading->chore, job->cluster, text, size);
    else
        text_append(text, size, ", waiting for the %s",
                    record_of(job) ? "shards" : "checkpoint storage");
}
