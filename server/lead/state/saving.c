#include "server/lead/state/saving.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/model/record.h"
#include "server/lead/job/job.h"
#include "server/lead/state/transfer_tracker.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    ATTEMPTS_FOR_A_CALLER = 3,
    /* The longest pause between attempts while a caller or a stopping shard waits. */
    URGENT_BACKOFF_MS = 1000,
    /* A stop waits this long for the storage to confirm that a checkpoint is still there. */
    CONFIRMATION_MS = 5000,
};

/* A SaveCheckpoint call, whose request waits in its link, or the call of a restore. */
struct saver {
    LIST_ENTRY(saver) entry;
    struct link *link;
    bool served; /* by the save in hand */
    unsigned failures;
    bool is_restore;
    Wire__RestoreResponse restored;
};

enum saving_phase {
    SAVING_HOLDING,
    SAVING_NUMBERING,
    SAVING_WRITING,
    SAVING_COMMITTING,
    SAVING_ABANDONING,
};

struct saving {
    enum saving_phase phase;
    uint64_t id;
    bool is_periodic; /* nobody has asked for it */
    bool parked;
    bool outdated;       /* the job has taken an edit since the snapshot */
    bool lacks_progress; /* the trainers have set one since the snapshot */
    bool no_copy;        /* as in TransferProgress */
    struct snapshot_pin pin;
    struct link *request;
    struct message *committed; /* a Frame with the Checkpoint, once that is durable */
    struct transfer_tracker transfer;
    struct message *receipts[]; /* by shard */
};

static const Wire__Progress *progress_of(const struct saver *saver)
{
    const Wire__SaveCheckpointRequest *request = link_peek(saver->link);
    return saver->is_restore ? NULL : request->progress;
}

static bool add_saver(struct job *job, struct saver asking, struct status *status)
{
    if (job->saves.caller_count == MAX_TRAINERS)
        return fail(status, CODE_EXHAUSTED,
                    "%u calls are waiting for a checkpoint already; try again", MAX_TRAINERS);
    struct saver *saver = malloc(sizeof *saver);
    if (!saver)
        return fail_memory(status);
    *saver = asking;
    LIST_INSERT_HEAD(&job->saves.callers, saver, entry);
    job->saves.caller_count++;
    return true;
}

bool saves_add_caller(struct job *job, struct link *link, struct status *status)
{
    Wire__SaveCheckpointRequest *request = (Wire__SaveCheckpointRequest *)link->waiting->body;
    if (request->epoch && request->epoch != job->round_id.epoch)
        request->progress = NULL;
    struct saver asking = {.link = link};
    return storage_check(&job->cluster->setup.storage, status) &&
           progress_check(progress_of(&asking), status) && job_check_readable(job, status) &&
           add_saver(job, asking, status);
}

bool saves_add_restorer(struct job *job, struct link *link, uint64_t checkpoint)
{
    struct saver asking = {
        .link = link, .is_restore = true, .restored = WIRE__RESTORE_RESPONSE__INIT};
    asking.restored.job = job->name;
    asking.restored.step = job->round_id.step;
    asking.restored.checkpoint = checkpoint;
    struct status ignored;
    return job->schedule.owed && add_saver(job, asking, &ignored);
}

/* ---- What the rest of the lead tells it, and asks */

bool saves_is_current(const struct job *job)
{
    return round_id_equal(job->saves.saved, outcome_round_id(&job->last));
}

void saves_note_reload(struct job *job, bool parked)
{
    job->saves.saved = outcome_round_id(&job->last);
    job->saves.parked = parked;
    job->saves.backoff = (struct backoff){0};
    job->saves.failure.code = CODE_OK;
}

void saves_note_edit(struct job *job)
{
    struct saves *saves = &job->saves;
    struct save_schedule *schedule = &job->schedule;
    saves->saved = (struct round_id){0};
    schedule->edits_until = job->round_id.step + 2;
    if (saves->current && saves->current->pin.record)
        saves->current->outdated = true;
    bool has_snapshot = !saves->current || saves->current->outdated;
    schedule->owed |=
        schedule->was_periodic && schedule->step == job->round_id.step && has_snapshot;
}

void saves_note_progress(struct job *job)
{
    struct saving *saving = job->saves.current;
    job->saves.saved = (struct round_id){0};
    if (saving && saving->pin.record)
        saving->lacks_progress = true;
}

void saves_note_deletion(struct job *job, uint64_t id)
{
    if (!job->checkpoint || message_frame(job->checkpoint)->checkpoint->id != id)
        return;
    message_free(job->checkpoint);
    job->checkpoint = NULL;
    job->saves.saved = (struct round_id){0};
    /* The next save is the periodic one or that of a stop, not one that at once undoes the
     * deletion. */
    job->schedule.time_ms = job->cluster->now_ms;
    job->schedule.had_trainers = false;
}

