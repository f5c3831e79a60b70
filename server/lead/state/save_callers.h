/* The calls that are waiting for a job's next checkpoint: SaveCheckpoint calls, and restores, which
 * return only once the restored state is saved. One save serves all who wait. */
#pragma once

#include "server/lead/cluster.h"
#include "stepwell/v1/state.pb-c.h"

struct job;

/* Starts zeroed. */
struct save_callers {
    LIST_HEAD(, save_caller) list; /* the newest first */
    size_t count;
};

/* Takes a SaveCheckpoint call, whose request stays in its link, if it succeeds. */
bool save_callers_add(struct job *job, struct link *link, struct status *status);

/* Takes the call of a restore that has just been committed, from the checkpoint with this id or
 * from none. If no save is owed, or no more calls can wait, the call is answered at once. */
void save_callers_add_restore(struct job *job, struct link *link, uint64_t checkpoint_id);

/* Marks the waiting calls as served by the attempt that is under way. Once its manifest is being
 * written it is too late to record a caller's progress, so calls that bring one are left out. */
void save_callers_serve(struct job *job, bool can_record_progress);

/* Returns the progress of the earliest served call that gave one for this step, or NULL. */
const Wire__Progress *save_callers_progress(const struct job *job, uint64_t step);

/* Answers the served calls with the checkpoint. */
void save_callers_on_success(struct job *job, const Wire__Checkpoint *checkpoint);

/* Counts a failed attempt against the served calls, and ends those that have seen too many. With
 * `is_final`, it ends them all. */
void save_callers_on_failure(struct job *job, const struct status *failure, bool is_final);

/* Has the served calls wait for another attempt, and counts nothing against them. */
void save_callers_retry(struct job *job);

/* Ends every call. */
void save_callers_end(struct job *job, const struct status *reason);
