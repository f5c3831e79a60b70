/* What the trainers' calls have brought to each round. The reference works from these, and not from
 * what the lead makes of them. */
#pragma once

#include "tests/simulator/state.h"

#define NO_STATE SIZE_MAX

enum {
    MAX_STEP_CLIPS = 4
};

struct pledged_clip {
    unsigned tensors;
    double max_norm; /* or, if `norm_type` is 0, the factor itself */
    double norm_type;
};

/* A trainer's gradient for one step, which may span several calls. */
struct gradient {
    uint64_t nonce; /* also of the buffer's value */
    float rate;
    bool whole;            /* its elements are whole numbers, so that a norm of them is exact */
    bool overflowed;       /* as in stepwell_arrays */
    size_t means[TENSORS]; /* the reduction whose mean has taken each tensor's place; 0 for none */
    struct pledged_clip clips[MAX_STEP_CLIPS];
    size_t clip_count;
    bool has_own_factor; /* one of those has a factor that the other ranks were not given */
};

/* What a trainer's call brings to a round. */
struct pledge {
    Wire__Goal goal;
    uint64_t call; /* no other call of the run has the same, and none has 0 */
    size_t base;   /* the state that the trainer holds; NO_STATE while it joins */
    Wire__Standing standing;
    struct gradient gradient;

    unsigned selected; /* the tensors to assign, to store or to reduce */
    uint64_t nonce;    /* of the weights to assign or to store, or of the state to load */
    bool edits;        /* the assignment is of selected tensors, in the middle of a step */

    uint64_t digest; /* these three are a store's */
    bool unanimous;
    unsigned dropped;

    uint32_t topic; /* these four are a comparison's */
    uint8_t value;
    unsigned askers; /* a bit for each rank whose script makes it */
    bool objects;
};

/* The trainers that are working in a round. */
struct crew {
    const struct pledge *pledges[RANKS];
    const struct pledge *lowest;
    uint32_t count;
    Wire__Standing standing; /* the highest */
};

void pledges_begin(void);

/* A trainer has sent a Ready for this round. */
void pledges_on(uint32_t rank, struct round_id round_id, const struct pledge *pledge);

/* The crew points to the pledges, which last until the next is heard. */
struct crew pledges_find_crew(struct round_id round_id);

/* Whether the rank has asked for a unanimous store with this digest. */
bool pledges_have_proposed(uint32_t rank, uint64_t digest);