void saves_note_damage(struct job *job, uint64_t id)
{
    if (!job->has_weights || !job->checkpoint ||
        message_frame(job->checkpoint)->checkpoint->id != id)
        return;
    job_warn(job, "checkpoint %" PRIu64 " is damaged or gone, so the job is saved again", id);
    job->saves.saved = (struct round_id){0};
    job->schedule.owed = true;
}

/* The shards are about to drop the only other copy of the state, so the lead opens its checkpoint
 * once more. A storage that fails or is slow is trusted to have it. Returns false until the
 * lead knows or has given up. */
static bool confirm_checkpoint(struct job *job)
{
    struct saves *saves = &job->saves;
    uint64_t now_ms = job->cluster->now_ms;
    if (!job->checkpoint)
        return true;
    uint64_t id = message_frame(job->checkpoint)->checkpoint->id;
    if (!saves->confirmation) {
        struct status ignored;
        Wire__StorageRequest request =
            request_of(WIRE__STORAGE_REQUEST__KIND__KIND_OPEN, job->name, id);
        request.checks_files = true;
        saves->confirmation = storage_run(&job->cluster->setup.storage, &request, &ignored);
        saves->confirmation_began_ms = now_ms;
        return !saves->confirmation;
    }
    while (link_peek(saves->confirmation))
        link_skip(saves->confirmation);
    bool answered = link_drained(saves->confirmation);
    if (!answered && now_ms - saves->confirmation_began_ms < CONFIRMATION_MS)
        return false;
    enum code code = answered ? saves->confirmation->status.code : CODE_OK;
    if (code == CODE_NOT_FOUND || code == CODE_DATA_LOSS)
        saves_note_damage(job, id);
    return true;
}

static void end_confirmation(struct saves *saves)
{
    link_close(saves->confirmation, NULL);
    saves->confirmation = NULL;
}

bool saves_park(struct job *job)
{
    struct saves *saves = &job->saves;
    bool saved = saves_is_current(job) && (saves->parked || job->member_count == 0);
    if (saved && !saves->is_fresh && !confirm_checkpoint(job))
        return false;
    end_confirmation(saves);
    saved &= saves_is_current(job);
    bool done = (saved || saves->unsavable) && !saves->current;
    saves->parking = !saved && !saves->unsavable;
    saves->unsavable &= !done;
    return done;
}

bool saves_pause_job(const struct job *job)
{
    const struct saving *saving = job->saves.current;
    return job->saves.must_pause && saving && saving->pin.job && saving->pin.ticket &&
           saving->pin.ticket == job->pins.live;
}

bool saves_is_finishing(const struct job *job)
{
    return job->member_count == 0 && job_is_readable(job) &&
           (job->saves.current || schedule_is_due(job));
}

void saves_hurry(struct job *job)
{
    job->saves.backoff.failed_ms = job->cluster->now_ms - BACKOFF_LONGEST_MS;
}

bool saves_is_committing(const struct job *job)
{
    return job->saves.current && job->saves.current->phase == SAVING_COMMITTING;
}

/* ---- Ending */

/* With either a checkpoint or a failure. A restore stands even if its save has failed. */
static void answer(struct job *job, struct saver *saver, const Wire__Checkpoint *checkpoint,
                   const struct status *failure)
{
    char cause[STATUS_MESSAGE_BYTES];
    if (saver->is_restore) {
        text_escape(cause, sizeof cause, failure ? failure->message : "");
        saver->restored.save_failure = cause;
        link_send(saver->link, &saver->restored.base, NULL);
    } else if (checkpoint) {
        link_send(saver->link, &checkpoint->base, NULL);
    }
    link_close(saver->link, saver->is_restore ? NULL : failure);
    LIST_REMOVE(saver, entry);
    job->saves.caller_count--;
    free(saver);
}

static void free_saving(struct job *job)
{
    struct saving *saving = job->saves.current;
    if (!saving)
        return;
    snapshot_pin_release(&saving->pin);
    message_free(saving->pin.record);
    link_close(saving->request, NULL);
    message_free(saving->committed);
    for (uint32_t shard = 0; shard < job->cluster->setup.shards; shard++)
        message_free(saving->receipts[shard]);
    free(saving);
    job->saves.current = NULL;
}

void saves_end(struct job *job, const struct status *reason)
{
    for (struct saver *saver = LIST_FIRST(&job->saves.callers), *next; saver; saver = next) {
        next = LIST_NEXT(saver, entry);
        answer(job, saver, NULL, reason);
    }
    end_confirmation(&job->saves);
    free_saving(job);
}

