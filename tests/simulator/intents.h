/* What each trainer's call asked of each round. The reference works from these intents, and not
 * from what the lead makes of the trainers' messages. */
#pragma once

#include "tests/simulator/state.h"

enum {
    MAX_STEP_CLIPS = 4
};

struct clip_intent {
    unsigned tensors;
    double max_norm; /* or, if `norm_type` is 0, the factor itself */
    double norm_type;
};

/* A trainer's gradient for one step, which may span several calls. */
struct gradient {
    uint64_t nonce; /* of its elements, and of the buffer's value */
    float rate;
    bool whole;      /* its elements are whole numbers, so that a norm of them is exact */
    bool overflowed; /* as in stepwell_arrays */
    bool weighted;
    float weight;
    uint64_t samples;      /* that the trainer has itself computed it from, as in samples.h */
    size_t means[TENSORS]; /* the reduction whose mean has replaced each tensor; 0 for none */
    struct clip_intent clips[MAX_STEP_CLIPS];
    size_t clip_count;
    bool has_own_factor; /* one of the clips has a factor that the other ranks were not given */
};

/* What one call of a trainer asks of a round. */
struct intent {
    Wire__Goal goal;
    uint64_t call;     /* the call's id, which is unique in the run and never 0 */
    size_t base_state; /* the state that the trainer has; NO_STATE while it joins */
    Wire__Standing standing;
    struct gradient gradient;

    unsigned selected;          /* the tensors to assign, to store or to reduce */
    uint64_t nonce;             /* of the weights to assign or to store, or of the state to load */
    bool keeps_optimizer_state; /* the step gives no list */
    bool edits;                 /* the assignment is of selected tensors, in the middle of a step */

    /* For a store. */
    uint64_t digest;
    bool unanimous;
    unsigned dropped;

    /* For a comparison. */
    uint32_t topic;
    uint8_t value;
    unsigned askers; /* a bit for each rank whose script makes the comparison */
    bool objects;
};

/* The trainers that work in a round, which leaves out any that sit it out. */
struct participants {
    const struct intent *intents[RANKS]; /* NULL for a rank that takes no part */
    const struct intent *lowest;         /* the lowest rank's */
    uint32_t count;
    Wire__Standing standing; /* the highest among them */
};

void intents_begin(void);

/* Records the intent with which a trainer has sent a Ready for this round. */
void intents_record(uint32_t rank, struct round_id round_id, const struct intent *intent);

/* The result points to recorded intents, which are valid until the next one is recorded. */
struct participants intents_find_participants(struct round_id round_id);

/* Returns whether the rank has asked for a unanimous store with this digest. */
bool intents_have_proposed(uint32_t rank, uint64_t digest);
