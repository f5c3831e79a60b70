/* Keeps a job's state on the shards: makes room for it, replaces it, and deals with its loss. */
#include "server/lead/job/job.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/text.h"
#include "common/model/record.h"

enum {
    /* A job that is saved less often than this keeps no memory mapped for its snapshots. */
    SELDOM_SAVED_MS = 600000
};

void job_warn(struct job *job, const char *format, ...)
{
    char text[STATUS_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    cluster_report(job->cluster, job->name, "%s", text);
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank])
            member_notify(job->members[rank], text);
}

/* ---- The state */

Wire__Record job_record(const struct job *job)
{
    Wire__Record record = WIRE__RECORD__INIT;
    record.job = job->name;
    record.rule = job->rule->name;
    record.tensors = job->model.tensors;
    record.n_tensors = record.n_steps = job->model.count;
    record.map = job->map;
    record.step = job->round_id.step;
    record.skipped_steps = job->skipped_steps;
    record.steps = job->counters.steps;
    record.scalars = job->counters.scalars;
    record.n_scalars = job->rule->scalar ? job->model.count : 0;
    record.arrays = (ProtobufCBinaryData){job->model.count, job->counters.arrays};
    record.progress = (Wire__Progress *)job_progress(job);
    record.last = (Wire__Outcome *)&job->last;
    record.lineage = (Wire__Lineage *)&job->lineage.wire;
    record.skipping = job->skipping;
    return record;
}

bool job_check_record(const struct job *job, const Wire__Record *record, const char *name,
                      struct status *status)
{
    if (strcmp(record->rule, job->rule->name) != 0)
        return fail(status, CODE_INVALID,
                    "%s is of %s, but the job uses %s; delete the job, or use another", name,
                    record->rule, job->rule->name);
    struct model model = record_model(record);
    return model_compare(&model, name, &job->model, "the shards", status);
}

bool job_check_readable(const struct job *job, struct status *status)
{
    if (job->phase == JOB_FAILED) {
        *status = job->failure;
        return false;
    }
    if (!job->has_weights && !job->stored && !job->loading)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has no weights until all its ranks have joined; GetStatus says who "
                    "is missing",
                    job->name);
    return true;
}

bool job_set_progress(struct job *job, const Wire__Progress *progress, struct status *status)
{
    struct message *copy = progress ? message_clone(&progress->base) : NULL;
    if (progress && !copy)
        return fail_memory(status);
    message_free(job->progress);
    job->progress = copy;
    job->progress_rank = MAX_TRAINERS;
    return true;
}

static void take_counts(struct job *job, const Wire__Record *record)
{
    job->round_id.step = record->step;
    job->skipped_steps = record->skipped_steps;
    tensor_counters_load(&job->counters, record);
}

void job_set_outcome(struct job *job)
{
    outcome_set(&job->last, job->round_id);
    stores_note_outcome(job);
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (member)
            member->returned = false;
        if (member && !member->sitting_out)
            job->last.ranks[job->last.n_ranks++] = rank;
    }
}

/* A job that was halted for a planned restart goes on as if nothing had happened. */
static bool take_outcome(struct job *job, const Wire__Record *record)
{
    const Wire__Outcome *last = record->parked ? record->last : NULL;
    if (!last)
        return false;
    outcome_set(&job->last, outcome_round_id(last));
    job->last.skipped = last->skipped;
    for (; job->last.n_ranks < last->n_ranks; job->last.n_ranks++)
        job->last.ranks[job->last.n_ranks] = last->ranks[job->last.n_ranks];
    return true;
}

void job_set_stored(struct job *job, const Wire__Record *record)
{
    take_counts(job, record);
    take_outcome(job, record);
    lineage_begin(&job->lineage, record->lineage->history, 0);
    job->stored = job->persistent = true;
}

static void invalidate_join_responses(struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (job->members[rank])
            job->members[rank]->admitted = false;
    job->needs_new_attempt = job->members_changed = true;
}

/* Members also load a state just to change a moment, or to undo a few steps. Unless that leaves
 * saved work behind, or comes from elsewhere, the job stays on its line. */
static bool stays_on_line(const struct job *job, const Wire__Record *record, enum adoption adoption)
{
    return adoption == ADOPTION_PLANNED && job->has_weights &&
           record->step >= job->saves.line_step && record->step <= job->round_id.step;
}

