/* The serial model: every state that the job has had, in order.
 *
 * From the lead it learns only that a round was decided or a load adopted, and when. Who was in the
 * round, and what should come of it, it works out from what the trainers were asked to do. */
#pragma once

#include "tests/simulator/pledges.h"

/* How a state came about. One that is reloaded from a checkpoint keeps the second group of fields
 * from the state that was saved. */
struct passage {
    size_t parent;   /* the state that it goes on from; NO_STATE if none */
    size_t replaces; /* the state that a member's load took the place of; otherwise 0 */
    struct round_id round_id;
    size_t round;           /* how many steps and replacements of the state there have been */
    uint64_t calls[RANKS];  /* that worked in its round; 0 for a rank that did not */
    uint64_t nonces[RANKS]; /* of a step's gradients, likewise */
    unsigned written;       /* the tensors that its round sends the members */
    bool skipped;
    uint64_t digest; /* of a store */

    size_t outcome; /* the state that the last round with weights for the members left */
    size_t origin;  /* the same, but for assignments of edits, which leave gradients valid */
    unsigned ranks; /* a bit for each that worked in the last round with an outcome */
    bool stored;    /* a store has come since that round */
    bool replaced;  /* the origin's weights were assigned or loaded */
};

void reference_begin(void);

/* State 0 is the void before the job. */
size_t reference_now(void);
const struct state *reference_state(size_t index);
const struct passage *reference_passage(size_t index);

static inline size_t reference_round(void)
{
    return reference_passage(reference_now())->round;
}

/* It grows whenever the lead decides or answers anything, or adopts a state. */
size_t reference_decisions(void);

/* The latest state from `since` on that is the same in full; or NO_STATE. */
size_t reference_find(const struct state *state, size_t since);

/* Whether one state goes on from another, or is the same. A member's load goes on from the states
 * before it that are of no later step. */
bool reference_descends(size_t later, size_t earlier);

/* Whether two states go on from the same outcome, and from the same origin. */
bool reference_same_outcome(size_t a, size_t b);
bool reference_same_origin(size_t a, size_t b);

/* The lead's process has sent this. */
void reference_on_lead(const Wire__Frame *frame);
