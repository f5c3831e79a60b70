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
    struct norm norm;
};

static inline const Wire__Ready *ballot_plan(const struct ballot *ballot)
{
    return ballot->request ? message_frame(ballot->request)->ready : NULL;
}

void ballot_clear(struct ballot *ballot);

/* Fails if the vote is one that no shard should send. */
bool ballot_add_vote(struct ballot *ballot, uint32_t shard, const Wire__Vote *vote,
                     struct status *status);

/* Once all have voted and none has refused. The decision points into the plan and into `ranks`. */
Wire__Decision ballot_decide(const struct ballot *ballot, uint32_t members,
                             uint32_t ranks[static MAX_TRAINERS]);
