#include "server/lead/state/snapshot_pins.h"

#include "common/model/record.h"
#include "server/lead/job/job.h"

enum {
    /* A reader that makes no progress loses its snapshot after the first of these, or after the
     * second if another pin is waiting for the room. */
    STALL_TIMEOUT_MS = 60000,
    CONTENDED_STALL_TIMEOUT_MS = 10000,
    /* How long readers that do make progress can put off a checkpoint that is due. */
    DUE_SAVE_TIMEOUT_MS = 60000,
    /* How long a reader waits for the latest state, before it settles for a save's snapshot. */
    FRESHNESS_TIMEOUT_MS = 2000,
};

static uint64_t age_ms(const struct job *job, const struct snapshot_pin *pin)
{
    return job->cluster->now_ms - pin->since_ms;
}

void snapshot_pin_begin(struct snapshot_pin *pin, struct job *job)
{
    pin->job = job;
    snapshot_pin_renew(pin);
    LIST_INSERT_HEAD(&job->pins.list, pin, entry);
}

void snapshot_pin_renew(struct snapshot_pin *pin)
{
    if (pin->job)
        pin->since_ms = pin->job->cluster->now_ms;
}

void snapshot_pin_release(struct snapshot_pin *pin)
{
    if (pin->job)
        LIST_REMOVE(pin, entry);
    pin->job = NULL;
}

void snapshot_pin_free(struct snapshot_pin *pin)
{
    snapshot_pin_release(pin);
    message_free(pin->record);
    pin->record = NULL;
}

const struct snapshot_pin *snapshot_pins_find_holder(const struct job *job, uint64_t ticket)
{
    const struct snapshot_pin *holder = NULL;
    const struct snapshot_pin *pin;
    LIST_FOREACH (pin, &job->pins.list, entry)
        if (ticket && pin->ticket == ticket && (!holder || snapshot_pin_is_for_save(pin)))
            holder = pin;
    return holder;
}

/* ---- Ending pins */

static void fail_pin(struct snapshot_pin *pin, const struct status *reason)
{
    pin->failure = *reason;
    snapshot_pin_release(pin);
}

static void fail_snapshot(struct job *job, uint64_t ticket, const struct status *reason)
{
    for (struct snapshot_pin *pin = LIST_FIRST(&job->pins.list), *next; pin; pin = next) {
        next = LIST_NEXT(pin, entry);
        if (ticket && pin->ticket == ticket)
            fail_pin(pin, reason);
    }
}

void snapshot_pins_fail_granted(struct job *job, const struct status *reason)
{
    fail_snapshot(job, job->pins.live, reason);
    fail_snapshot(job, job->pins.kept, reason);
}

void snapshot_pins_fail_all(struct job *job, const struct status *reason)
{
    for (struct snapshot_pin *pin = LIST_FIRST(&job->pins.list), *next; pin; pin = next) {
        next = LIST_NEXT(pin, entry);
        fail_pin(pin, reason);
    }
}

/* ---- Telling the shards */

/* `arrays` is what the shards must copy of each tensor, or NULL if there is nothing to copy. */
static void send_snapshots(const struct job *job, const uint8_t *arrays, bool optimizer_state)
{
    Wire__Snapshots snapshots = WIRE__SNAPSHOTS__INIT;
    snapshots.live = job->pins.live;
    snapshots.kept = job->pins.kept;
    snapshots.optimizer_state = optimizer_state;
    if (arrays)
        snapshots.arrays = (ProtobufCBinaryData){job->model.count, (uint8_t *)arrays};
    cluster_broadcast(job->cluster, job->round.id, &snapshots.base);
}

void snapshot_pins_prepare_change(struct job *job)
{
    struct snapshot_pins *pins = &job->pins;
    if (!pins->live)
        return;

    /* If both snapshots are pinned, only one can have the copy. A save of the live one wins. */
    const struct snapshot_pin *live_holder = snapshot_pins_find_holder(job, pins->live);
    if (live_holder && snapshot_pins_find_holder(job, pins->kept)) {
        struct status reason;
        status_set(&reason, CODE_ABORTED,
                   "training moved on, and the one snapshot that the job keeps was needed for "
                   "another step; read again");
        fail_snapshot(job, snapshot_pin_is_for_save(live_holder) ? pins->kept : pins->live,
                      &reason);
    }

    uint8_t arrays[MAX_TENSORS] = {0};
    bool optimizer_state = false;
    const struct snapshot_pin *pin;
    LIST_FOREACH (pin, &pins->list, entry) {
        if (pin->ticket != pins->live)
            continue;
        pins->kept = pins->live;
        optimizer_state |= pin->optimizer_state;
        for (size_t i = 0; i < job->model.count; i++)
            if (!pin->only_tensor || *pin->only_tensor == i)
                arrays[i] |= pin->arrays & job->metadata.counters.arrays[i];
    }
    pins->live = 0;
    send_snapshots(job, arrays, optimizer_state);
}

