#include "server/lead/state/saves.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/model/record.h"
#include "server/lead/job/job.h"

enum {
    /* The longest pause between attempts while a caller or a stopping shard waits. */
    URGENT_BACKOFF_MS = 1000
};

/* Returns whether the shards' files are still to be written from the snapshot. */
static bool needs_snapshot(const struct save_attempt *attempt)
{
    return attempt->phase != SAVE_COMMITTING && attempt->phase != SAVE_ABANDONING;
}

/* Returns the record of the attempt's snapshot, or NULL if it has yet to take one. */
static const Wire__Record *snapshot_of(const struct save_attempt *attempt)
{
    return attempt->pin.record ? message_record(attempt->pin.record) : NULL;
}

bool saves_pause_job(const struct job *job)
{
    if (!job->saves.must_pause || !job->saves.attempt)
        return false;
    const struct snapshot_pin *pin = &job->saves.attempt->pin;
    return pin->job && pin->ticket && pin->ticket == job->pins.live;
}

bool saves_is_committing(const struct job *job)
{
    return job->saves.attempt && job->saves.attempt->phase == SAVE_COMMITTING;
}

bool saves_is_finishing(const struct job *job)
{
    return job->members.count == 0 && job_is_readable(job) &&
           (job->saves.attempt || save_schedule_is_due(job));
}

/* ---- What the rest of the lead tells this module */

void saves_set_checkpoint(struct job *job, struct message *checkpoint)
{
    message_free(job->saves.checkpoint);
    job->saves.checkpoint = checkpoint;
}

void saves_note_reload(struct job *job, bool is_parked)
{
    struct saves *saves = &job->saves;
    saves->saved_state = job_state_id(job);
    saves->is_parked = is_parked;
    saves->backoff = (struct backoff){0};
    saves->failure.code = CODE_OK;
}

void saves_note_branch(struct job *job, uint64_t ancestor_step)
{
    job->saves.ancestor_step = ancestor_step;
}

void saves_note_edit(struct job *job)
{
    struct save_attempt *attempt = job->saves.attempt;
    job->saves.saved_state = (struct round_id){0};
    if (attempt && snapshot_of(attempt))
        attempt->lacks_edit = true;
    save_schedule_note_edit(job, attempt && !attempt->lacks_edit);
}

void saves_note_progress(struct job *job)
{
    struct save_attempt *attempt = job->saves.attempt;
    job->saves.saved_state = (struct round_id){0};
    if (attempt && snapshot_of(attempt))
        attempt->lacks_progress = true;
}

static bool is_newest_checkpoint(const struct job *job, uint64_t id)
{
    const Wire__Checkpoint *newest = saves_checkpoint(&job->saves);
    return newest && newest->id == id;
}

void saves_note_deletion(struct job *job, uint64_t id)
{
    if (!is_newest_checkpoint(job, id))
        return;
    saves_set_checkpoint(job, NULL);
    job->saves.saved_state = (struct round_id){0};
    save_schedule_note_deletion(job);
}

void saves_note_damage(struct job *job, uint64_t id)
{
    if (!job_is_resident(job) || !is_newest_checkpoint(job, id))
        return;
    job_warn(job, "checkpoint %" PRIu64 " is damaged or gone, so the job is saved again", id);
    job->saves.saved_state = (struct round_id){0};
    save_schedule_owe(job);
}

void saves_skip_backoff(struct job *job)
{
    job->saves.backoff.failed_ms = job->cluster->now_ms - BACKOFF_LONGEST_MS;
}

/* ---- An attempt, from its beginning to its end */

static bool begin_attempt(struct job *job, bool is_asked_for, struct status *status)
{
    size_t receipts_bytes = job->cluster->setup.shards * sizeof(struct message *);
    struct save_attempt *attempt = calloc(1, sizeof *attempt + receipts_bytes);
    if (!attempt)
        return fail_memory(status);
    job->saves.attempt = attempt;
    attempt->is_periodic = !is_asked_for;
    attempt->is_parked = job->parking.wants_save;
    attempt->pin.priority = is_asked_for ? PIN_PRIORITY_ASKED_SAVE : PIN_PRIORITY_DUE_SAVE;
    attempt->pin.arrays = ARRAYS_WEIGHTS | ARRAYS_MOMENTS;
    attempt->pin.optimizer_state = true;
    snapshot_pin_begin(&attempt->pin, job);
    return true;
}

