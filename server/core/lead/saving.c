#include "server/core/lead/saving.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/text.h"
#include "kernels/record.h"
#include "server/core/lead/chore.h"
#include "server/core/lead/job.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    /* A checkpoint that is due gives trainers this long to say their progress, which may follow a
     * validation.
     */
    FIRST_PROGRESS_PATIENCE_MS = 1000,
    PROGRESS_PATIENCE_MS = 600000,
};

/* A call, whose request waits in its link. */
struct saver {
    LIST_ENTRY(saver) entry;
    struct link *link;
    bool served; /* by the save in hand */
};

enum saving_phase {
    SAVING_NUMBERING,
    SAVING_HOLDING,
    SAVING_WRITING,
    SAVING_COMMITTING,
    SAVING_ABANDONING,
};

struct saving {
    enum saving_phase phase;
    uint64_t id;
    bool parked;
    bool outdated; /* the job has taken an edit since the snapshot */
    struct hold hold;
    struct link *errand;
    struct chore chore;
    struct message *receipts[]; /* by shard */
};

static const Wire__Progress *progress_of(const struct saver *saver)
{
    return ((const Wire__SaveCheckpointRequest *)link_peek(saver->link))->progress;
}

bool saves_add_caller(struct job *job, struct link *link, struct status *status)
{
    Wire__SaveCheckpointRequest *request = (Wire__SaveCheckpointRequest *)link->waiting->body;
    if (request->epoch && request->epoch != job->stamp.epoch)
        request->progress = NULL;
    struct saver asking = {.link = link};
    if (!storage_check(&job->cluster->setup.storage, status) ||
        !progress_check(progress_of(&asking), status) || !job_check_readable(job, status))
        return false;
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

/* ---- Ending */

static void answer(struct job *job, bool everyone, const Wire__Checkpoint *checkpoint,
                   const struct status *failure)
{
    for (struct saver *saver = LIST_FIRST(&job->saves.callers), *next; saver; saver = next) {
        next = LIST_NEXT(saver, entry);
        if (!everyone && !saver->served)
            continue;
        if (checkpoint)
            link_send(saver->link, &checkpoint->base, NULL);
        link_close(saver->link, failure);
        LIST_REMOVE(saver, entry);
        job->saves.caller_count--;
        free(saver);
    }
}

static void free_saving(struct job *job)
{
    struct saving *saving = job->saves.current;
    if (!saving)
        return;
    hold_release(&saving->hold);
    message_free(saving->hold.record);
    link_close(saving->errand, NULL);
    for (uint32_t shard = 0; shard < job->cluster->setup.shards; shard++)
        message_free(saving->receipts[shard]);
    free(saving);
    job->saves.current = NULL;
}

void saves_end(struct job *job, const struct status *reason)
{
    answer(job, true, NULL, reason);
    free_saving(job);
}

static bool run_errand(struct job *job, const Wire__Errand *errand, enum saving_phase phase,
                       struct status *status)
{
    struct saving *saving = job->saves.current;
    link_close(saving->errand, NULL);
    saving->errand = storage_run(&job->cluster->setup.storage, errand, status);
    saving->phase = phase;
    return saving->errand != NULL;
}

static void give_up(struct job *job, const struct status *cause)
{
    struct saving *saving = job->saves.current;
    struct status failure;
    /* Callers take UNAVAILABLE as a reason to ask again, which mends a lost shard but not a disk.
     */
    bool interrupted = saving && saving->hold.failure.code != CODE_OK;
    status_set(&failure,
               cause->code == CODE_UNAVAILABLE && !interrupted ? CODE_PRECONDITION : cause->code,
               "the checkpoint was not saved: %s", cause->message);
    cluster_report(job->cluster, job->name, "%s", failure.message);
    answer(job, !saving, NULL, &failure);
    if (job->saves.parking && (!saving || saving->parked) && !interrupted && job_is_readable(job)) {
        status_set(&job->cluster->unsaved, failure.code, "job '%s': %s", job->name,
                   failure.message);
        job->saves.unsavable = true;
    }
    /* A commit that failed may yet have left a manifest, which must keep its files. */
    if (saving && saving->phase == SAVING_WRITING) {
        hold_release(&saving->hold);
        Wire__Errand errand = errand_of(WIRE__ERRAND__KIND__KIND_ABANDON, job->name, saving->id);
        if (run_errand(job, &errand, SAVING_ABANDONING, &failure))
            return;
    }
    free_saving(job);
}

/* ---- Beginning */

void saves_reset(struct job *job)
{
    job->saves.step = job->stamp.step;
    job->saves.time_ms = job->cluster->now_ms;
    job->saves.due_ms = 0;
    job->saves.superseded = job->saves.was_periodic = false;
}

void saves_note_edit(struct job *job)
{
    struct saves *saves = &job->saves;
    saves->saved = (struct stamp){0};
    saves->edits_until = job->stamp.step + 2;
    if (saves->current && saves->current->hold.record)
        saves->current->outdated = true;
    bool has_snapshot = !saves->current || saves->current->outdated;
    saves->superseded |= saves->was_periodic && saves->step == job->stamp.step && has_snapshot;
}

bool saves_park(struct job *job)
{
    struct saves *saves = &job->saves;
    bool saved = stamp_equal(saves->saved, outcome_stamp(&job->last)) &&
                 (saves->parked || job->member_count == 0);
    bool done = (saved || saves->unsavable) && !saves->current;
    saves->parking = !saved && !saves->unsavable;
    saves->unsavable &= !done;
    return done;
}

bool saves_is_committing(const struct job *job)
{
    return job->saves.current && job->saves.current->phase == SAVING_COMMITTING;
}

static bool has_fallen_due(const struct job *job)
{
    const struct lead_setup *setup = &job->cluster->setup;
    const struct saves *saves = &job->saves;
    uint64_t steps = setup->save_every_steps;
    if (!job_is_readable(job))
        return false;
    if (saves->superseded || job->stamp.step == saves->step)
        return saves->superseded && (steps || setup->save_every_ms);
    return (steps && job->stamp.step / steps != saves->step / steps) ||
           (setup->save_every_ms && job->cluster->now_ms - saves->time_ms >= setup->save_every_ms);
}

/* Trainers say their progress after a step, and may edit weights then, as a clamp or a moving
 * average does. So its checkpoint waits for that, at the longest until the next step is planned. */
static bool is_time(struct job *job)
{
    uint64_t now_ms = job->cluster->now_ms;
    if (!has_fallen_due(job))
        return false;
    if (!job->saves.due_ms)
        job->saves.due_ms = now_ms;
    const Wire__Ready *plan = ballot_plan(&job->ballot);
    if ((plan && plan->goal == WIRE__GOAL__GOAL_STEP) || job->member_count == 0)
        return true;
    bool expects_edits = job->stamp.step < job->saves.edits_until;
    uint64_t patience_ms =
        job->progress || expects_edits ? PROGRESS_PATIENCE_MS : FIRST_PROGRESS_PATIENCE_MS;
    if (now_ms - job->saves.due_ms >= patience_ms)
        return true;
    return !expects_edits && job->progress && job_progress(job)->step == job->stamp.step &&
           job->progress_rank == roster_lowest(job)->rank;
}

static bool begin(struct job *job, enum claim claim, struct status *status)
{
    saves_reset(job);
    job->saves.was_periodic = claim == CLAIM_DUE_SAVE;
    struct saving *saving =
        calloc(1, sizeof *saving + job->cluster->setup.shards * sizeof(struct message *));
    if (!saving)
        return fail_memory(status);
    job->saves.current = saving;
    saving->parked = job->saves.parking;
    saving->hold = (struct hold){.claim = claim, .arrays = ARRAYS_WEIGHTS | ARRAYS_MOMENTS};
    hold_begin(&saving->hold, job);
    Wire__Errand errand = errand_of(WIRE__ERRAND__KIND__KIND_BEGIN, job->name, job->saves.last_id);
    return run_errand(job, &errand, SAVING_NUMBERING, status);
}

/* The save in hand will do for a caller unless the job has moved on since its snapshot. */
static void serve_callers(struct job *job)
{
    struct saving *saving = job->saves.current;
    const struct message *record = saving->hold.record;
    if (saving->phase > SAVING_COMMITTING || saving->outdated ||
        (record &&
         !stamp_equal(outcome_stamp(message_record(record)->last), outcome_stamp(&job->last))))
        return;
    if (job->saves.parking)
        saving->hold.claim = CLAIM_SAVE;
    struct saver *saver;
    LIST_FOREACH (saver, &job->saves.callers, entry) {
        saver->served |= saving->phase < SAVING_COMMITTING || !progress_of(saver);
        saving->hold.claim = CLAIM_SAVE;
    }
}

/* ---- Writing and committing */

static void order_writing(struct job *job)
{
    struct saving *saving = job->saves.current;
    Wire__Save save = WIRE__SAVE__INIT;
    save.record = (Wire__Record *)saving->hold.record->body;
    chore_begin(&saving->chore, job->cluster, save.record);
    save.id = saving->chore.id;
    save.ticket = saving->hold.ticket;
    save.checkpoint = saving->id;
    cluster_broadcast(job->cluster, job->stamp, &save.base);
    saving->phase = SAVING_WRITING;
}

void saves_hear(struct job *job, uint32_t shard, const struct message *message)
{
    struct saving *saving = job->saves.current;
    const Wire__Headway *headway = message_frame(message)->headway;
    if (!saving || !chore_hear(&saving->chore, job->cluster, shard, headway) || headway->error)
        return;
    saving->receipts[shard] = headway->receipt ? message_clone(&headway->receipt->base) : NULL;
    if (!saving->receipts[shard])
        status_set_memory(&saving->chore.failure);
}

/* The earliest caller's, or else the trainers' latest. Metrics hold only for their own step. */
static Wire__Progress choose_progress(const struct job *job, const Wire__Record *record)
{
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.step = progress.batches = record->step;
    if (record->progress)
        progress = *record->progress;
    if (progress.step != record->step)
        progress.n_metrics = 0;
    const struct saver *saver;
    LIST_FOREACH (saver, &job->saves.callers, entry) {
        if (saver->served && progress_of(saver) &&
            (!progress_of(saver)->step || progress_of(saver)->step == record->step)) {
            progress = *progress_of(saver);
            progress.step = record->step;
        }
    }
    return progress;
}

static bool commit(struct job *job, struct status *status)
{
    struct saving *saving = job->saves.current;
    Wire__Record record = *message_record(saving->hold.record);
    Wire__Progress progress = choose_progress(job, &record);
    record.progress = &progress;
    /* A later checkpoint of a parked state must not hide that from members who are yet to return.
     */
    saving->parked |=
        job->saves.parked && stamp_equal(job->saves.saved, outcome_stamp(record.last));
    record.parked = saving->parked;
    Wire__Receipt *receipts[MAX_SHARDS];
    Wire__Errand errand = errand_of(WIRE__ERRAND__KIND__KIND_COMMIT, job->name, saving->id);
    errand.record = &record;
    for (errand.receipts = receipts; errand.n_receipts < job->cluster->setup.shards;
         errand.n_receipts++)
        receipts[errand.n_receipts] = (Wire__Receipt *)saving->receipts[errand.n_receipts]->body;
    hold_release(&saving->hold);
    return run_errand(job, &errand, SAVING_COMMITTING, status);
}

static void finish(struct job *job)
{
    message_free(job->checkpoint);
    job->checkpoint = link_take(job->saves.current->errand);
    job->lasting = true;
    job->saves.saved = outcome_stamp(message_record(job->saves.current->hold.record)->last);
    job->saves.parked = job->saves.current->parked;
    if (job->saves.current->outdated)
        job->saves.saved = (struct stamp){0};
    else
        job->saves.parking &= !job->saves.parked;
    const Wire__Checkpoint *checkpoint = message_frame(job->checkpoint)->checkpoint;
    log_line(&job->cluster->setup.log, LOG_INFO,
             "job '%s': step %" PRIu64 " is saved as checkpoint %" PRIu64 ", in %s", job->name,
             checkpoint->step, checkpoint->id, checkpoint->location);
    answer(job, false, checkpoint, NULL);
    free_saving(job);
}

static bool hear_storage(struct job *job, bool *active, struct status *status)
{
    struct saving *saving = job->saves.current;
    const Wire__Frame *frame = link_peek(saving->errand);
    if (!frame && !link_drained(saving->errand))
        return true;
    *active = true;
    if (saving->phase == SAVING_ABANDONING) {
        free_saving(job);
    } else if (!frame || frame->body_case != WIRE__FRAME__BODY_CHECKPOINT) {
        return link_fail(saving->errand, status);
    } else if (saving->phase == SAVING_COMMITTING) {
        finish(job);
    } else {
        job->saves.last_id = saving->id = frame->checkpoint->id;
        saving->phase = SAVING_HOLDING;
    }
    return true;
}

static bool advance(struct job *job, bool *active, struct status *status)
{
    struct saving *saving = job->saves.current;
    struct chore *chore = &saving->chore;
    if (saving->phase < SAVING_COMMITTING && saving->hold.failure.code != CODE_OK) {
        *status = saving->hold.failure;
        return false;
    }
    if (saving->phase == SAVING_HOLDING && saving->hold.record) {
        order_writing(job);
        *active = true;
    }
    if (saving->phase != SAVING_WRITING)
        return saving->phase == SAVING_HOLDING || hear_storage(job, active, status);
    /* Even after a failure the others are waited for, so that nothing is written once it is cleared
     * away. */
    if (chore->finished.count < job->cluster->setup.shards &&
        chore_check_stall(chore, job->cluster))
        return true;
    *active = true;
    *status = chore->failure;
    return chore->failure.code == CODE_OK && commit(job, status);
}

bool saves_poll(struct job *job)
{
    struct saves *saves = &job->saves;
    saves->parking &= job->cluster->retiring > 0 && job_is_readable(job);
    bool asked = saves->caller_count > 0 || saves->parking;
    if (!saves->current && !asked && !is_time(job))
        return false;
    struct status status;
    bool active = !saves->current;
    bool ok = saves->current || begin(job, asked ? CLAIM_SAVE : CLAIM_DUE_SAVE, &status);
    if (saves->current)
        serve_callers(job);
    if (!ok || (saves->current && !advance(job, &active, &status)))
        give_up(job, &status);
    return active;
}

void saves_describe(const struct job *job, char *text, size_t size)
{
    const struct saving *saving = job->saves.current;
    if (!saving || saving->phase == SAVING_ABANDONING)
        return;
    char late[WAITING_TEXT_BYTES] = "the checkpoint storage";
    if (saving->phase == SAVING_HOLDING && saving->hold.job)
        hold_explain(&saving->hold, late);
    text_append(text, size, "%ssaving a checkpoint", *text ? "; " : "");
    if (saving->phase == SAVING_WRITING)
        chore_describe(&saving->chore, job->cluster, text, size);
    else
        text_append(text, size, ", waiting for %s", late);
}