/* Begins a branch, under a new writer. A state that is not a checkpoint's has no ancestors. */
static void branch(struct job *job, const Wire__Record *record, enum adoption adoption)
{
    struct lineage *lineage = &job->lineage;
    bool has_checkpoints = job->checkpoint || job->saves.last_id;
    bool restored = adoption == ADOPTION_ASKED || (adoption == ADOPTION_PLANNED && has_checkpoints);
    /* A reload of the very checkpoint that was restored does not undo the restore. */
    if (adoption == ADOPTION_NEEDED && lineage->wire.restore == RESTORE_PENDING)
        restored = lineage_parent(&lineage->wire) == record->source->id;
    bool from_checkpoint = adoption != ADOPTION_PLANNED && record->source;
    if (from_checkpoint)
        lineage_copy(lineage, record->lineage);
    else
        lineage_begin(lineage, lineage->wire.history, 0);
    lineage->wire.writer = cluster_draw(job->cluster);
    if (restored)
        lineage->wire.restore = RESTORE_PENDING;
    job->saves.line_step = from_checkpoint ? record->step : 0;
    job->skipping = from_checkpoint && record->skipping;
    schedule_restart(job);
    job->schedule.step = record->step;
    job->schedule.owed = restored && has_checkpoints;
}

void job_commit_load(struct job *job, const Wire__Record *record, enum adoption adoption)
{
    bool planned = adoption == ADOPTION_PLANNED;
    struct status status;
    /* A member's state comes with no progress, and that of the steps which it undoes is void. */
    if (planned && job->progress && job_progress(job)->step > record->step)
        job_set_progress(job, NULL, &status);
    if (!planned && !job_set_progress(job, record->progress, &status))
        cluster_report(job->cluster, job->name, "its progress was not restored: %s",
                       status.message);
    if (!stays_on_line(job, record, adoption))
        branch(job, record, adoption);
    else if (record->step == job->round_id.step)
        saves_note_edit(job);
    snapshot_pins_prepare_change(job);
    Wire__CommitLoad adopt = WIRE__COMMIT_LOAD__INIT;
    adopt.epoch = cluster_draw(job->cluster);
    cluster_broadcast(job->cluster, job->round_id, &adopt.base);
    struct round_id start = {adopt.epoch, record->step, 0};
    struct round_id before = outcome_round_id(&job->last);
    if (planned)
        job_set_outcome(job);
    else if (adoption != ADOPTION_NEEDED || !take_outcome(job, record))
        outcome_set(&job->last, start);
    if (*job->loss && !round_id_equal(before, outcome_round_id(&job->last)))
        cluster_report(job->cluster, job->name,
                       "it went back from step %" PRIu64 " to step %" PRIu64 ", as %s",
                       job->round_id.step, record->step, job->loss);
    if (adoption == ADOPTION_NEEDED)
        saves_note_reload(job, record->parked);
    stores_note_load(job, round_id_equal(before, outcome_round_id(&job->last)));
    job->former_epoch = job->round_id.epoch;
    job->round_id = start;
    if (!job->has_weights)
        tensor_counters_clear(&job->counters, &job->model);
    take_counts(job, record);
    job->reloads = (struct backoff){0};
    job->has_weights = true;
    job->persistent |= !planned || record->step > 0;
    job->stored = false;
    job->failure.code = CODE_OK;
    job->loss[0] = '\0';
    invalidate_join_responses(job);
}

/* ---- The shards' parts */

static void create(struct job *job)
{
    Wire__Create create = WIRE__CREATE__INIT;
    create.job = job->name;
    create.rule = job->rule->name;
    create.tensors = job->model.tensors;
    create.n_tensors = job->model.count;
    create.map = job->map;
    const struct lead_setup *setup = &job->cluster->setup;
    create.saved_often =
        setup->save_every_steps || (setup->save_every_ms && setup->save_every_ms < SELDOM_SAVED_MS);
    cluster_broadcast(job->cluster, job->round_id, &create.base);
    job->created = (struct shard_set){0};
    job->phase = JOB_CREATING;
}