/* Has the shards free any snapshot that has no pin left. Returns whether there was one. */
static bool free_unpinned(struct job *job)
{
    struct snapshot_pins *pins = &job->pins;
    uint64_t live = snapshot_pins_find_holder(job, pins->live) ? pins->live : 0;
    uint64_t kept = snapshot_pins_find_holder(job, pins->kept) ? pins->kept : 0;
    if (live == pins->live && kept == pins->kept)
        return false;
    pins->live = live;
    pins->kept = kept;
    send_snapshots(job, NULL, false);
    return true;
}

/* ---- Granting and expiring */

/* Takes the record, which is NULL if there was no memory for it. */
static void grant(struct snapshot_pin *pin, uint64_t ticket, struct message *record)
{
    pin->ticket = ticket;
    pin->record = record;
    snapshot_pin_renew(pin);
    if (!pin->record) {
        status_set_memory(&pin->failure);
        snapshot_pin_release(pin);
    }
}

/* Returns false if the pin must wait for the kept snapshot to be let go. */
static bool try_to_grant(struct job *job, struct snapshot_pin *pin)
{
    const struct snapshot_pin *holder = snapshot_pins_find_holder(job, job->pins.kept);
    if (holder && pin->priority == PIN_PRIORITY_DUE_SAVE && age_ms(job, pin) >= DUE_SAVE_TIMEOUT_MS)
        pin->priority = PIN_PRIORITY_ASKED_SAVE;

    /* A job with no members will not change, so it will need no second copy. */
    if (!holder || job->members.count == 0 || pin->priority == PIN_PRIORITY_MEMBER ||
        pin->priority == PIN_PRIORITY_ASKED_SAVE) {
        if (!job->pins.live) {
            job->pins.live = cluster_random_id(job->cluster);
            send_snapshots(job, NULL, false);
        }
        grant(pin, job->pins.live, job_copy_whole_record(job));
        return true;
    }

    /* A save's snapshot has every array, so any reader can share it. */
    const Wire__Record *kept = message_record(holder->record);
    if (!snapshot_pin_is_for_save(holder) || age_ms(job, pin) < FRESHNESS_TIMEOUT_MS ||
        kept->step < pin->min_step)
        return false;
    grant(pin, holder->ticket, message_clone(&kept->base));
    return true;
}

static void expire_stalled_readers(struct job *job, bool is_contended)
{
    for (struct snapshot_pin *pin = LIST_FIRST(&job->pins.list), *next; pin; pin = next) {
        next = LIST_NEXT(pin, entry);
        if (!pin->ticket || snapshot_pin_is_for_save(pin))
            continue;
        /* The live snapshot is of the state that an update is still making. */
        if (pin->ticket == job->pins.live && partitions_are_applying(job))
            snapshot_pin_renew(pin);
        bool is_in_the_way = is_contended && pin->ticket == job->pins.kept;
        unsigned timeout_ms = is_in_the_way ? CONTENDED_STALL_TIMEOUT_MS : STALL_TIMEOUT_MS;
        if (age_ms(job, pin) < timeout_ms)
            continue;
        status_set(&pin->failure, CODE_ABORTED,
                   "the read stood still for %u s, so its snapshot was ended; read again",
                   timeout_ms / 1000);
        snapshot_pin_release(pin);
    }
}

bool snapshot_pins_poll(struct job *job)
{
    bool active = free_unpinned(job);
    bool is_contended = false;
    for (struct snapshot_pin *pin = LIST_FIRST(&job->pins.list), *next; pin; pin = next) {
        next = LIST_NEXT(pin, entry);
        if (pin->ticket || pin->deferred || !job_is_readable(job) || job_step(job) < pin->min_step)
            continue;
        if (try_to_grant(job, pin))
            active = true;
        else
            is_contended = true;
    }
    expire_stalled_readers(job, is_contended);
    return active;
}