static Wire__StorageRequest request_for(const struct job *job, Wire__StorageRequest__Kind kind,
                                        uint64_t id)
{
    Wire__StorageRequest request = request_of(kind, job->name, id);
    request.writer = message_record(job->saves.current->pin.record)->lineage->writer;
    return request;
}

static bool run_request(struct job *job, const Wire__StorageRequest *request,
                        enum saving_phase phase, struct status *status)
{
    struct saving *saving = job->saves.current;
    link_close(saving->request, NULL);
    saving->request = storage_run(&job->cluster->setup.storage, request, status);
    saving->phase = phase;
    return saving->request != NULL;
}

/* The log has every attempt. Status and trainers hear of the first, second, fourth and so on. */
static void count_failure(struct job *job, const struct status *failure)
{
    struct saves *saves = &job->saves;
    struct cluster *cluster = job->cluster;
    saves->failed_count++;
    saves->failure = *failure;
    backoff_fail(&saves->backoff, cluster->now_ms);
    if (saves->backoff.failures & (saves->backoff.failures - 1))
        log_line(&cluster->setup.log, LOG_WARNING, "job '%s': %s", job->name, failure->message);
    else
        job_warn(job, "%s", failure->message);
    if (saves->parking && cluster->now_ms >= cluster->stop_by_ms && job_is_readable(job)) {
        status_set(&cluster->unsaved, failure->code, "job '%s': %s", job->name, failure->message);
        saves->unsavable = true;
    }
}

static void end_attempt(struct job *job, const struct status *cause)
{
    struct saves *saves = &job->saves;
    struct saving *saving = saves->current;
    bool interrupted = saving && saving->pin.failure.code != CODE_OK;
    bool will_pause = saving && saving->no_copy && !saves->must_pause;
    /* Callers take UNAVAILABLE as a reason to ask again, which mends a lost shard but not a disk.
     */
    struct status failure;
    status_set(&failure,
               cause->code == CODE_UNAVAILABLE && !interrupted ? CODE_PRECONDITION : cause->code,
               "the checkpoint was not saved: %s", cause->message);
    if (will_pause)
        job_warn(job, "training will pause for each checkpoint: %s", cause->message);
    else if (interrupted)
        cluster_report(job->cluster, job->name, "%s", failure.message);
    else
        count_failure(job, &failure);
    saves->must_pause |= will_pause;
    job->schedule.owed = true;
    for (struct saver *saver = LIST_FIRST(&saves->callers), *next; saver; saver = next) {
        next = LIST_NEXT(saver, entry);
        bool concerned = !will_pause && (saver->served || !saving);
        saver->served = false;
        if (concerned && (interrupted || ++saver->failures == ATTEMPTS_FOR_A_CALLER))
            answer(job, saver, NULL, &failure);
    }
    /* A commit that has not ended may yet leave a manifest, which must keep its files. What is not
     * abandoned here is cleared by the next save. */
    if (saving && saving->phase >= SAVING_WRITING && cause->code != CODE_DEADLINE) {
        snapshot_pin_release(&saving->pin);
        Wire__StorageRequest request =
            request_for(job, WIRE__STORAGE_REQUEST__KIND__KIND_ABANDON, saving->id);
        if (run_request(job, &request, SAVING_ABANDONING, &failure))
            return;
    }
    free_saving(job);
}

/* ---- Beginning */

static bool begin(struct job *job, enum claim claim, struct status *status)
{
    struct saving *saving =
        calloc(1, sizeof *saving + job->cluster->setup.shards * sizeof(struct message *));
    if (!saving)
        return fail_memory(status);
    job->saves.current = saving;
    saving->is_periodic = claim == PIN_PRIORITY_DUE_SAVE;
    saving->parked = job->saves.parking;
    saving->pin = (struct snapshot_pin){.claim = claim, .arrays = ARRAYS_WEIGHTS | ARRAYS_MOMENTS};
    snapshot_pin_begin(&saving->pin, job);
    return true;
}

/* The snapshot comes first, since it decides the writer and the step. A periodic save that a reader
 * has kept waiting still takes its snapshot only at a moment that the schedule allows. */
