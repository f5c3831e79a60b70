/* The serial model: every state that the job has had, in order.
 *
 * From the lead it learns only that a round was decided or a load adopted, and when. Who was in the
 * round, and what should come of it, it works out from what the trainers were asked to do. */
#pragma once

#include "tests/simulator/state.h"

#define NO_STATE SIZE_MAX

/* What a trainer's call brings to a round. */
struct pledge {
    Wire__Goal goal;
    uint64_t nonce;
    size_t base; /* the state that the trainer holds; NO_STATE while it joins */
    float rate;
    double max_norm; /* 0 for no clip */
    double norm_type;
};

/* How a state came about. */
struct passage {
    size_t parent; /* the state that it goes on from; NO_STATE if none */
    struct stamp stamp;
    uint64_t nonces[RANKS]; /* of a step's gradients; 0 for a rank that brought none */
    bool skipped;
    bool replaced; /* its weights were assigned or loaded */
};

void reference_begin(void);

/* State 0 is the void before the job. */
size_t reference_now(void);
const struct state *reference_state(size_t index);
const struct passage *reference_passage(size_t index);

/* The latest state from `since` on that has these weights, or is the same in full; or NO_STATE. */
size_t reference_find_weights(const struct state *state, bool buffer, size_t since);
size_t reference_find(const struct state *state, size_t since);

/* Returns whether the pledge has a gradient for the tensor, and if so writes it. */
bool pledge_gradient(const struct pledge *pledge, size_t tensor, float *gradient);

/* A trainer has sent a Ready for this round. */
void reference_hear_pledge(uint32_t rank, struct stamp stamp, const struct pledge *pledge);

/* The lead's process has sent this. */
void reference_hear_lead(const Wire__Frame *frame);