static void free_attempt(struct job *job)
{
    struct save_attempt *attempt = job->saves.attempt;
    if (!attempt)
        return;
    snapshot_pin_free(&attempt->pin);
    link_close(attempt->request, NULL);
    message_free(attempt->committed);
    for (uint32_t shard = 0; shard < job->cluster->setup.shards; shard++)
        message_free(attempt->receipts[shard]);
    free(attempt);
    job->saves.attempt = NULL;
}

/* Lets the attempt serve whoever is waiting, unless the job has moved on since its snapshot. */
static void serve_callers(struct job *job)
{
    struct save_attempt *attempt = job->saves.attempt;
    const Wire__Record *snapshot = snapshot_of(attempt);
    if (attempt->phase == SAVE_ABANDONING || attempt->lacks_edit)
        return;
    if (snapshot && !round_id_equal(outcome_round_id(snapshot->last), job_state_id(job)))
        return;
    if (job->parking.wants_save || job->save_callers.count > 0) {
        attempt->pin.priority = PIN_PRIORITY_ASKED_SAVE;
        attempt->is_periodic = false;
    }
    save_callers_serve(job, attempt->phase != SAVE_COMMITTING);
}

/* Sends the storage a request in the name of the snapshot's writer, and enters `phase`. */
static bool ask_storage(struct job *job, Wire__StorageRequest request, enum save_phase phase,
                        struct status *status)
{
    struct save_attempt *attempt = job->saves.attempt;
    request.writer = snapshot_of(attempt)->lineage->writer;
    link_close(attempt->request, NULL);
    attempt->request = storage_call(&job->cluster->setup.storage, &request, status);
    attempt->phase = phase;
    return attempt->request != NULL;
}

/* Waits for the snapshot, and then claims an id. The snapshot comes first, since it decides the
 * checkpoint's writer and step. */
static bool poll_pinning(struct job *job, bool *active, struct status *status)
{
    struct saves *saves = &job->saves;
    struct save_attempt *attempt = saves->attempt;
    if (attempt->is_periodic && job_is_readable(job) && !save_schedule_is_due(job)) {
        free_attempt(job); /* the job has gone back to a checkpoint meanwhile */
        return true;
    }
    /* The pin is granted only from here, so that a periodic save which a reader has kept waiting
     * still takes its snapshot at a moment that the schedule allows. */
    attempt->pin.deferred = attempt->is_periodic && !save_schedule_poll(job);
    *active |= snapshot_pins_poll(job);
    attempt->pin.deferred = true;
    const Wire__Record *snapshot = snapshot_of(attempt);
    if (!snapshot)
        return true;

    save_schedule_restart(job, job_step(job), attempt->is_periodic);
    if (snapshot->lineage->writer == job->metadata.lineage.wire.writer)
        saves->ancestor_step = snapshot->step;
    Wire__StorageRequest request =
        storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_BEGIN, job->name, saves->last_id);
    request.step = snapshot->step;
    request.needs_room = saves->failure.code == CODE_EXHAUSTED;
    return ask_storage(job, request, SAVE_CLAIMING, status);
}

static void start_writing(struct job *job, uint64_t checkpoint_id)
{
    struct save_attempt *attempt = job->saves.attempt;
    job->saves.last_id = checkpoint_id;
    attempt->checkpoint_id = checkpoint_id;
    transfer_tracker_begin(&attempt->transfer, job->cluster, snapshot_of(attempt));
    Wire__Save save = WIRE__SAVE__INIT;
    save.id = attempt->transfer.id;
    save.ticket = attempt->pin.ticket;
    save.checkpoint = checkpoint_id;
    save.record = (Wire__Record *)snapshot_of(attempt);
    cluster_broadcast(job->cluster, job->round.id, &save.base);
    attempt->phase = SAVE_WRITING;
}

void saves_on_progress(struct job *job, uint32_t shard, const Wire__TransferProgress *progress)
{
    struct save_attempt *attempt = job->saves.attempt;
    if (!attempt)
        return;
    bool has_finished =
        transfer_tracker_on_progress(&attempt->transfer, job->cluster, shard, progress);
    if (!has_finished)
        return;
    attempt->no_copy |= progress->no_copy;
    if (progress->error)
        return;
    attempt->receipts[shard] = progress->receipt ? message_clone(&progress->receipt->base) : NULL;
    if (!attempt->receipts[shard])
        status_set_memory(&attempt->transfer.failure);
}

