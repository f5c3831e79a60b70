#include "server/lead/state/load_commit.h"

#include <inttypes.h>

#include "common/base/text.h"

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

static void load_progress(struct job *job, const Wire__Record *record, enum load_reason reason)
{
    struct status status;
    if (reason == LOAD_PLANNED) {
        /* A member's state comes with no progress, and that of the steps which it undoes is void.
         */
        if (job_progress(job) && job_progress(job)->step > record->step)
            metadata_set_progress(job, NULL, MAX_TRAINERS, &status);
    } else if (!metadata_set_progress(job, record->progress, MAX_TRAINERS, &status)) {
        cluster_report(job->cluster, job->name, "its progress was not restored: %s",
                       status.message);
    }
}

/* The members keep their shares through a load that they do not notice, and through one of their
 * own that has no cursor, as when they edit a moment. */
static void load_cursor(struct job *job, const Wire__Record *record, enum load_reason reason,
                        bool is_same_state)
{
    bool keeps_shares = is_same_state || (reason == LOAD_PLANNED && !record->cursor);
    if (!keeps_shares || !job->sampling.assignment)
        sampling_replace(job, loading_take_assignment(job));
}

/* Decides where the state stands in the job's history. */
static void place_in_history(struct job *job, const Wire__Record *record, enum load_reason reason)
{
    /* Members also load a state just to change a moment, or to undo a few steps. The job stays on
     * its branch, unless the load leaves saved work behind or the state comes from elsewhere. */
    if (reason == LOAD_PLANNED && job_is_resident(job) &&
        record->step >= job->saves.ancestor_step && record->step <= job_step(job)) {
        if (record->step == job_step(job))
            saves_note_edit(job);
        return;
    }

    /* A resume prefers a branch that a user chose by a restore. */
    const Wire__Lineage *lineage = &job->metadata.lineage.wire;
    bool has_checkpoints = job->saves.checkpoint || job->saves.last_id;
    bool is_restore = reason == LOAD_ASKED || (reason == LOAD_PLANNED && has_checkpoints);
    /* A reload of the very checkpoint that was restored does not undo the restore. */
    if (reason == LOAD_NEEDED && lineage->restore == RESTORE_PENDING)
        is_restore = lineage_parent(lineage) == record->source->id;

    const Wire__Record *checkpoint = reason != LOAD_PLANNED && record->source ? record : NULL;
    metadata_begin_branch(job, checkpoint, is_restore);
    saves_note_branch(job, checkpoint ? checkpoint->step : 0);
    save_schedule_restart(job, record->step, false);
    /* Until the restored state is saved, a crash would undo the restore. */
    if (is_restore && has_checkpoints)
        save_schedule_owe(job);
}

static void commit_state(struct job *job, const Wire__Record *record, enum load_reason reason)
{
    load_progress(job, record, reason);
    place_in_history(job, record, reason);

    snapshot_pins_prepare_change(job);
    Wire__CommitLoad commit = WIRE__COMMIT_LOAD__INIT;
    commit.epoch = cluster_random_id(job->cluster);
    cluster_broadcast(job->cluster, job->round.id, &commit.base);

    struct round_id first = {commit.epoch, record->step, 0};
    struct round_id former_state = job_state_id(job);
    if (reason == LOAD_PLANNED)
        job_set_outcome(job);
    else
        metadata_load_outcome(job, reason == LOAD_NEEDED ? record : NULL, first);
    bool is_same_state = round_id_equal(former_state, job_state_id(job));
    if (*job->residency.loss && !is_same_state)
        cluster_report(job->cluster, job->name,
                       "it went back from step %" PRIu64 " to step %" PRIu64 ", as %s",
                       job_step(job), record->step, job->residency.loss);
    if (reason == LOAD_NEEDED)
        saves_note_reload(job, record->parked);
    stores_note_load(job, is_same_state);
    load_cursor(job, record, reason, is_same_state);

    job_round_start_epoch(job, first);
    metadata_load_counts(job, record);
    metadata_replace_optimizer_state(job, loading_take_optimizer_state(job));
    residency_set_state(job, JOB_RESIDENT, NULL);
    if (reason != LOAD_PLANNED || record->step > 0)
        residency_make_persistent(job);
    members_detach_all(job);
}

void load_commit(struct job *job)
{
    uint64_t checkpoint_id = 0;
    char source[600] = "a caller's state";
    if (job->loading->source == LOAD_FROM_CHECKPOINT) {
        saves_set_checkpoint(job, loading_take_checkpoint(job));
        const Wire__Checkpoint *checkpoint = saves_checkpoint(&job->saves);
        checkpoint_id = checkpoint->id;
        text_format(source, sizeof source, "checkpoint %" PRIu64 ", in %s", checkpoint->id,
                    checkpoint->location);
        warn_of_choice(job, checkpoint);
    }
    commit_state(job, loading_record(job), loading_reason(job->loading));
    log_line(&job->cluster->setup.log, LOG_INFO, "job '%s' is now at step %" PRIu64 ", from %s",
             job->name, job_step(job), source);

    struct link *caller = loading_take_caller(job);
    if (caller)
        save_callers_add_restore(job, caller, checkpoint_id);
    loading_free(job);
}
