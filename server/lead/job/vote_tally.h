/* The lead's side of a round: it holds the plan, counts the shards' votes, and finds the verdict.
 */
#pragma once

#include "kernels/norm.h"
#include "server/lead/cluster.h"

/* Starts zeroed, with no plan. */
struct vote_tally {
    struct message *request; /* the Ready that is the plan; NULL until the members agree */
    struct shard_set votes;
    struct status refusal; /* the first shard's that could not do as planned */
    uint8_t nonfinite[MAX_TRAINERS / 8];
    bool overflow;

    /* A norm is measured in parts, one for each distinct scale of its tensors, from the least up.
     */
    double scale;     /* of the part in hand */
    struct norm part; /* of the summed gradient, from the votes so far */
    double norm;      /* of the scaled mean, over the parts that are done */
};

static inline const Wire__Ready *vote_tally_plan(const struct vote_tally *tally)
{
    return tally->request ? message_frame(tally->request)->ready : NULL;
}

void vote_tally_clear(struct vote_tally *tally);

/* Takes the request, which becomes the plan. */
void vote_tally_set_plan(struct vote_tally *tally, struct message *request, size_t tensor_count);

/* What the shards are to vote on next. It points into the plan, and into `selected`, which has room
 * for a set of tensors. */
Wire__Ready vote_tally_question(const struct vote_tally *tally, size_t tensor_count,
                                uint8_t *selected);

/* Fails if the vote is one that no shard should send. */
bool vote_tally_add_vote(struct vote_tally *tally, uint32_t shard, const Wire__Vote *vote,
                         struct status *status);

/* These two are for when all have voted and none has refused. */

/* Adds the part in hand to `norm`. Returns true if that was the last, and otherwise begins the
 * next. */
bool vote_tally_add_part(struct vote_tally *tally, size_t tensor_count, uint32_t members);

/* For any plan but a norm. The decision points into the plan and into `ranks`. */
Wire__Decision vote_tally_decide(const struct vote_tally *tally,
                                 uint32_t ranks[static MAX_TRAINERS]);