static bool start_commit(struct job *job, struct status *status)
{
    struct save_attempt *attempt = job->saves.attempt;
    Wire__Record record = *snapshot_of(attempt);

    /* The manifest gets a caller's progress, or else the trainers' latest. */
    Wire__Progress progress;
    const Wire__Progress *given = save_callers_progress(job, record.step);
    if (given) {
        progress = *given;
        progress.step = record.step;
        record.progress = &progress;
        attempt->lacks_progress = false;
    } else if (record.progress && record.progress->step != record.step) {
        /* Metrics hold only for their own step. */
        progress = *record.progress;
        progress.n_metrics = 0;
        record.progress = &progress;
    }

    /* A second checkpoint of a parked state is parked too, for the members that are yet to return.
     */
    if (job->saves.is_parked &&
        round_id_equal(job->saves.saved_state, outcome_round_id(record.last)))
        attempt->is_parked = true;
    record.parked = attempt->is_parked;

    Wire__Receipt *receipts[MAX_SHARDS];
    for (uint32_t shard = 0; shard < job->cluster->setup.shards; shard++)
        receipts[shard] = (Wire__Receipt *)attempt->receipts[shard]->body;
    Wire__StorageRequest request = storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_COMMIT,
                                                      job->name, attempt->checkpoint_id);
    request.record = &record;
    request.receipts = receipts;
    request.n_receipts = job->cluster->setup.shards;
    snapshot_pin_release(&attempt->pin);
    return ask_storage(job, request, SAVE_COMMITTING, status);
}

/* Even after one shard has failed, the lead waits for the rest, so that no file is written after
 * the checkpoint's folder has been cleared away. */
static bool poll_writing(struct job *job, bool *active, struct status *status)
{
    struct transfer_tracker *transfer = &job->saves.attempt->transfer;
    if (transfer->finished.count < job->cluster->setup.shards &&
        transfer_tracker_check_stall(transfer, job))
        return true;
    *active = true;
    if (transfer->failure.code != CODE_OK) {
        *status = transfer->failure;
        return false;
    }
    return start_commit(job, status);
}

static void report_success(struct job *job, const Wire__Checkpoint *checkpoint)
{
    log_line(&job->cluster->setup.log, LOG_INFO,
             "job '%s': step %" PRIu64 " is saved as checkpoint %" PRIu64 ", in %s", job->name,
             checkpoint->step, checkpoint->id, checkpoint->location);
    if (job->saves.failure.code != CODE_OK)
        job_warn(job, "saving works again: step %" PRIu64 " is checkpoint %" PRIu64,
                 checkpoint->step, checkpoint->id);
    if (*checkpoint->notice)
        job_warn(job, "%s", checkpoint->notice);
    if (checkpoint->nonfinite)
        job_warn(job,
                 "checkpoint %" PRIu64
                 " holds values that are not finite; the last ones that do not are kept, and "
                 "`stepwell checkpoint restore --checkpoint ID` goes back to one",
                 checkpoint->id);
}

static void on_success(struct job *job)
{
    struct saves *saves = &job->saves;
    struct save_attempt *attempt = saves->attempt;
    const Wire__Record *snapshot = snapshot_of(attempt);
    saves_set_checkpoint(job, attempt->committed);
    attempt->committed = NULL;
    /* The manifest is durable, so an error at the end of the request is from what followed it. */
    if (attempt->request->status.code != CODE_OK)
        cluster_report(job->cluster, job->name, "retention failed: %s",
                       attempt->request->status.message);
    report_success(job, saves_checkpoint(saves));

    residency_make_persistent(job);
    metadata_note_checkpoint(job, attempt->checkpoint_id, snapshot->lineage->writer);
    bool is_complete = !attempt->lacks_edit && !attempt->lacks_progress;
    saves->saved_state = is_complete ? outcome_round_id(snapshot->last) : (struct round_id){0};
    saves->is_parked = attempt->is_parked;
    saves->backoff = (struct backoff){0};
    saves->failure.code = CODE_OK;
    parking_on_save(job, is_complete && attempt->is_parked);
    save_callers_on_success(job, saves_checkpoint(saves));
    free_attempt(job);
}

/* Takes the storage's answer to a claim, a commit or an abandonment. */
static bool poll_storage(struct job *job, bool *active, struct status *status)
{
    struct save_attempt *attempt = job->saves.attempt;
    const Wire__Frame *frame = link_peek(attempt->request);
    if (!frame && !link_at_eof(attempt->request))
        return true;
    *active = true;
    if (attempt->phase == SAVE_ABANDONING) {
        free_attempt(job);
    } else if (!frame && attempt->committed) {
        on_success(job);
    } else if (!frame || frame->body_case != WIRE__FRAME__BODY_CHECKPOINT) {
        return link_fail(attempt->request, status);
    } else if (attempt->phase == SAVE_COMMITTING) {
        /* The storage may send the Checkpoint a second time, with a notice from retention. */
        message_free(attempt->committed);
        attempt->committed = link_take(attempt->request);
    } else {
        start_writing(job, frame->checkpoint->id);
    }
    return true;
}

