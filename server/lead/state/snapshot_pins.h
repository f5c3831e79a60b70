/* A pin keeps one state of a job readable on every shard, for a reader or for a checkpoint.
 *
 * Pins on the same state share a snapshot, which is copied only on write. The *live* snapshot is
 * just a name for the state as it stands. If it is still pinned when the job is about to change,
 * the shards copy it, and it becomes the *kept* snapshot. The shards have room for one copy, so a
 * pin that might need a second waits its turn. Training never waits for a reader. */
#pragma once

#include "server/lead/cluster.h"

struct job;

enum pin_priority {
    PIN_PRIORITY_READER,   /* waits while the kept snapshot is in use */
    PIN_PRIORITY_MEMBER,   /* does not wait, since the job cannot move on without its member */
    PIN_PRIORITY_DUE_SAVE, /* waits as a reader does, but for a limited time */
    /* Does not wait. If the job then moves on, the readers lose their copy to this pin. */
    PIN_PRIORITY_ASKED_SAVE,
};

struct snapshot_pin {
    /* The pin's owner sets these. */
    enum pin_priority priority;
    uint64_t min_step;
    uint8_t arrays;              /* that the owner will read, of each tensor */
    const uint32_t *only_tensor; /* NULL to read all tensors */
    bool optimizer_state;        /* the owner will read that too */
    bool deferred;               /* the owner does not want the state as it stands just now */

    /* The owner looks at `failure` and `record` when it is polled. */
    LIST_ENTRY(snapshot_pin) entry;
    struct job *job; /* NULL once the pin has ended */
    struct status failure;
    struct message *record; /* NULL until the pin is granted */
    uint64_t ticket;        /* names the snapshot to the shards; 0 until the pin is granted */
    uint64_t since_ms;      /* when it began to wait or, once granted, was last renewed */
};

/* Starts zeroed. */
struct snapshot_pins {
    LIST_HEAD(, snapshot_pin) list;
    /* The tickets of the two snapshots, or 0. */
    uint64_t live;
    uint64_t kept;
};

static inline bool snapshot_pin_is_for_save(const struct snapshot_pin *pin)
{
    return pin->priority == PIN_PRIORITY_DUE_SAVE || pin->priority == PIN_PRIORITY_ASKED_SAVE;
}

/* Has the pin wait for a snapshot of the job. */
void snapshot_pin_begin(struct snapshot_pin *pin, struct job *job);

/* Says that the pin's owner is making progress. A reader that makes none loses its pin. */
void snapshot_pin_renew(struct snapshot_pin *pin);

/* Lets go of the snapshot, and keeps the record. The pin may have ended already. */
void snapshot_pin_release(struct snapshot_pin *pin);

/* Lets go of the snapshot, and frees the record too. */
void snapshot_pin_free(struct snapshot_pin *pin);

/* Returns a pin on the snapshot with this ticket, and a save's if there is one. Returns NULL if the
 * snapshot has no pin, or the ticket is 0. */
const struct snapshot_pin *snapshot_pins_find_holder(const struct job *job, uint64_t ticket);

/* Grants and expires pins. Returns whether there was anything to do. */
bool snapshot_pins_poll(struct job *job);

/* Ends the live snapshot, and has the shards copy it first if it is pinned. This must come before
 * any message that changes the job's state. */
void snapshot_pins_prepare_change(struct job *job);

/* These two end pins, and leave `reason` for their owners. */
void snapshot_pins_fail_granted(struct job *job, const struct status *reason);
void snapshot_pins_fail_all(struct job *job, const struct status *reason);
