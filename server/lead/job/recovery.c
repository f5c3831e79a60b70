#include "server/lead/job/recovery.h"

#include <inttypes.h>

#include "server/lead/job/answers.h"

/* ---- Ending what is under way */

void recovery_end_calls(struct job *job, const struct status *reason)
{
    members_clear(job, reason);
    saves_end(job, reason);
    snapshot_pins_fail_all(job, reason);
}

void recovery_tear_down(struct job *job, const struct status *reason)
{
    recovery_end_calls(job, reason);
    loading_cancel(job, reason);
    partitions_drop(job);
}

static void fail_job(struct job *job, enum job_state state, const struct status *failure)
{
    /* If there are members, members_clear() reports the failure. */
    if (job->members.count == 0)
        cluster_report(job->cluster, job->name, "%s", failure->message);
    residency_set_state(job, state, failure);
    recovery_tear_down(job, failure);
}

static void fail_for_lost_state(struct job *job, enum job_state state, const char *cause)
{
    struct status failure;
    status_set(&failure, CODE_DATA_LOSS,
               "the job lost its state at step %" PRIu64
               ": %s; run `stepwell delete` on it, and start again",
               job_step(job), cause);
    fail_job(job, state, &failure);
}

/* ---- Shards that go and come back */

void recovery_on_shard_gone(struct job *job, const struct status *reason)
{
    snapshot_pins_fail_granted(job, reason);
    loading_cancel(job, reason);
    if (job->partitions.phase == PARTITIONS_CREATING)
        partitions_drop(job);
    job_round_request_attempt(job, ATTEMPT_SHARDS_CHANGED);
}

/* The lead cannot tell how much the shard received before it went, so it sends everything that
 * could be missing. The shard drops each message that it has had. */
void recovery_catch_up_shard(struct job *job, struct link *shard)
{
    const struct job_round *round = &job->round;
    struct round_id former = {.epoch = round->former_epoch};

    /* All reads ended when the shard went, in whichever of the two epochs it is. */
    Wire__Snapshots no_snapshots = WIRE__SNAPSHOTS__INIT;
    frame_send(shard, former, &no_snapshots.base, NULL);
    frame_send(shard, round->id, &no_snapshots.base, NULL);

    if (round->last_decision)
        frame_send(shard, round->last_decision_id, round->last_decision->body, NULL);
    Wire__CommitLoad commit = WIRE__COMMIT_LOAD__INIT;
    commit.epoch = round->id.epoch;
    frame_send(shard, former, &commit.base, NULL);

    /* A load that had not been committed was cancelled. */
    Wire__Load no_load = WIRE__LOAD__INIT;
    frame_send(shard, round->id, &no_load.base, NULL);
    job_round_request_attempt(job, ATTEMPT_SHARDS_CHANGED);
}

void recovery_on_partition_lost(struct job *job, const char *cause)
{
    if (job->partitions.phase == PARTITIONS_NONE)
        return;
    struct status reason;
    status_set(&reason, CODE_UNAVAILABLE, "%s", cause);
    recovery_on_shard_gone(job, &reason);
    if (job_is_resident(job) && !job->cluster->setup.storage.call) {
        status_set(&reason, CODE_DATA_LOSS,
                   "%s, and there is no checkpoint, as the cluster has no --checkpoint-storage",
                   cause);
        fail_for_lost_state(job, JOB_LOST, reason.message);
        return;
    }
    if (job_is_resident(job)) {
        residency_set_loss(job, cause);
        residency_set_state(job, JOB_STORED, NULL);
    }
    partitions_drop(job);
}

void recovery_lose_job(struct job *job, const char *cause)
{
    if (job->partitions.phase != PARTITIONS_NONE)
        fail_for_lost_state(job, JOB_LOST, cause);
}

void recovery_fail_internally(struct job *job, const struct status *error)
{
    struct status failure;
    status_set(&failure, CODE_INTERNAL, "%s. The job's state at step %" PRIu64 " is dropped; %s",
               error->message, job_step(job),
               job->cluster->setup.storage.call
                   ? "start its trainers with resume to go on from its newest checkpoint"
                   : "run `stepwell delete` on it, and start again");
    /* A stop that is under way must not pass for a clean one. */
    if (job->cluster->drain.count > 0)
        status_set(&job->cluster->drain.failure, CODE_INTERNAL, "job '%s': %s", job->name,
                   failure.message);
    residency_set_loss(job, "it met an internal error");
    fail_job(job, JOB_FAILED, &failure);
}

