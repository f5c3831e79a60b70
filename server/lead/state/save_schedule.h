/* Decides when a job is saved without anyone asking: periodically, when its last trainer has left,
 * and when a save is owed. */
#pragma once

#include "server/lead/cluster.h"

struct job;

/* Starts zeroed. */
struct save_schedule {
    /* The next periodic checkpoint falls due counting from here. */
    uint64_t step;
    uint64_t time_ms;
    uint64_t due_ms; /* 0 until one has */
    /* One is due now: the last failed, or a crash would undo a restore, or an edit followed the
     * step of the last periodic checkpoint. */
    bool owed;
    bool was_periodic;    /* the last save fell due, and was not asked for */
    bool had_trainers;    /* so the job is saved once it has none */
    uint64_t edits_until; /* trainers are expected to edit weights after each step before this */
};

/* Starts the count to the next checkpoint anew. */
void schedule_restart(struct job *job);

/* Whether a checkpoint has fallen due, though it may yet wait for the trainers. */
bool schedule_is_due(const struct job *job);

/* Whether to begin one now. */
bool schedule_poll(struct job *job);