static bool hold_and_claim(struct job *job, bool *active, struct status *status)
{
    struct saving *saving = job->saves.current;
    if (saving->is_periodic && job_is_readable(job) && !schedule_is_due(job)) {
        free_saving(job); /* the job has gone back to a checkpoint meanwhile */
        return true;
    }
    saving->pin.deferred = saving->is_periodic && !schedule_poll(job);
    *active |= snapshot_pins_poll(job);
    saving->pin.deferred = true;
    if (!saving->pin.record)
        return true;
    schedule_restart(job);
    job->schedule.was_periodic = saving->is_periodic;
    const Wire__Record *record = message_record(saving->pin.record);
    if (record->lineage->writer == job->lineage.wire.writer)
        job->saves.line_step = record->step;
    Wire__StorageRequest request =
        request_for(job, WIRE__STORAGE_REQUEST__KIND__KIND_BEGIN, job->saves.last_id);
    request.step = record->step;
    request.needs_room = job->saves.failure.code == CODE_EXHAUSTED;
    return run_request(job, &request, SAVING_NUMBERING, status);
}

/* The save in hand will do for a caller unless the job has moved on since its snapshot. */
static void serve_callers(struct job *job)
{
    struct saving *saving = job->saves.current;
    const struct message *record = saving->pin.record;
    if (saving->phase > SAVING_COMMITTING || saving->outdated ||
        (record && !round_id_equal(outcome_round_id(message_record(record)->last),
                                   outcome_round_id(&job->last))))
        return;
    if (job->saves.parking || job->saves.caller_count > 0) {
        saving->pin.claim = PIN_PRIORITY_SAVE;
        saving->is_periodic = false;
    }
    struct saver *saver;
    LIST_FOREACH (saver, &job->saves.callers, entry)
        saver->served |= saving->phase < SAVING_COMMITTING || !progress_of(saver);
}

/* ---- Writing and committing */

static void order_writing(struct job *job)
{
    struct saving *saving = job->saves.current;
    Wire__Save save = WIRE__SAVE__INIT;
    save.record = (Wire__Record *)saving->pin.record->body;
    transfer_tracker_begin(&saving->transfer, job->cluster, save.record);
    save.id = saving->transfer.id;
    save.ticket = saving->pin.ticket;
    save.checkpoint = saving->id;
    cluster_broadcast(job->cluster, job->round_id, &save.base);
    saving->phase = SAVING_WRITING;
}

void saves_on(struct job *job, uint32_t shard, const struct message *message)
{
    struct saving *saving = job->saves.current;
    const Wire__TransferProgress *transfer_progress = message_frame(message)->transfer_progress;
    if (!saving || !transfer_tracker_on(&saving->transfer, job->cluster, shard, transfer_progress))
        return;
    saving->no_copy |= transfer_progress->no_copy;
    if (transfer_progress->error)
        return;
    saving->receipts[shard] =
        transfer_progress->receipt ? message_clone(&transfer_progress->receipt->base) : NULL;
    if (!saving->receipts[shard])
        status_set_memory(&saving->transfer.failure);
}

/* The earliest caller's, or else the trainers' latest; false if nobody has said any. Metrics hold
 * only for their own step. */
static bool choose_progress(const struct job *job, const Wire__Record *record,
                            Wire__Progress *progress)
{
    bool said = record->progress != NULL;
    if (said)
        *progress = *record->progress;
    if (said && progress->step != record->step)
        progress->n_metrics = 0;
    const struct saver *saver;
    LIST_FOREACH (saver, &job->saves.callers, entry) {
        const Wire__Progress *given = saver->served ? progress_of(saver) : NULL;
        if (given && (!given->step || given->step == record->step)) {
            *progress = *given;
            progress->step = record->step;
            said = true;
            job->saves.current->lacks_progress = false;
        }
    }
    return said;
}

