/* A team is the GPU trainers of a job that are on one machine, which use NCCL to act as one.
 *
 * Before a push, a reduce-scatter leaves each member with the team's sum of the buckets that it
 * carries (see reduce_layout.h). After a step, an all-gather gives every member the weights that
 * each has collected. Both pass through a staging buffer of bounded size, a slice at a time.
 * Neither writes to a gradient, so a team that fails has cost only time.
 *
 * If a function here fails, the caller must break the team and tell the lead. */
#pragma once

#include "client/core/collective.h"
#include "client/core/reduce_layout.h"

/* A team goes through the phases up to TEAM_IDLE once, in order. It can break in any phase. */
enum team_phase {
    TEAM_NEW,
    TEAM_RENDEZVOUSING,      /* it waits for the lead to say that every member is here */
    TEAM_FORMING,            /* NCCL connects the members */
    TEAM_TESTING_REDUCE,     /* known values make a round trip: first a reduce-scatter, */
    TEAM_TESTING_ALL_GATHER, /* and then an all-gather */
    TEAM_IDLE,
    TEAM_REDUCING,
    TEAM_ALL_GATHERING,
    TEAM_VERIFYING, /* the members exchange check words, to show that the all-gather was whole */
    TEAM_BROKEN,
};

/* The exchange, the collective and the link must outlive the team. */
struct team_setup {
    uint64_t id;
    struct reduce_layout_setup layout;
    struct collective *collective;
    struct link *lead;
};

/* The weights of a reduce-scatter. A shard multiplies all that a member pushes by one weight, so
 * each member pushes with the team's mean, and scales its own gradient to make up the difference.
 * For the plain mean nothing is scaled, and each member pushes with its own weight: 0, or none. */
struct team_weights {
    struct gradient_weight pushed;
    float own;
};

struct team;

struct team *team_new(const struct team_setup *setup, struct status *status);

/* Breaks the team, waits for the device, and frees the team, which may be NULL. */
void team_free(struct team *team);

/* Aborts NCCL for good. The segment stays allocated, because channels may still be using it. */
void team_break(struct team *team);

enum team_phase team_phase(const struct team *team);

/* Does a bounded amount of work. Sets `*active` if the team should be polled again at once. */
bool team_poll(struct team *team, uint64_t now_ms, bool *active, struct status *status);

/* Begins to form the team, now that the lead has said that every member is here. */
bool team_on_rendezvous(struct team *team, const Wire__Rendezvous *message, uint64_t now_ms,
                        struct status *status);

/* Begins to sum the `present` parameters, of which this member has gradients for those in `own`.
 * Both sets must last until the all-gather is over. */
bool team_reduce(struct team *team, const uint8_t *present, const uint8_t *own,
                 struct team_weights weights, struct status *status);

/* Returns the weight with which to push the sums of the last reduce-scatter. */
struct gradient_weight team_weight(const struct team *team);

/* Returns whether this member's own gradient was not finite in the last reduce-scatter. */
bool team_met_nonfinite(const struct team *team);

/* Lays the segment out anew, for the channels to collect the summed parameters' weights into. */
void team_prepare_for_weights(struct team *team);

/* Begins to all-gather the weights that the channels have collected. */
void team_all_gather(struct team *team);

/* Returns the set of a shard's buckets that this member carries. */
const uint8_t *team_carried(const struct team *team, uint32_t shard);

/* Returns where the sum or the weights of a carried range lie in this member's segment. */
struct operand team_range(const struct team *team, uint32_t shard,
                          const struct tensor_range *range);
