/* The first phase of replacing a job's state, in which the shards take the new state in.
 *
 * Every shard takes its share in beside the state that it has, while training goes on. Only when
 * all have it does load_commit.c tell them to switch, so a load that fails leaves the job as it
 * was. */
#pragma once

#include "server/lead/state/manifest_fetch.h"
#include "server/lead/state/restore_relay.h"
#include "server/lead/state/transfer_tracker.h"

struct job;

enum load_source {
    LOAD_FROM_CHECKPOINT,
    LOAD_FROM_CALLER, /* of Restore, through the lead */
    LOAD_FROM_MEMBER, /* the lowest rank, which uploads to the shards itself */
};

/* Who wants the load. This decides what the members are told, and whether the history branches. */
enum load_reason {
    LOAD_PLANNED, /* the members, in the open round */
    LOAD_ASKED,   /* a caller of Restore or RestoreCheckpoint */
    LOAD_NEEDED,  /* nobody, but the job is stored and the shards need its state */
};

struct loading {
    enum load_source source;
    struct link *caller; /* NULL unless the load was asked for */
    /* The job has no state to lose, so the shards write straight into their partitions. No member
     * can be admitted meanwhile. */
    bool in_place;
    struct transfer_tracker transfer;
    /* These two are of the latest transfer. */
    struct message *optimizer_state; /* NULL if the job keeps its own */
    struct message *assignment;      /* with the cursor that the load brings, or NULL */
    struct message *spans;           /* a Record of all that travels, under the job's map */

    /* From a checkpoint. */
    struct manifest_fetch fetch;
    bool may_fall_back; /* no id was given, so an older checkpoint will do for a damaged one */

    /* From a caller. */
    struct message *callers_record;
    struct restore_relay relay;
};

/* `loading` may be NULL. */
static inline bool loading_is_in_place(const struct loading *loading)
{
    return loading && loading->in_place;
}

static inline enum load_reason loading_reason(const struct loading *loading)
{
    if (loading->source == LOAD_FROM_MEMBER)
        return LOAD_PLANNED;
    return loading->caller ? LOAD_ASKED : LOAD_NEEDED;
}

/* Begins to load the checkpoint with this id or, for an id of 0, the one to resume from. Takes the
 * caller's link, which may be NULL, if it succeeds. */
bool loading_from_checkpoint(struct job *job, uint64_t id, struct link *caller,
                             struct status *status);

/* Begins to load a state whose elements are the caller's next messages. Takes the link and the
 * checked record if it succeeds. */
bool loading_from_caller(struct job *job, struct message *record, struct link *caller,
                         struct status *status);

/* Begins the load that is the open round's plan. */
bool loading_from_member(struct job *job, struct status *status);

/* Returns the record of the state that is being loaded, or NULL while its manifest is being read.
 */
const Wire__Record *loading_record(const struct job *job);

void loading_on_progress(struct job *job, uint32_t shard, const Wire__TransferProgress *progress);

enum load_progress {
    LOAD_WAITING,  /* there was nothing to do */
    LOAD_ADVANCED, /* there was, and there may be more */
    LOAD_COMPLETE, /* every shard has its share, so the caller must call load_commit() */
    LOAD_FAILED,   /* the status says why, and the caller must call recovery_on_load_failed() */
};

/* The job must have a load. */
enum load_progress loading_poll(struct job *job, struct status *status);

/* These two hand over the Frame that describes the loaded checkpoint, and the caller's link. Each
 * is NULL if the load has none. */
struct message *loading_take_checkpoint(struct job *job);
struct link *loading_take_caller(struct job *job);

/* Hands over the description of the loaded optimizer state, or NULL if the job keeps its own. */
struct message *loading_take_optimizer_state(struct job *job);

/* Hands over an Assignment with the loaded cursor, or NULL if the state has none. */
struct message *loading_take_assignment(struct job *job);

/* Frees a load whose caller has been taken. */
void loading_free(struct job *job);

/* Gives up the job's load, if it has one, and ends the call of its caller with `reason`. */
void loading_cancel(struct job *job, const struct status *reason);
