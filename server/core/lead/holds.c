#include "server/core/lead/holds.h"

#include <inttypes.h>

#include "common/text.h"
#include "kernels/record.h"
#include "server/core/lead/job.h"

enum {
    /* A reader that stands still loses its snapshot after this long; sooner if others need the
     * room. */
    STALL_MS = 60000,
    CONTENDED_STALL_MS = 10000,
    /* How long readers that are getting on can put off a checkpoint that is due. */
    DUE_SAVE_PATIENCE_MS = 60000,
    /* How long a reader waits for the latest state, before it shares a checkpoint's. */
    FRESHNESS_MS = 2000,
};

static bool is_save(const struct hold *hold)
{
    return hold->claim >= CLAIM_DUE_SAVE;
}

static uint64_t age_ms(const struct hold *hold)
{
    return hold->job->cluster->now_ms - hold->since_ms;
}

void hold_renew(struct hold *hold)
{
    if (hold->job)
        hold->since_ms = hold->job->cluster->now_ms;
}

void hold_begin(struct hold *hold, struct job *job)
{
    hold->job = job;
    hold_renew(hold);
    LIST_INSERT_HEAD(&job->holds.list, hold, entry);
}

void hold_release(struct hold *hold)
{
    if (hold->job)
        LIST_REMOVE(hold, entry);
    hold->job = NULL;
}

/* A ticket of 0 ends those that are waiting. */
static void fail_ticket(struct job *job, uint64_t ticket, const struct status *reason)
{
    for (struct hold *hold = LIST_FIRST(&job->holds.list), *next; hold; hold = next) {
        next = LIST_NEXT(hold, entry);
        if (hold->ticket == ticket) {
            hold->failure = *reason;
            hold_release(hold);
        }
    }
}

static void announce(const struct job *job, const uint8_t *arrays)
{
    Wire__Snapshots snapshots = WIRE__SNAPSHOTS__INIT;
    snapshots.live = job->holds.live;
    snapshots.kept = job->holds.kept;
    if (arrays)
        snapshots.arrays = (ProtobufCBinaryData){job->model.count, (uint8_t *)arrays};
    cluster_broadcast(job->cluster, job->stamp, &snapshots.base);
}

void holds_fail(struct job *job, bool waiting, const struct status *reason)
{
    if (job->holds.live)
        fail_ticket(job, job->holds.live, reason);
    if (job->holds.kept)
        fail_ticket(job, job->holds.kept, reason);
    if (waiting)
        fail_ticket(job, 0, reason);
}

/* A checkpoint's if there is one, or else any; NULL if the snapshot has no hold. */
static const struct hold *chief_of(const struct job *job, uint64_t ticket)
{
    const struct hold *chief = NULL;
    const struct hold *hold;
    LIST_FOREACH (hold, &job->holds.list, entry)
        if (ticket && hold->ticket == ticket && (!chief || is_save(hold)))
            chief = hold;
    return chief;
}

static void displace(struct job *job, uint64_t ticket)
{
    struct status reason;
    status_set(&reason, CODE_ABORTED,
               "training moved on, and the one snapshot that the job keeps was needed for another "
               "step; read again");
    fail_ticket(job, ticket, &reason);
}

void holds_make_way(struct job *job)
{
    struct holds *holds = &job->holds;
    if (!holds->live)
        return;
    const struct hold *chief = chief_of(job, holds->live);
    if (chief && chief_of(job, holds->kept))
        displace(job, is_save(chief) ? holds->kept : holds->live);
    uint8_t arrays[MAX_TENSORS] = {0};
    const struct hold *hold;
    LIST_FOREACH (hold, &holds->list, entry) {
        if (hold->ticket != holds->live)
            continue;
        holds->kept = holds->live;
        for (size_t i = 0; i < job->model.count; i++)
            if (!hold->only || *hold->only == i)
                arrays[i] |= hold->arrays & job->tallies.arrays[i];
    }
    holds->live = 0;
    announce(job, arrays);
}

