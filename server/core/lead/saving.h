/* Saves a job's checkpoints, one at a time: those that are asked for, and those that fall due.
 *
 * It holds a snapshot, has every shard write its part, and then has the storage commit the
 * manifest, which is what makes the checkpoint count. */
#pragma once

#include "server/core/lead/cluster.h"

/* Starts zeroed. */
struct saves {
    struct saving *current;
    LIST_HEAD(, saver) callers;
    size_t caller_count;
    /* The next checkpoint falls due counting from here. */
    uint64_t step;
    uint64_t time_ms;
    uint64_t due_ms; /* 0 until it has */
    /* One is due now, since a crash must not undo a restore, nor an edit that followed the step of
     * the last periodic checkpoint. */
    bool superseded;
    bool was_periodic;    /* the last save fell due, and was not asked for */
    uint64_t edits_until; /* trainers are expected to edit weights after each step before this */
    uint64_t last_id;
    /* The state that the newest checkpoint has, with its progress; or zero. */
    struct stamp saved;
    bool parked;
    bool parking;   /* a save for a planned restart is wanted, or under way */
    bool unsavable; /* it has failed */
};

/* Takes a SaveCheckpoint call if it succeeds. */
bool saves_add_caller(struct job *job, struct link *link, struct status *status);

/* Notes that the job's state, as it stands, needs no checkpoint. */
void saves_reset(struct job *job);

/* Notes that the job has taken an edit of its weights, which no snapshot so far has. */
void saves_note_edit(struct job *job);

/* For a job that is halted: asks for a checkpoint from which its members can go on unawares.
 * Returns true once it has one, or has failed to and said so in the cluster's `unsaved`. */
bool saves_park(struct job *job);

/* Whether a checkpoint may be about to count. */
bool saves_is_committing(const struct job *job);

void saves_hear(struct job *job, uint32_t shard, const struct message *message);

/* Returns whether there was anything to do. */
bool saves_poll(struct job *job);

/* Ends the save in hand, and every call, with `reason`. */
void saves_end(struct job *job, const struct status *reason);

/* Appends what the save in hand, if any, is doing. */
void saves_describe(const struct job *job, char *text, size_t size);
