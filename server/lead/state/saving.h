/* Saves a job's checkpoints, one at a time: those that are asked for, and those that fall due.
 *
 * It holds a snapshot, claims an id, has every shard write its part, and then has the storage
 * commit the manifest, which is what makes the checkpoint count. A save that fails is tried again,
 * with back-off, until one succeeds. */
#pragma once

#include "server/lead/cluster.h"

/* Starts zeroed. */
struct saves {
    struct saving *current;
    LIST_HEAD(, saver) callers;
    size_t caller_count;
    uint64_t last_id;
    uint64_t line_step; /* no checkpoint that the job's state goes on from is of a later step */
    struct backoff backoff;
    struct status failure; /* of the last attempt, until one succeeds */
    uint64_t failed_count;
    bool must_pause; /* some shard has had no memory for a copy of the snapshot */
    /* The state that the newest checkpoint has, with its progress; or zero. */
    struct round_id saved;
    struct link *confirmation; /* the errand that looks for that checkpoint before a stop */
    uint64_t confirmation_began_ms;
    bool is_fresh; /* the checkpoint was written during this stop, so needs none */
    bool parked;
    bool parking;   /* a save for a planned restart is wanted, or under way */
    bool unsavable; /* it has failed, and the shards can wait no longer */
};

/* Takes a SaveCheckpoint call if it succeeds. */
bool saves_add_caller(struct job *job, struct link *link, struct status *status);

/* Takes the call of a restore that has been adopted, and answers it once the job is saved. False if
 * the caller must answer it now. */
bool saves_add_restorer(struct job *job, struct link *link, uint64_t checkpoint);

/* Whether the newest checkpoint has the job's state as it stands. */
bool saves_is_current(const struct job *job);

/* Notes that the job's state has been loaded from its newest checkpoint. */
void saves_note_reload(struct job *job, bool parked);

/* Notes that the trainers have set their progress, which no snapshot so far has. */
void saves_note_progress(struct job *job);

/* Notes that a user has deleted one of the job's checkpoints. */
void saves_note_deletion(struct job *job, uint64_t id);

/* Notes that one of the job's checkpoints has proved damaged or missing. */
void saves_note_damage(struct job *job, uint64_t id);

/* Notes that the job has taken an edit of its weights, which no snapshot so far has. */
void saves_note_edit(struct job *job);

/* For a job that is halted: asks for a checkpoint from which its members can go on unawares.
 * Returns true once it has one, or has failed to and said so in the cluster's `unsaved`. */
bool saves_park(struct job *job);

/* Whether the job's state must stay as it is, since the save in hand is reading it in place. */
bool saves_pause_job(const struct job *job);

/* Whether the job's trainers have left, and the save of their last steps is due or under way. */
bool saves_is_finishing(const struct job *job);

/* Ends the pause after a failed attempt. */
void saves_hurry(struct job *job);

/* Whether a checkpoint may be about to count. */
bool saves_is_committing(const struct job *job);

void saves_on(struct job *job, uint32_t shard, const struct message *message);

/* Returns whether there was anything to do. */
bool saves_poll(struct job *job);

/* Ends the save in hand, and every call, with `reason`. */
void saves_end(struct job *job, const struct status *reason);

/* Appends what the save in hand, if any, is doing. */
void saves_describe(const struct job *job, char *text, size_t size);
