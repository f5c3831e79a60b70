/* Saves a job before its shards stop.
 *
 * While a shard drains, no job changes. Each is then *parked*: saved in a checkpoint that keeps the
 * name of its state, so that the members go on after the restart as if nothing had happened. */
#pragma once

#include "server/lead/cluster.h"

struct job;

/* Starts zeroed. */
struct parking {
    bool wants_save;
    bool gave_up; /* the save has failed, and the shards can wait no longer */
    /* A checkpoint from before the drain is opened once more, since the shards are about to drop
     * the only other copy of the state. One that was written during the drain needs no such check.
     */
    bool has_fresh_checkpoint;
    struct link *confirmation; /* the storage request that makes the check, or NULL */
    uint64_t confirmation_began_ms;
};

/* Has the job saved, unless it is saved already. Returns true once it is, or once the save has been
 * given up and the cluster's drain has been told why. */
bool parking_advance(struct job *job);

/* Forgets a drain that is over, or a job that can no longer be saved. saves_poll() calls this. */
void parking_poll(struct job *job);

/* These two follow each attempt at a save. `has_parked` says that the new checkpoint is a parked
 * one of the job's present state. */
void parking_on_save(struct job *job, bool has_parked);
void parking_on_failed_save(struct job *job, const struct status *failure);

void parking_cancel_confirmation(struct job *job);
