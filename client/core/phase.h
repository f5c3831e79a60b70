/* The trainer's phases, and the one function that moves it between them.
 *
 * A step of a trainer that has no team goes round this loop:
 *
 *     IDLE -> STARTING -> PUSHING -> COLLECTING -> IDLE
 *
 * A member of a team also passes through PLANNING and TEAM_SUMMING before it pushes, and through
 * ALL_GATHERING after it collects. Until the lead has decided the round, a new attempt sends the
 * trainer back to STARTING. The table in phase.c lists every legal move with its cause. */
#pragma once

#include <stdbool.h>

enum trainer_phase {
    /* No call is in progress. An early push may be. */
    PHASE_IDLE,
    /* The trainer has no channels to the shards, and waits for the lead's JoinResponse. */
    PHASE_JOINING,
    /* Each channel agrees on a transport with its shard, and the trainer waits for an Open. */
    PHASE_ATTACHING,
    /* The call is about to take part in the open round. It stays here only to form a new team, to
     * let another member's store finish, or to wait for the lead to open the next attempt. */
    PHASE_STARTING,
    /* The trainer compares what it pushed early with the gradients that the call has brought. */
    PHASE_CHECKING_EARLY_PUSH,
    /* The trainer has sent a request that needs no push, and waits for the answer. The request is
     * a comparison, or asks for permission to store. */
    PHASE_ASKING,
    /* A member of a team has sent its Ready, and waits for the Plan, which says what to sum. */
    PHASE_PLANNING,
    /* The team sums its gradients with a reduce-scatter. */
    PHASE_TEAM_SUMMING,
    /* The trainer has sent its Ready. It pushes to the shards, and waits for the Decision. */
    PHASE_PUSHING,
    /* The shards send the weights or, in a reduce, the mean gradient. */
    PHASE_COLLECTING,
    /* The members of a team give each other the weights that they have collected. */
    PHASE_ALL_GATHERING,
    /* The trainer has left the job or has failed. It never moves again. */
    PHASE_ENDED,
};

struct trainer;

/* Moves the trainer to the `next` phase. An illegal move is not made. It is recorded as a broken
 * invariant instead, and the poll then fails the trainer. */
void trainer_set_phase(struct trainer *trainer, enum trainer_phase next);

/* Returns whether a call is in progress. */
static inline bool phase_is_busy(enum trainer_phase phase)
{
    return phase != PHASE_IDLE && phase != PHASE_ENDED;
}

/* Returns whether a call is in progress and is past joining, so that it can take part in rounds. */
static inline bool phase_is_in_round(enum trainer_phase phase)
{
    return phase_is_busy(phase) && phase != PHASE_JOINING && phase != PHASE_ATTACHING;
}

/* Returns whether the trainer is contributing to an attempt that the lead has not yet decided. */
static inline bool phase_is_contributing(enum trainer_phase phase)
{
    return phase == PHASE_CHECKING_EARLY_PUSH || phase == PHASE_PLANNING ||
           phase == PHASE_TEAM_SUMMING || phase == PHASE_PUSHING;
}

/* Returns whether the trainer is receiving the result of a decided round, or of a pull. */
static inline bool phase_is_receiving(enum trainer_phase phase)
{
    return phase == PHASE_COLLECTING || phase == PHASE_ALL_GATHERING;
}
