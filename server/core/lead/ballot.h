/* The lead's side of a round: it holds the plan, counts the shards' votes, and finds the verdict.
 */
#pragma once

#include "kernels/norm.h"
#include "server/core/lead/cluster.h"

/* Starts zeroed, with no plan. */
struct ballot {
    struct message *request; /* the Ready that is the plan; NULL until the members agree */
    struct roll votes;
    struct status refusal; /* the first shard's that could not do as planned */
    uint8_t nonfinite[MAX_TRAINERS / 8];
    bool overflow;

    /* A norm is measured in parts, one for each distinct scale of its tensors, from the least up.
     */
    double scale;     /* of the part in hand */
    struct norm part; /* of the summed gradient, from the votes so far */
    double norm;      /* of the scaled mean, over the parts that are done */
};

static inline const Wire__Ready *ballot_plan(const struct ballot *ballot)
{
    return ballot->request ? message_frame(ballot->request)->ready : NULL;
}

void ballot_clear(struct ballot *ballot);

/* Takes the request, which becomes the plan. */
void ballot_set_plan(struct ballot *ballot, struct message *request, size_t tensor_count);

/* What the shards are to vote on next. It points into the plan, and into `selected`, which has room
 * for a set of tensors. */
Wire__Ready ballot_question(const struct ballot *ballot, size_t tensor_count, uint8_t *selected);

/* Fails if the vote is one that no shard should send. */
bool ballot_add_vote(struct ballot *ballot, uint32_t shard, const Wire__Vote *vote,
                     struct status *status);

/* These two are for when all have voted and none has refused. */

/* Adds the part in hand to `norm`. Returns true if that was the last, and otherwise begins the
 * next. */
bool ballot_add_part(struct ballot *ballot, size_t tensor_count, uint32_t members);

/* For any plan but a norm. The decision points into the plan and into `ranks`. */
Wire__Decision ballot_decide(const struct ballot *ballot, uint32_t ranks[static MAX_TRAINERS]);
