/* Saves a job's checkpoints, one at a time, and knows which state the newest one holds.
 *
 * A save is wanted by a caller (save_callers.h), by the schedule (save_schedule.h) or by a shard
 * that is stopping (parking.h). An attempt that fails is repeated, with back-off, until one
 * succeeds. */
#pragma once

#include "server/lead/state/snapshot_pins.h"
#include "server/lead/state/transfer_tracker.h"

/* An attempt goes through the first four in order. */
enum save_phase {
    SAVE_PINNING,    /* waiting for a snapshot of the state */
    SAVE_CLAIMING,   /* the storage is choosing the checkpoint's id */
    SAVE_WRITING,    /* each shard is writing its file */
    SAVE_COMMITTING, /* the storage is writing the manifest, which makes the checkpoint count */
    SAVE_ABANDONING, /* the attempt has failed, and the storage is removing its files */
};

struct save_attempt {
    enum save_phase phase;
    uint64_t checkpoint_id;
    bool is_periodic;    /* nobody has asked for this save */
    bool is_parked;      /* as in Record */
    bool lacks_edit;     /* the job has taken an edit since the snapshot */
    bool lacks_progress; /* the trainers have set their progress since the snapshot */
    bool no_copy;        /* as in TransferProgress */
    struct snapshot_pin pin;
    struct link *request;      /* the latest request to the storage */
    struct message *committed; /* a Frame with the Checkpoint, once that is durable */
    struct transfer_tracker transfer;
    struct message *receipts[]; /* by shard */
};

/* Starts zeroed. */
struct saves {
    struct save_attempt *attempt; /* NULL unless one is under way */
    uint64_t last_id;             /* the last that this lead claimed for the job */

    /* The job's newest checkpoint, which is the last that was saved or loaded. */
    struct message *checkpoint; /* a Frame, or NULL */
    /* The name of the state that it holds, or zero if that state has since been edited. */
    struct round_id saved_state;
    bool is_parked;
    uint64_t
        ancestor_step; /* no checkpoint that the job's state descends from is of a later step */

    struct status failure; /* of the last attempt, until one succeeds */
    uint64_t failed_count;
    struct backoff backoff;
    /* Some shard has had no memory for a copy of the snapshot, so training pauses for each save. */
    bool must_pause;
};

/* Returns the job's newest checkpoint, or NULL. */
static inline const Wire__Checkpoint *saves_checkpoint(const struct saves *saves)
{
    return saves->checkpoint ? message_frame(saves->checkpoint)->checkpoint : NULL;
}

/* Returns whether the job's state must stay as it is, because a save is reading it in place. */
bool saves_pause_job(const struct job *job);

/* Returns whether a new checkpoint may be about to count. */
bool saves_is_committing(const struct job *job);

/* Returns whether the job's trainers have left, and the save of their last steps is due or under
 * way. */
bool saves_is_finishing(const struct job *job);

/* ---- What the rest of the lead tells this module */

/* Takes a Frame with the job's newest checkpoint, or NULL, and frees the one before. */
void saves_set_checkpoint(struct job *job, struct message *checkpoint);

/* Notes that the job's state has been loaded from its newest checkpoint. */
void saves_note_reload(struct job *job, bool is_parked);

/* Notes that the job has begun a branch, from a checkpoint of this step or, with 0, from none. */
void saves_note_branch(struct job *job, uint64_t ancestor_step);

/* These two note a change that keeps the state's name, and that no snapshot so far has. */
void saves_note_edit(struct job *job);
void saves_note_progress(struct job *job);

/* These two note that a user has deleted a checkpoint, or that one has proved damaged or missing.
 */
void saves_note_deletion(struct job *job, uint64_t id);
void saves_note_damage(struct job *job, uint64_t id);

/* Ends the pause that follows a failed attempt. */
void saves_skip_backoff(struct job *job);

/* ---- Running */

void saves_on_progress(struct job *job, uint32_t shard, const Wire__TransferProgress *progress);

/* Begins an attempt if a save is wanted, and moves it on. Returns whether there was anything to do.
 */
bool saves_poll(struct job *job);

/* Drops any attempt, and ends the calls that wait for a save with `reason`. */
void saves_end(struct job *job, const struct status *reason);
