/* Decides when a job is saved without anyone asking: periodically, when its last trainer has left,
 * and when a save is owed. */
#pragma once

#include "server/lead/cluster.h"

struct job;

/* Starts zeroed. */
struct save_schedule {
    /* The count to the next periodic checkpoint starts from this step and this time. */
    uint64_t step;
    uint64_t time_ms;
    uint64_t due_ms; /* when the next checkpoint fell due; 0 until it has */
    /* A save is due whatever the count: the last attempt failed, or a crash would undo a restore,
     * or an edit followed the step of the last periodic checkpoint. */
    bool owed;
    bool was_periodic; /* the last save fell due, and was not asked for */
    bool had_trainers; /* the job has had members, so it is saved once it has none */
    /* The trainers are expected to edit weights after each step before this one. */
    uint64_t edits_until_step;
};

/* Starts the count anew, from a save of this step or a load of it. */
void save_schedule_restart(struct job *job, uint64_t step, bool was_periodic);

/* Makes a save due at once. */
void save_schedule_owe(struct job *job);

/* Notes whether the job has members. saves_poll() calls this. */
void save_schedule_note_members(struct job *job);

/* Notes an edit of the job's weights. `will_be_saved` says that a save is under way which has yet
 * to take its snapshot. */
void save_schedule_note_edit(struct job *job, bool will_be_saved);

/* Notes that a user has deleted the job's newest checkpoint. The next save is then the periodic one
 * or that of a stop, and not one that at once undoes the deletion. */
void save_schedule_note_deletion(struct job *job);

/* Returns whether a checkpoint has fallen due, though it may yet wait for the trainers. */
bool save_schedule_is_due(const struct job *job);

/* Returns whether a checkpoint is due, and now is the moment for its snapshot. */
bool save_schedule_poll(struct job *job);
