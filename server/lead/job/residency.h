/* Where a job's state is: on the shards, in the checkpoint storage, or nowhere. */
#pragma once

#include "server/lead/cluster.h"

struct job;

/* TRANSITIONS, in residency.c, lists which of these may follow which. */
enum job_state {
    /* The job has never had weights. Its first round assigns or loads them. */
    JOB_EMPTY,
    /* The shards hold the state. Only in this state does the job step, and is it read or saved. */
    JOB_RESIDENT,
    /* The state is in a checkpoint alone, and is loaded when somebody needs it. */
    JOB_STORED,
    /* The job has no usable state, but the storage may hold one, or a user may yet put one back. So
     * each call that needs the state has the lead look there again. */
    JOB_FAILED,
    /* The state is gone. Only a restore or a deletion ends this. */
    JOB_LOST,
};

/* Starts zeroed. */
struct residency {
    enum job_state state;
    bool made_illegal_transition; /* the last one was not in that list, which breaks an invariant */
    /* The job has stepped, or has been saved or restored, so it outlives its trainers. */
    bool persistent;
    struct status failure; /* what callers are told in JOB_FAILED and JOB_LOST; otherwise CODE_OK */
    /* Why the shards no longer hold the state that they had. While this is not empty, the lead
     * loads a stored job even if nobody is waiting for it. */
    char loss[STATUS_MESSAGE_BYTES];
    struct backoff reloads; /* spaces out the attempts to load a stored job */
};

static inline bool job_state_is_failure(enum job_state state)
{
    return state == JOB_FAILED || state == JOB_LOST;
}

/* Changes the job's state. `failure` is NULL unless the new state is JOB_FAILED or JOB_LOST. */
void residency_set_state(struct job *job, enum job_state state, const struct status *failure);

/* Sets `loss`, which an empty cause clears. */
void residency_set_loss(struct job *job, const char *cause);

void residency_make_persistent(struct job *job);

/* Puts off the next attempt to load a stored job. */
void residency_note_failed_reload(struct job *job);
