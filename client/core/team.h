/* A team is the co-located GPU trainers of a job, working as one by NCCL.
 *
 * Before a push they *reduce*: each member is left with the team's sum of the buckets that it
 * carries. After a step they *spread* the weights that each has collected. Both go through a window
 * of bounded size, and neither writes a gradient, so a team that fails has cost only time. */
#pragma once

#include "client/core/collective.h"
#include "client/core/reduce_layout.h"

enum team_phase {
    TEAM_NEW,
    TEAM_RENDEZVOUSING, /* waiting for the lead to say that all are here */
    TEAM_FORMING,
    TEAM_CHECKING,
    TEAM_IDLE,
    TEAM_REDUCING,
    TEAM_ALL_GATHERING,
    TEAM_SEALING, /* making sure that what was spread is whole */
    TEAM_BROKEN,
};

struct team_setup {
    uint64_t id;
    struct reduce_layout_setup reduce_layout;
    struct collective *collective;
    struct link *lead;
};

struct team;

struct team *team_new(const struct team_setup *setup, struct status *status);
void team_free(struct team *team);

/* Stops NCCL for good. The line stays, for routes that are still using it. */
void team_break(struct team *team);

enum team_phase team_phase(const struct team *team);

/* If a function fails, the caller breaks the team and tells the lead. */

bool team_on_rendezvous(struct team *team, const Wire__Rendezvous *rendezvous, uint64_t now_ms,
                        struct status *status);

/* Begins to sum the `present` parameters. This member has gradients for those in `own`. Both sets
 * must last until the weights have been spread. */
bool team_reduce(struct team *team, const uint8_t *present, const uint8_t *own,
                 struct status *status);

/* Makes the line ready for the routes to collect those parameters' weights into; then begins to
 * spread them. */
void team_expect(struct team *team);
void team_all_gather(struct team *team);

/* Sets `*active` if it should be polled again without waiting. */
bool team_poll(struct team *team, uint64_t now_ms, bool *active, struct status *status);

/* For the routes: what this member carries, and where its sums or its weights are. */
const uint8_t *team_carried(const struct team *team, uint32_t shard);
struct operand team_range(const struct team *team, uint32_t shard,
                          const struct tensor_range *range);

/* Whether this member's own gradient was not finite in the last reduce. */
bool team_met_nonfinite(const struct team *team);