void job_vacate(struct job *job)
{
    if (job->phase == JOB_CREATING || job->phase == JOB_HELD) {
        cluster_broadcast(job->cluster, job->round_id, &((Wire__Drop)WIRE__DROP__INIT).base);
        job->round_id.epoch = cluster_draw(job->cluster);
        memset(job->shard_bytes, 0, job->cluster->setup.shards * sizeof *job->shard_bytes);
    }
    vote_tally_clear(&job->tally);
    invalidate_join_responses(job);
    job->has_weights = false;
    job->former_epoch = 0;
    job->phase = job->failure.code == CODE_OK ? JOB_GATHERING : JOB_FAILED;
}

void job_turn_away(struct job *job, const struct status *reason)
{
    members_clear(job, reason);
    saves_end(job, reason);
    snapshot_pins_fail(job, true, reason);
}

void job_disband(struct job *job, const struct status *reason)
{
    job_turn_away(job, reason);
    loading_cancel(job, false, reason);
    job_vacate(job);
}

static void lose(struct job *job, const char *cause)
{
    status_set(&job->failure, CODE_DATA_LOSS,
               "the job lost its state at step %" PRIu64
               ": %s; run `stepwell delete` on it, and start again",
               job->round_id.step, cause);
    if (job->member_count == 0)
        cluster_report(job->cluster, job->name, "%s", job->failure.message);
    job->stored = job->lacks_checkpoint = false;
    job_disband(job, &job->failure);
}

void job_fail(struct job *job, const char *cause)
{
    if (job->phase == JOB_CREATING || job->phase == JOB_HELD)
        lose(job, cause);
}

void job_interrupt(struct job *job, const struct status *reason)
{
    snapshot_pins_fail(job, false, reason);
    loading_cancel(job, false, reason);
    if (job->phase == JOB_CREATING)
        job_vacate(job);
    job->needs_new_attempt = true;
}

/* Each of these orders is dropped by a shard that has had it. */
void job_remind(struct job *job, struct link *shard)
{
    struct round_id former = {.epoch = job->former_epoch};
    const ProtobufCMessage *no_snapshots = &((Wire__Snapshots)WIRE__SNAPSHOTS__INIT).base;
    frame_send(shard, former, no_snapshots, NULL);
    frame_send(shard, job->round_id, no_snapshots, NULL);
    if (job->decision)
        frame_send(shard, job->decided, job->decision->body, NULL);
    Wire__CommitLoad adopt = WIRE__COMMIT_LOAD__INIT;
    adopt.epoch = job->round_id.epoch;
    frame_send(shard, former, &adopt.base, NULL);
    frame_send(shard, job->round_id, &((Wire__Load)WIRE__LOAD__INIT).base, NULL);
    job->needs_new_attempt = true;
}

void job_recover(struct job *job, const char *cause)
{
    struct status reason;
    status_set(&reason, CODE_UNAVAILABLE, "%s", cause);
    if (job->phase != JOB_CREATING && job->phase != JOB_HELD)
        return;
    job_interrupt(job, &reason);
    if (job->has_weights && !job->cluster->setup.storage.call) {
        status_set(&reason, CODE_DATA_LOSS,
                   "%s, and there is no checkpoint, as the cluster has no --checkpoint-storage",
                   cause);
        lose(job, reason.message);
        return;
    }
    if (job->has_weights) {
        text_format(job->loss, sizeof job->loss, "%s", cause);
        job->stored = true;
    }
    job_vacate(job);
}

void job_give_up_stored(struct job *job, const struct status *cause)
{
    struct status failure;
    /* A folder that is not mounted just now looks empty. */
    bool is_missing = cause->code == CODE_NOT_FOUND && job->checkpoint;
    if (cause->code == CODE_DATA_LOSS || (cause->code == CODE_NOT_FOUND && !is_missing)) {
        status_set(&failure, CODE_DATA_LOSS, "%s%s%s", job->loss, *job->loss ? ", and " : "",
                   cause->code == CODE_NOT_FOUND ? "there is no checkpoint" : cause->message);
        lose(job, failure.message);
        job->lacks_checkpoint = true;
        return;
    }
    status_set(&failure, cause->code, "the job's checkpoint could not be loaded: %s",
               cause->message);
    if (is_missing)
        status_set(&failure, cause->code,
                   "the job's checkpoint is no longer at %s; mount the storage again or, to start "
                   "afresh, run `stepwell delete --force` on the job",
                   message_frame(job->checkpoint)->checkpoint->location);
    backoff_fail(&job->reloads, job->cluster->now_ms);
    if (is_missing || cause->code == CODE_UNAVAILABLE || cause->code == CODE_DEADLINE) {
        job_warn(job, "%s", failure.message);
        return;
    }
    if (job->member_count == 0)
        cluster_report(job->cluster, job->name, "%s", failure.message);
    job->loss[0] = '\0';
    job_turn_away(job, &failure);
}

