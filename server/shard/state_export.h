/* Sends snapshots of a partition's state to readers and to the checkpoint storage.
 *
 * The lead names each snapshot by a ticket, and a partition has at most two. The *live* snapshot is
 * only a name for the param store as it stands, and costs nothing. If training is about to move on
 * while that snapshot is still being read, the lead makes it the *kept* one, and the shard copies
 * it to host memory. Its optimizer state needs no copy, and is only kept. */
#pragma once

#include <sys/queue.h>

#include "server/shard/optimizer_store.h"
#include "server/shard/shard_context.h"
#include "server/shard/span_cache.h"
#include "server/shard/state_copy.h"

/* Starts zeroed but for the first four fields, and the span cache's mode. */
struct state_export {
    struct shard_context *context;
    const struct param_store *params;
    struct optimizer_store *optimizer;
    bool keeps_spare; /* the job is saved often */

    uint64_t live; /* the snapshots' tickets; 0 for none */
    uint64_t kept;
    struct state_copy *copy;    /* of the kept snapshot; NULL if there is none */
    struct status copy_failure; /* why the kept snapshot has no copy */
    struct message *order;      /* the Snapshots that asked for the copy, and lists its arrays */
    struct state_copier copier;

    /* Page faults are most of what a copy costs. So a job that is saved often keeps a spare copy
     * mapped between snapshots, whose pages the kernel may reclaim if it runs short. */
    struct state_copy *spare;
    bool spare_reclaimable;   /* the kernel has been told that it may */
    uint64_t spare_for_bytes; /* the param store's size when the spare was last sized */

    struct span_cache span_cache;

    LIST_HEAD(, export_stream) streams;
};

/* Closes every stream with `reason`, and ends both snapshots. */
void state_export_clear(struct state_export *export, const struct status *reason);

/* Returns whether the param store is being copied, and so must not change. */
static inline bool state_export_is_busy(const struct state_export *export)
{
    return state_copier_is_busy(&export->copier);
}

static inline bool state_export_has_ticket(const struct state_export *export, uint64_t ticket)
{
    return ticket && (ticket == export->live || ticket == export->kept);
}

/* Takes the lead's Snapshots, which says what the live and the kept snapshot now are. */
void state_export_on_snapshots(struct state_export *export, struct message *order);

/* Takes the lead's Save, and begins to send a snapshot to the checkpoint storage. */
void state_export_on_save(struct state_export *export, struct message *order);

/* Takes a reader's link on which a Fetch is waiting, and begins to answer it. */
void state_export_on_fetch(struct state_export *export, struct link *link);

/* Maps a reader's ring, if its ticket is that of one of this export's streams. The descriptor stays
 * the caller's. */
void state_export_on_ring(struct state_export *export, const struct fd_message *passed);

/* Does a bounded amount of work, and sets `*active` if there was any. Fails only if the device
 * does. */
bool state_export_poll(struct state_export *export, bool *active, struct status *status);