static bool poll_attempt(struct job *job, bool *active, struct status *status)
{
    const struct save_attempt *attempt = job->saves.attempt;
    if (needs_snapshot(attempt) && attempt->pin.failure.code != CODE_OK) {
        *status = attempt->pin.failure;
        return false;
    }
    if (attempt->phase == SAVE_PINNING)
        return poll_pinning(job, active, status);
    if (attempt->phase == SAVE_WRITING)
        return poll_writing(job, active, status);
    return poll_storage(job, active, status);
}

/* The log gets every failure. Status and the trainers get the first, second, fourth and so on. */
static void count_failure(struct job *job, const struct status *failure)
{
    struct saves *saves = &job->saves;
    saves->failed_count++;
    saves->failure = *failure;
    backoff_fail(&saves->backoff, job->cluster->now_ms);
    bool is_power_of_two = (saves->backoff.failures & (saves->backoff.failures - 1)) == 0;
    if (is_power_of_two)
        job_warn(job, "%s", failure->message);
    else
        log_line(&job->cluster->setup.log, LOG_WARNING, "job '%s': %s", job->name,
                 failure->message);
    parking_on_failed_save(job, failure);
}

/* There is no attempt if there was no memory to begin one. */
static void on_failure(struct job *job, const struct status *cause)
{
    struct saves *saves = &job->saves;
    struct save_attempt *attempt = saves->attempt;
    /* Callers take UNAVAILABLE as a reason to ask again, which helps after a lost shard but not
     * with a broken disk. */
    bool has_lost_snapshot = attempt && attempt->pin.failure.code != CODE_OK;
    bool is_outage = cause->code == CODE_UNAVAILABLE && !has_lost_snapshot;
    struct status failure;
    status_set(&failure, is_outage ? CODE_PRECONDITION : cause->code,
               "the checkpoint was not saved: %s", cause->message);

    if (attempt && attempt->no_copy && !saves->must_pause) {
        job_warn(job, "training will pause for each checkpoint: %s", cause->message);
        saves->must_pause = true;
        save_callers_retry(job);
    } else if (has_lost_snapshot) {
        cluster_report(job->cluster, job->name, "%s", failure.message);
        save_callers_on_failure(job, &failure, true);
    } else {
        count_failure(job, &failure);
        if (!attempt)
            save_callers_serve(job, true);
        save_callers_on_failure(job, &failure, false);
    }
    save_schedule_owe(job);

    /* A commit that has timed out may yet leave a manifest, which must keep its files. Whatever is
     * not abandoned here is cleared by the next save. */
    bool has_files = attempt && attempt->phase != SAVE_PINNING && attempt->phase != SAVE_CLAIMING;
    if (has_files && cause->code != CODE_DEADLINE) {
        snapshot_pin_release(&attempt->pin);
        Wire__StorageRequest request = storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_ABANDON,
                                                          job->name, attempt->checkpoint_id);
        if (ask_storage(job, request, SAVE_ABANDONING, &failure))
            return;
    }
    free_attempt(job);
}

bool saves_poll(struct job *job)
{
    parking_poll(job);
    save_schedule_note_members(job);
    struct status status;
    bool active = false;
    if (!job->saves.attempt) {
        bool is_asked_for = job->save_callers.count > 0 || job->parking.wants_save;
        uint64_t longest_pause_ms = is_asked_for ? URGENT_BACKOFF_MS : BACKOFF_LONGEST_MS;
        if (!backoff_is_over(&job->saves.backoff, job->cluster->now_ms, longest_pause_ms))
            return false;
        if (!is_asked_for && !save_schedule_poll(job))
            return false;
        if (!begin_attempt(job, is_asked_for, &status)) {
            on_failure(job, &status);
            return true;
        }
        active = true;
    }
    serve_callers(job);
    if (!poll_attempt(job, &active, &status))
        on_failure(job, &status);
    return active;
}

void saves_end(struct job *job, const struct status *reason)
{
    save_callers_end(job, reason);
    parking_cancel_confirmation(job);
    free_attempt(job);
}
