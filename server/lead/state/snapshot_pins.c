#include "server/lead/state/snapshot_pins.h"

#include <inttypes.h>

#include "common/base/text.h"
#include "common/model/record.h"
#include "server/lead/job/job.h"

enum {
    /* A reader that stands still loses its snapshot after this long; sooner if others need the
     * room. */
    STALL_MS = 60000,
    CONTENDED_STALL_MS = 10000,
    /* How long readers that are getting on can put off a checkpoint that is due. */
    DUE_SAVE_TIMEOUT_MS = 60000,
    /* How long a reader waits for the latest state, before it shares a checkpoint's. */
    FRESHNESS_MS = 2000,
};

static bool is_save(const struct snapshot_pin *pin)
{
    return pin->claim >= PIN_PRIORITY_DUE_SAVE;
}

static uint64_t age_ms(const struct snapshot_pin *pin)
{
    return pin->job->cluster->now_ms - pin->since_ms;
}

void snapshot_pin_renew(struct snapshot_pin *pin)
{
    if (pin->job)
        pin->since_ms = pin->job->cluster->now_ms;
}

void snapshot_pin_begin(struct snapshot_pin *pin, struct job *job)
{
    pin->job = job;
    snapshot_pin_renew(pin);
    LIST_INSERT_HEAD(&job->pins.list, pin, entry);
}

void snapshot_pin_release(struct snapshot_pin *pin)
{
    if (pin->job)
        LIST_REMOVE(pin, entry);
    pin->job = NULL;
}

/* A ticket of 0 ends those that are waiting. */
static void fail_ticket(struct job *job, uint64_t ticket, const struct status *reason)
{
    for (struct snapshot_pin *pin = LIST_FIRST(&job->pins.list), *next; pin; pin = next) {
        next = LIST_NEXT(pin, entry);
        if (pin->ticket == ticket) {
            pin->failure = *reason;
            snapshot_pin_release(pin);
        }
    }
}

static void announce(const struct job *job, const uint8_t *arrays)
{
    Wire__Snapshots snapshots = WIRE__SNAPSHOTS__INIT;
    snapshots.live = job->pins.live;
    snapshots.kept = job->pins.kept;
    if (arrays)
        snapshots.arrays = (ProtobufCBinaryData){job->model.count, (uint8_t *)arrays};
    cluster_broadcast(job->cluster, job->round_id, &snapshots.base);
}

void snapshot_pins_fail(struct job *job, bool waiting, const struct status *reason)
{
    if (job->pins.live)
        fail_ticket(job, job->pins.live, reason);
    if (job->pins.kept)
        fail_ticket(job, job->pins.kept, reason);
    if (waiting)
        fail_ticket(job, 0, reason);
}