static bool commit(struct job *job, struct status *status)
{
    struct saving *saving = job->saves.current;
    Wire__Record record = *message_record(saving->pin.record);
    Wire__Progress progress;
    record.progress = choose_progress(job, &record, &progress) ? &progress : NULL;
    /* A later checkpoint of a parked state must not hide that from members who are yet to return.
     */
    saving->parked |=
        job->saves.parked && round_id_equal(job->saves.saved, outcome_round_id(record.last));
    record.parked = saving->parked;
    Wire__Receipt *receipts[MAX_SHARDS];
    Wire__StorageRequest request =
        request_for(job, WIRE__STORAGE_REQUEST__KIND__KIND_COMMIT, saving->id);
    request.record = &record;
    for (request.receipts = receipts; request.n_receipts < job->cluster->setup.shards;
         request.n_receipts++)
        receipts[request.n_receipts] = (Wire__Receipt *)saving->receipts[request.n_receipts]->body;
    snapshot_pin_release(&saving->pin);
    return run_request(job, &request, SAVING_COMMITTING, status);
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

static void finish(struct job *job)
{
    struct saves *saves = &job->saves;
    struct saving *saving = saves->current;
    const Wire__Record *record = message_record(saving->pin.record);
    message_free(job->checkpoint);
    job->checkpoint = saving->committed;
    saving->committed = NULL;
    if (saving->request->status.code != CODE_OK)
        cluster_report(job->cluster, job->name, "retention failed: %s",
                       saving->request->status.message);
    const Wire__Checkpoint *checkpoint = message_frame(job->checkpoint)->checkpoint;
    report_success(job, checkpoint);
    job->persistent = true;
    if (record->lineage->writer == job->lineage.wire.writer)
        lineage_set_parent(&job->lineage, saving->id, record->lineage->writer);
    saves->backoff = (struct backoff){0};
    saves->failure.code = CODE_OK;
    bool is_current = !saving->outdated && !saving->lacks_progress;
    saves->saved = is_current ? outcome_round_id(record->last) : (struct round_id){0};
    saves->parked = saving->parked;
    saves->is_fresh = job->cluster->draining > 0;
    if (is_current)
        saves->parking &= !saves->parked;
    for (struct saver *saver = LIST_FIRST(&saves->callers), *next; saver; saver = next) {
        next = LIST_NEXT(saver, entry);
        if (saver->served)
            answer(job, saver, checkpoint, NULL);
    }
    free_saving(job);
}

static bool on_storage(struct job *job, bool *active, struct status *status)
{
    struct saving *saving = job->saves.current;
    const Wire__Frame *frame = link_peek(saving->request);
    if (!frame && !link_drained(saving->request))
        return true;
    *active = true;
    if (saving->phase == SAVING_ABANDONING) {
        free_saving(job);
    } else if (!frame && saving->committed) {
        finish(job);
    } else if (!frame || frame->body_case != WIRE__FRAME__BODY_CHECKPOINT) {
        return link_fail(saving->request, status);
    } else if (saving->phase == SAVING_COMMITTING) {
        message_free(saving->committed);
        saving->committed = link_take(saving->request);
    } else {
        job->saves.last_id = saving->id = frame->checkpoint->id;
        order_writing(job);
    }
    return true;
}

static bool advance(struct job *job, bool *active, struct status *status)
{
    struct saving *saving = job->saves.current;
    struct transfer_tracker *transfer = &saving->transfer;
    if (saving->phase < SAVING_COMMITTING && saving->pin.failure.code != CODE_OK) {
        *status = saving->pin.failure;
        return false;
    }
    if (saving->phase == SAVING_HOLDING)
        return hold_and_claim(job, active, status);
    if (saving->phase != SAVING_WRITING)
        return on_storage(job, active, status);
    /* Even after a failure the others are waited for, so that nothing is written once it is cleared
     * away. */
    if (transfer->finished.count < job->cluster->setup.shards &&
        transfer_tracker_check_stall(transfer, job->cluster))
        return true;
    *active = true;
    *status = transfer->failure;
    return transfer->failure.code == CODE_OK && commit(job, status);
}

bool saves_poll(struct job *job)
{
    struct saves *saves = &job->saves;
    saves->parking &= job->cluster->draining > 0 && job_is_readable(job);
    if (job->cluster->draining == 0) {
        saves->is_fresh = false;
        end_confirmation(saves);
    }
    bool asked = saves->caller_count > 0 || saves->parking;
    job->schedule.had_trainers |= job->member_count > 0;
    if (!saves->current && (!backoff_is_over(&saves->backoff, job->cluster->now_ms,
                                             asked ? URGENT_BACKOFF_MS : BACKOFF_LONGEST_MS) ||
                            !(asked || schedule_poll(job))))
        return false;
    struct status status;
    bool active = !saves->current;
    bool ok =
        saves->current || begin(job, asked ? PIN_PRIORITY_SAVE : PIN_PRIORITY_DUE_SAVE, &status);
    if (saves->current)
        serve_callers(job);
    if (!ok || (saves->current && !advance(job, &active, &status)))
        end_attempt(job, &status);
    return active;
}

void saves_describe(const struct job *job, char *text, size_t size)
{
    const struct saving *saving = job->saves.current;
    if (!saving || saving->phase == SAVING_ABANDONING)
        return;
    char late[WAITING_TEXT_BYTES] = "the checkpoint storage";
    if (saving->phase == SAVING_HOLDING && saving->pin.job)
        snapshot_pin_explain(&saving->pin, late);
    text_append(text, size, "%ssaving a checkpoint", *text ? "; " : "");
    if (saving->phase == SAVING_WRITING)
        transfer_tracker_describe(&saving->transfer, job->cluster, text, size);
    else
        text_append(text, size, ", waiting for %s", late);
}