void job_look_again(struct job *job)
{
    if (job->phase != JOB_FAILED || !job->lacks_checkpoint)
        return;
    job->phase = JOB_GATHERING;
    job->failure.code = CODE_OK;
    job->stored = true;
}

/* ---- Hearing shards */

static bool on_created(struct job *job, uint32_t shard, const Wire__Frame *frame,
                       struct status *status)
{
    if (job->phase != JOB_CREATING || !shard_set_add(&job->created, shard))
        return fail_unexpected(status, frame, "unasked");
    job->shard_bytes[shard] = frame->created->bytes;
    if (frame->created->error) {
        struct status refusal;
        status_from_shard(&refusal, shard, frame->created->error);
        if (job->loading)
            loading_fail(job, &refusal);
        else
            job_disband(job, &refusal);
    } else if (job->created.count == job->cluster->setup.shards) {
        job->phase = JOB_HELD;
        job->needs_new_attempt = true;
    }
    return true;
}

static void on_fault_report(struct job *job, uint32_t shard, const Wire__FaultReport *fault_report)
{
    struct status status;
    status_from_shard(&status, shard, fault_report->error);
    if (!fault_report->session)
        job_recover(job, status.message);
    for (uint32_t rank = 0; fault_report->session && rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->session == fault_report->session)
            members_remove(job, job->members[rank], &status);
}

bool job_on_shard(struct job *job, uint32_t shard, const struct message *message,
                  struct status *status)
{
    const Wire__Frame *frame = message_frame(message);
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_CREATED:
        return on_created(job, shard, frame, status);
    case WIRE__FRAME__BODY_FAULT_REPORT:
        if (!frame->fault_report->error)
            return fail_unexpected(status, frame, "with no error");
        on_fault_report(job, shard, frame->fault_report);
        return true;
    case WIRE__FRAME__BODY_TRANSFER_PROGRESS:
        saves_on(job, shard, message);
        loading_on(job, shard, frame->transfer_progress);
        return true;
    default:
        job->shard_bytes[shard] = frame->vote->bytes;
        if (round_id_compare(frame_round_id(frame), job->round_id) < 0)
            return true;
        tensor_norms_on(job, frame->vote);
        return vote_tally_add_vote(&job->tally, shard, frame->vote, status);
    }
}

/* ---- Polling */

static bool is_wanted(const struct job *job)
{
    return job->member_count > 0 || !LIST_EMPTY(&job->pins.list) || (*job->loss && job->stored);
}

static bool advance(struct job *job)
{
    const struct cluster *cluster = job->cluster;
    struct status status;
    if (job->stored && !job->loading && is_wanted(job) && cluster_is_whole(cluster) &&
        backoff_is_over(&job->reloads, cluster->now_ms, BACKOFF_LONGEST_MS) &&
        !saves_is_committing(job)) {
        if (!loading_from_checkpoint(job, 0, NULL, &status))
            job_give_up_stored(job, &status);
    } else if (job->phase == JOB_GATHERING && cluster_is_whole(cluster) &&
               (job->loading || (!job->stored && job_has_gathered(job)))) {
        create(job);
    } else {
        return rounds_advance(job);
    }
    return true;
}

bool job_poll(struct job *job)
{
    job_count_time(job);
    bool active = members_poll(job);
    while (advance(job))
        active = true;
    active |= loading_poll(job);
    /* Those who came during a restore of a lost job have nothing to wait for if that failed. */
    if (job->phase == JOB_FAILED && is_wanted(job))
        job_turn_away(job, &job->failure);
    /* The members must hear of an adopted state before any more of theirs is heard. */
    while (advance(job))
        continue;
    active |= saves_poll(job);
    active |= snapshot_pins_poll(job);
    job_warn_of_waiting(job);
    return active;
}