static void grant(struct hold *hold, uint64_t ticket, const Wire__Record *record)
{
    hold->ticket = ticket;
    hold->record = message_clone(&record->base);
    hold_renew(hold);
    if (!hold->record) {
        status_set_memory(&hold->failure);
        hold_release(hold);
    }
}

static void grant_live(struct job *job, struct hold *hold)
{
    if (!job->holds.live) {
        job->holds.live = cluster_draw(job->cluster);
        announce(job, NULL);
    }
    Wire__Record record = job_record(job);
    grant(hold, job->holds.live, &record);
}

/* Whether nothing but the room for a copy could keep it waiting. */
static bool is_due(const struct hold *hold)
{
    return !hold->ticket && !hold->deferred && job_is_readable(hold->job) &&
           hold->job->stamp.step >= hold->min_step;
}

static bool try_granting(struct job *job, struct hold *hold)
{
    const struct hold *keeper = chief_of(job, job->holds.kept);
    if (keeper && hold->claim == CLAIM_DUE_SAVE && age_ms(hold) >= DUE_SAVE_PATIENCE_MS)
        hold->claim = CLAIM_SAVE;
    if (!keeper || job->member_count == 0 || hold->claim == CLAIM_MEMBER ||
        hold->claim == CLAIM_SAVE)
        grant_live(job, hold);
    else if (is_save(keeper) && age_ms(hold) >= FRESHNESS_MS &&
             message_record(keeper->record)->step >= hold->min_step)
        grant(hold, keeper->ticket, message_record(keeper->record));
    else
        return false;
    return true;
}

static void expire(struct job *job, bool contended)
{
    for (struct hold *hold = LIST_FIRST(&job->holds.list), *next; hold; hold = next) {
        next = LIST_NEXT(hold, entry);
        int limit_ms = contended && hold->ticket == job->holds.kept ? CONTENDED_STALL_MS : STALL_MS;
        if (!hold->ticket || is_save(hold) || age_ms(hold) < (uint64_t)limit_ms)
            continue;
        status_set(&hold->failure, CODE_ABORTED,
                   "the read stood still for %d s, so its snapshot was ended; read again",
                   limit_ms / 1000);
        hold_release(hold);
    }
}

static bool free_unheld(struct job *job)
{
    struct holds *holds = &job->holds;
    uint64_t live = chief_of(job, holds->live) ? holds->live : 0;
    uint64_t kept = chief_of(job, holds->kept) ? holds->kept : 0;
    if (live == holds->live && kept == holds->kept)
        return false;
    holds->live = live;
    holds->kept = kept;
    announce(job, NULL);
    return true;
}

bool holds_poll(struct job *job)
{
    bool active = free_unheld(job);
    bool contended = false;
    for (struct hold *hold = LIST_FIRST(&job->holds.list), *next; hold; hold = next) {
        next = LIST_NEXT(hold, entry);
        if (is_due(hold))
            *(try_granting(job, hold) ? &active : &contended) = true;
    }
    expire(job, contended);
    return active;
}

void hold_explain(const struct hold *hold, char text[static WAITING_TEXT_BYTES])
{
    const struct job *job = hold->job;
    const struct hold *keeper = chief_of(job, job->holds.kept);
    uint32_t ranks[MAX_TRAINERS];
    char late[WAITING_TEXT_BYTES];
    job_waiting_for(job, late, ranks);
    if (!*late && !cluster_is_whole(job->cluster))
        cluster_name_away(job->cluster, late, sizeof late);
    if (!job_is_readable(job))
        text_format(text, WAITING_TEXT_BYTES, "the job's weights, which wait for %s",
                    *late ? late : "a trainer");
    else if (job->stamp.step < hold->min_step || !keeper)
        text_format(text, WAITING_TEXT_BYTES,
                    "step %" PRIu64 ": the job is at step %" PRIu64 ", with %u trainer%s",
                    hold->min_step, job->stamp.step, job->member_count,
                    job->member_count == 1 ? "" : "s");
    else
        text_format(text, WAITING_TEXT_BYTES, "%s to finish with step %" PRIu64,
                    is_save(keeper) ? "a checkpoint" : "another reader",
                    message_record(keeper->record)->step);
}