/* A checkpoint's if there is one, or else any; NULL if the snapshot has no hold. */
static const struct snapshot_pin *chief_of(const struct job *job, uint64_t ticket)
{
    const struct snapshot_pin *chief = NULL;
    const struct snapshot_pin *pin;
    LIST_FOREACH (pin, &job->pins.list, entry)
        if (ticket && pin->ticket == ticket && (!chief || is_save(pin)))
            chief = pin;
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

void snapshot_pins_prepare_change(struct job *job)
{
    struct snapshot_pins *pins = &job->pins;
    if (!pins->live)
        return;
    const struct snapshot_pin *chief = chief_of(job, pins->live);
    if (chief && chief_of(job, pins->kept))
        displace(job, is_save(chief) ? pins->kept : pins->live);
    uint8_t arrays[MAX_TENSORS] = {0};
    const struct snapshot_pin *pin;
    LIST_FOREACH (pin, &pins->list, entry) {
        if (pin->ticket != pins->live)
            continue;
        pins->kept = pins->live;
        for (size_t i = 0; i < job->model.count; i++)
            if (!pin->only || *pin->only == i)
                arrays[i] |= pin->arrays & job->counters.arrays[i];
    }
    pins->live = 0;
    announce(job, arrays);
}

static void grant(struct snapshot_pin *pin, uint64_t ticket, const Wire__Record *record)
{
    pin->ticket = ticket;
    pin->record = message_clone(&record->base);
    snapshot_pin_renew(pin);
    if (!pin->record) {
        status_set_memory(&pin->failure);
        snapshot_pin_release(pin);
    }
}

static void grant_live(struct job *job, struct snapshot_pin *pin)
{
    if (!job->pins.live) {
        job->pins.live = cluster_draw(job->cluster);
        announce(job, NULL);
    }
    Wire__Record record = job_record(job);
    grant(pin, job->pins.live, &record);
}

/* Whether nothing but the room for a copy could keep it waiting. */
static bool is_due(const struct snapshot_pin *pin)
{
    return !pin->ticket && !pin->deferred && job_is_readable(pin->job) &&
           pin->job->round_id.step >= pin->min_step;
}

static bool try_granting(struct job *job, struct snapshot_pin *pin)
{
    const struct snapshot_pin *keeper = chief_of(job, job->pins.kept);
    if (keeper && pin->claim == PIN_PRIORITY_DUE_SAVE && age_ms(pin) >= DUE_SAVE_TIMEOUT_MS)
        pin->claim = PIN_PRIORITY_SAVE;
    if (!keeper || job->member_count == 0 || pin->claim == PIN_PRIORITY_MEMBER ||
        pin->claim == PIN_PRIORITY_SAVE)
        grant_live(job, pin);
    else if (is_save(keeper) && age_ms(pin) >= FRESHNESS_MS &&
             message_record(keeper->record)->step >= pin->min_step)
        grant(pin, keeper->ticket, message_record(keeper->record));
    else
        return false;
    return true;
}

static void expire(struct job *job, bool contended)
{
    for (struct snapshot_pin *pin = LIST_FIRST(&job->pins.list), *next; pin; pin = next) {
        next = LIST_NEXT(pin, entry);
        int limit_ms = contended && pin->ticket == job->pins.kept ? CONTENDED_STALL_MS : STALL_MS;
        if (!pin->ticket || is_save(pin) || age_ms(pin) < (uint64_t)limit_ms)
            continue;
        status_set(&pin->failure, CODE_ABORTED,
                   "the read stood still for %d s, so its snapshot was ended; read again",
                   limit_ms / 1000);
        snapshot_pin_release(pin);
    }
}

static bool free_unheld(struct job *job)
{
    struct snapshot_pins *pins = &job->pins;
    uint64_t live = chief_of(job, pins->live) ? pins->live : 0;
    uint64_t kept = chief_of(job, pins->kept) ? pins->kept : 0;
    if (live == pins->live && kept == pins->kept)
        return false;
    pins->live = live;
    pins->kept = kept;
    announce(job, NULL);
    return true;
}

bool snapshot_pins_poll(struct job *job)
{
    bool active = free_unheld(job);
    bool contended = false;
    for (struct snapshot_pin *pin = LIST_FIRST(&job->pins.list), *next; pin; pin = next) {
        next = LIST_NEXT(pin, entry);
        if (is_due(pin))
            *(try_granting(job, pin) ? &active : &contended) = true;
    }
    expire(job, contended);
    return active;
}

void snapshot_pin_explain(const struct snapshot_pin *pin, char text[static WAITING_TEXT_BYTES])
{
    const struct job *job = pin->job;
    const struct snapshot_pin *keeper = chief_of(job, job->pins.kept);
    uint32_t ranks[MAX_TRAINERS];
    char late[WAITING_TEXT_BYTES];
    job_waiting_for(job, late, ranks);
    if (!*late && !cluster_is_whole(job->cluster))
        cluster_name_away(job->cluster, late, sizeof late);
    if (!job_is_readable(job))
        text_format(text, WAITING_TEXT_BYTES, "the job's weights, which wait for %s",
                    *late ? late : "a trainer");
    else if (job->round_id.step < pin->min_step || !keeper)
        text_format(text, WAITING_TEXT_BYTES,
                    "step %" PRIu64 ": the job is at step %" PRIu64 ", with %u trainer%s",
                    pin->min_step, job->round_id.step, job->member_count,
                    job->member_count == 1 ? "" : "s");
    else
        text_format(text, WAITING_TEXT_BYTES, "%s to finish with step %" PRIu64,
                    is_save(keeper) ? "a checkpoint" : "another reader",
                    message_record(keeper->record)->step);
}
