/* Holds the plan of a round, counts the shards' votes on it, and finds the verdict. */
#pragma once

#include "kernels/norm.h"
#include "server/lead/job/gradient_weights.h"

/* Starts zeroed, with no plan. */
struct vote_tally {
    struct message *request;         /* the Ready that is the plan; NULL until the members agree */
    struct message *optimizer_state; /* that the plan points to, or NULL */
    struct gradient_weights weights;
    struct shard_set votes;
    struct status refusal; /* the error of the first shard that could not do as planned */
    uint8_t nonfinite[MAX_TRAINERS / 8]; /* the ranks whose gradients are not finite */
    bool overflow;                       /* a sum is not finite, which is no one rank's fault */

    /* Earlier clips may have given a norm's tensors different scales. So the norm is measured in
     * parts, with one vote for each distinct scale, from the least up. */
    double scale;     /* of the part that is being voted on */
    struct norm part; /* that part's norm of the summed gradient, from the votes so far */
    double norm;      /* of the scaled mean, over the parts that are done */
};

static inline const Wire__Ready *vote_tally_plan(const struct vote_tally *tally)
{
    return tally->request ? message_frame(tally->request)->ready : NULL;
}

/* Frees the plan and forgets the votes. */
void vote_tally_clear(struct vote_tally *tally);

/* Takes the request, which becomes the plan. */
void vote_tally_set_plan(struct vote_tally *tally, struct message *request, size_t tensor_count);

/* Gives the plan a copy of `state`, which may be NULL, in place of its own. Returns false if out of
 * memory. */
bool vote_tally_set_optimizer_state(struct vote_tally *tally, const Wire__OptimizerState *state);

/* Hands that copy over, once the plan is decided. Returns NULL if the plan has none. */
struct message *vote_tally_take_optimizer_state(struct vote_tally *tally);

/* These two count what the members themselves have found, which skips a step as a vote would. */
void vote_tally_add_nonfinite(struct vote_tally *tally, uint32_t rank);
void vote_tally_add_overflow(struct vote_tally *tally);

/* Returns what the shards are to vote on next. It points into the plan, and into `selected`, which
 * has room for a set of tensors. */
Wire__Ready vote_tally_question(const struct vote_tally *tally, size_t tensor_count,
                                uint8_t *selected);

/* Fails if the vote is one that no shard should send. */
bool vote_tally_add_vote(struct vote_tally *tally, uint32_t shard, const Wire__Vote *vote,
                         struct status *status);

/* The remaining two are for when every shard has voted and none has refused. */

/* Adds the part that was voted on to `norm`. Returns true if that was the last part, and otherwise
 * begins the next. */
bool vote_tally_finish_part(struct vote_tally *tally, size_t tensor_count);

/* Returns the decision on any plan but a norm. It points into the plan and into `ranks`. */
Wire__Decision vote_tally_decide(const struct vote_tally *tally,
                                 uint32_t ranks[static MAX_TRAINERS]);
