/* What becomes of a job when a shard is lost, a load fails or an invariant breaks, and how a job
 * that is only in the storage gets back onto the shards. */
#pragma once

#include "server/lead/job/job.h"

/* ---- Ending what is under way */

/* Ends the call of everyone who is waiting on the job: members, readers and callers of a save. The
 * job keeps its state. */
void recovery_end_calls(struct job *job, const struct status *reason);

/* Ends every call, cancels any load, and has the shards drop the job's partitions. */
void recovery_tear_down(struct job *job, const struct status *reason);

/* ---- Shards that go and come back */

/* Gives up the open attempt, the reads and any load, because a shard has gone. The job keeps its
 * state, as the shard may come back with its partition. */
void recovery_on_shard_gone(struct job *job, const struct status *reason);

/* Sends a shard that has come back with its partition whatever it may have missed. */
void recovery_catch_up_shard(struct job *job, struct link *shard);

/* Sends the job back to its newest checkpoint, because one of its partitions is gone. In a cluster
 * with no storage, the job is lost. */
void recovery_on_partition_lost(struct job *job, const char *cause);

/* Marks the job as lost, if the shards had anything of it. The job stays in the table, to say so to
 * whoever comes to resume it. */
void recovery_lose_job(struct job *job, const char *cause);

/* Fails the job with the error of a broken invariant. Any save is ended and the shards drop the
 * state, so nothing that the bug may have spoilt is saved. A resume goes on from the newest
 * checkpoint. */
void recovery_fail_internally(struct job *job, const struct status *error);

/* ---- Loading a stored job */

/* Marks a new job as stored in a checkpoint. Takes `checkpoint`, which is a Frame. */
void recovery_set_stored(struct job *job, const Wire__Record *record, struct message *checkpoint);

/* Has a job in JOB_FAILED look in the storage again. */
void recovery_retry_failed(struct job *job);

/* Begins to load a stored job, if it is needed and can be loaded now. Returns whether it tried. */
bool recovery_poll_reload(struct job *job);

/* Gives up the job's load, and tells whoever needed it. */
void recovery_on_load_failed(struct job *job, const struct status *cause);
