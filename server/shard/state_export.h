/* An outlet gives a part's state out, to readers and to the checkpoint storage.
 *
 * A snapshot begins as a name for the store as it stands, and costs nothing. Only if training is
 * about to move on while it is still being read does the lead have it copied, into an image. */
#pragma once

#include <sys/queue.h>

#include "server/shard/shard_context.h"
#include "server/shard/state_copy.h"

/* Starts zeroed but for the first three fields. */
struct state_export {
    struct shard_context *context;
    const struct param_store *params;
    /* Page faults are most of what a copy costs. So for a job that is saved often, an
     * image stays mapped between snapshots, for the kernel to take back if it has need. */
    bool keeps_spare;
    struct state_copy *spare;
    bool spare_offered;
    uint64_t spare_for_bytes; /* the store's when it was last sized */
    uint64_t live;            /* the tickets, as in Snapshots */
    uint64_t kept;
    struct state_copy *copy;
    struct status no_copy; /* why `kept` has none */
    struct message *order; /* that the copy is being made for */
    struct copying copying;
    LIST_HEAD(, export_stream) flows;
};

/* Ends every flow with `reason`, and both snapshots. */
void state_export_clear(struct state_export *export, const struct status *reason);

/* While true, the store must not change. */
static inline bool state_export_is_busy(const struct state_export *export)
{
    return copying_is_busy(&export->copying);
}

static inline bool state_export_has_ticket(const struct state_export *export, uint64_t ticket)
{
    return ticket && (ticket == export->live || ticket == export->kept);
}

/* Each takes the order: a Snapshots, or a Save. */
void state_export_set_snapshots(struct state_export *export, struct message *order);
void state_export_save(struct state_export *export, struct message *order);

/* Takes a link whose Fetch is waiting. */
void state_export_fetch(struct state_export *export, struct link *link);

/* A reader's window has arrived, perhaps for one of these flows. The descriptor stays the caller's.
 */
void state_export_offer_ring(struct state_export *export, const struct fd_passing *fd_passing);

/* Sets `*active` if there was anything to do. Fails only if the device does. */
bool state_export_poll(struct state_export *export, bool *active, struct status *status);