/* ---- Loading a stored job */

void recovery_set_stored(struct job *job, const Wire__Record *record, struct message *checkpoint)
{
    job_round_set_step(job, record->step);
    metadata_set_stored(job, record);
    residency_set_state(job, JOB_STORED, NULL);
    residency_make_persistent(job);
    saves_set_checkpoint(job, checkpoint);
}

void recovery_retry_failed(struct job *job)
{
    if (job->residency.state == JOB_FAILED && !job->loading)
        residency_set_state(job, JOB_STORED, NULL);
}

/* Handles the failure to load a stored job. An outage is waited out, while a checkpoint that is
 * damaged or absent fails the job. */
static void on_reload_failed(struct job *job, const struct status *cause)
{
    struct status failure;
    const Wire__Checkpoint *checkpoint = saves_checkpoint(&job->saves);
    /* A checkpoint that the lead has seen may only seem to be gone, since a folder that is not
     * mounted just now looks empty. */
    bool has_vanished = cause->code == CODE_NOT_FOUND && checkpoint;
    if (cause->code == CODE_DATA_LOSS || (cause->code == CODE_NOT_FOUND && !has_vanished)) {
        const char *loss = job->residency.loss;
        status_set(&failure, CODE_DATA_LOSS, "%s%s%s", loss, *loss ? ", and " : "",
                   cause->code == CODE_NOT_FOUND ? "there is no checkpoint" : cause->message);
        fail_for_lost_state(job, JOB_FAILED, failure.message);
        return;
    }

    if (has_vanished)
        status_set(&failure, cause->code,
                   "the job's checkpoint is no longer at %s; mount the storage again or, to start "
                   "afresh, run `stepwell delete --force` on the job",
                   checkpoint->location);
    else
        status_set(&failure, cause->code, "the job's checkpoint could not be loaded: %s",
                   cause->message);
    residency_note_failed_reload(job);
    if (has_vanished || cause->code == CODE_UNAVAILABLE || cause->code == CODE_DEADLINE) {
        job_warn(job, "%s", failure.message);
        return;
    }

    /* Waiting would not help, as with a shard that has too little memory. The job stays stored, and
     * the lead tries again only when somebody needs it. */
    if (job->members.count == 0)
        cluster_report(job->cluster, job->name, "%s", failure.message);
    residency_set_loss(job, "");
    recovery_end_calls(job, &failure);
}

bool recovery_poll_reload(struct job *job)
{
    const struct cluster *cluster = job->cluster;
    if (!job_is_stored(job) || job->loading || !cluster_is_whole(cluster))
        return false;
    bool is_needed = job_has_callers(job) || *job->residency.loss;
    /* A save that is being committed may be about to give the job a newer checkpoint. */
    if (!is_needed || saves_is_committing(job) ||
        !backoff_is_over(&job->residency.reloads, cluster->now_ms, BACKOFF_LONGEST_MS))
        return false;
    struct status status;
    if (!loading_from_checkpoint(job, 0, NULL, &status))
        on_reload_failed(job, &status);
    return true;
}

void recovery_on_load_failed(struct job *job, const struct status *cause)
{
    enum load_reason reason = loading_reason(job->loading);
    struct status failure;
    status_set(&failure, cause->code, "the restore failed, and the job is as it was: %s",
               cause->message);
    loading_cancel(job, &failure);
    if (reason == LOAD_NEEDED) {
        on_reload_failed(job, cause);
        return;
    }
    /* After a broken connection the member uploads its state again, in another attempt. */
    if (reason == LOAD_PLANNED && cause->code == CODE_CANCELLED) {
        job_round_request_attempt(job, ATTEMPT_PLAN_FAILED);
        return;
    }
    cluster_report(job->cluster, job->name, "%s", failure.message);
    if (reason == LOAD_PLANNED)
        answers_decline_plan(job, &failure);
}
