/* The serial model: every state that the job has had, in order. A state is known by its index.
 *
 * From the lead, the reference learns only that a round was decided or a load was committed, and
 * when. It works out who was in the round, and what should come of it, from the trainers' intents.
 */
#pragma once

#include "tests/simulator/intents.h"

/* How a state came about. */
struct transition {
    size_t parent;   /* the state that it goes on from; NO_STATE if none */
    size_t replaces; /* the state that a member's load took the place of; otherwise 0 */
    struct round_id round_id;
    size_t round;           /* how many steps and replacements of the state there have been */
    uint64_t calls[RANKS];  /* the calls that worked in its round; 0 for a rank that did not */
    uint64_t nonces[RANKS]; /* of a step's gradients; 0 for a rank that gave none */
    unsigned written;       /* the tensors that its round sends the members */
    bool skipped;
    bool loads_cursor;
    uint64_t digest; /* of a store */

    /* A state inherits these from its parent, which for a reload is the state that was saved. */
    size_t outcome; /* the state left by the last round that sent the members weights */
    size_t
        origin; /* likewise, but not counting assignments of edits, which leave gradients valid */
    unsigned ranks; /* a bit for each rank that worked in the round of `outcome` */
    bool stored;    /* a store has come since that round */
    bool replaced;  /* the origin's weights were assigned or loaded */
};

void reference_begin(void);

/* Returns the latest state. State 0 stands for the time before the job exists. */
size_t reference_now(void);
const struct model_state *reference_state(size_t index);
const struct transition *reference_transition(size_t index);

static inline size_t reference_round(void)
{
    return reference_transition(reference_now())->round;
}

/* Returns how many rounds the job has been through since the last fault, or since all had healed.
 */
static inline size_t reference_rounds_since_fault(void)
{
    return reference_round() - world.fault_round;
}

/* Returns a count that grows whenever the lead decides or answers anything, or commits a load. */
size_t reference_decisions(void);

/* Returns the latest state, from `since` on, that is the same as `state` in full; or NO_STATE. */
size_t reference_find(const struct model_state *state, size_t since);

/* Returns whether one state goes on from another, or is the same. A member's load counts as going
 * on from the states before it that are of no later step. */
bool reference_descends(size_t descendant, size_t ancestor);

/* These return whether two states go on from the same outcome, or from the same origin. */
bool reference_same_outcome(size_t a, size_t b);
bool reference_same_origin(size_t a, size_t b);

/* Takes note of a frame that the lead's process has sent. */
void reference_on_lead_frame(const Wire__Frame *frame);
