/* A hold keeps one state of a job readable on every shard, for a reader or for a checkpoint.
 *
 * Holds on the same state share a snapshot. It is *live*, and free, until the job is about to
 * change; if it still has holds then, the shards copy it and it is *kept*. There is room for one
 * copy, so a hold that might need a second waits its turn. Training never waits for a hold. */
#pragma once

#include "server/lead/cluster.h"

enum claim {
    PIN_PRIORITY_READER,
    PIN_PRIORITY_MEMBER, /* the job stands still for it, so it does not wait */
    PIN_PRIORITY_DUE_SAVE,
    PIN_PRIORITY_SAVE, /* asked for, so it does not wait; if the job moves, it takes the readers'
                          copy */
};

/* Its owner sets the first group of fields, and looks at `failure` and `record` when polled. */
struct snapshot_pin {
    enum claim claim;
    uint64_t min_step;
    uint8_t arrays; /* that it will read, of each tensor or of `only` */
    const uint32_t *only;
    bool deferred; /* it does not want the state as it stands just now */

    LIST_ENTRY(snapshot_pin) entry;
    struct job *job; /* NULL once it has ended */
    struct status failure;
    struct message *record; /* NULL until it is granted */
    uint64_t ticket;
    uint64_t since_ms; /* when it began to wait or, once granted, last got on */
};

/* Starts zeroed. */
struct snapshot_pins {
    LIST_HEAD(, snapshot_pin) list;
    uint64_t live;
    uint64_t kept;
};

void snapshot_pin_begin(struct snapshot_pin *pin, struct job *job);

/* Says that its owner is getting on, which renews its lease. */
void snapshot_pin_renew(struct snapshot_pin *pin);

/* Lets go of the snapshot, and keeps the record. It may have ended already. */
void snapshot_pin_release(struct snapshot_pin *pin);

/* Says what one that has not been granted is waiting for. */
void snapshot_pin_explain(const struct snapshot_pin *pin, char text[static WAITING_TEXT_BYTES]);

/* Grants and expires holds. Returns whether there was anything to do. */
bool snapshot_pins_poll(struct job *job);

/* Must come before any order that changes the job's state. */
void snapshot_pins_prepare_change(struct job *job);

/* Ends those that have been granted or, with `waiting`, all. */
void snapshot_pins_fail(struct job *job, bool waiting, const struct status *reason);
