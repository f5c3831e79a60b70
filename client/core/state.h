/* The trainer's state, which the files of its core share. Nothing else includes this.
 *
 *   calls.c      checks each call, and begins it
 *   joining.c    takes the trainer from Join, or from any later Welcome, to holding the job's
 * weights stepping.c   takes it through a round, alone or in a team trainer.c    polls, keeps the
 * deadline, and ends */
#pragma once

#include "client/core/control.h"
#include "client/core/deadline.h"
#include "client/core/offering.h"
#include "client/core/team.h"
#include "client/core/trainer.h"

enum phase {
    PHASE_IDLE,
    PHASE_JOINING,    /* waiting for Welcome */
    PHASE_ATTACHING,  /* to every shard */
    PHASE_MUSTERING,  /* forming the team, if the open round has a new one */
    PHASE_PLANNING,   /* in a team: waiting for the plan, which says what to sum */
    PHASE_REDUCING,   /* in a team */
    PHASE_PUSHING,    /* and waiting for the decision */
    PHASE_COLLECTING, /* the weights */
    PHASE_SPREADING,  /* in a team */
    PHASE_OVER,
};

struct trainer {
    struct trainer_setup setup;
    enum phase phase;
    struct status failure;
    struct outcome outcome;
    struct control control;
    struct message *welcome;
    const char *addresses[MAX_SHARDS];
    struct stamp
        settled; /* the round whose outcome it last learnt; its epoch is 0 until it has joined */
    struct message *progress; /* NULL unless it has set one since the job last moved without it */
    struct depot depot;
    struct route *routes;
    uint32_t route_count;
    uint64_t route_lost_ms;
    bool reseating; /* it has asked for another Welcome */
    struct team *team;
    uint64_t team_id; /* that it has tried to form; `team` is NULL if that failed at once */

    /* The call in hand. */
    Wire__Goal goal; /* unspecified once there is nothing left to do but pull */
    bool joining;
    bool leaving; /* once the step in hand is settled */
    struct deadline deadline;
    struct offering offering;

    /* The step in hand, which may span several calls. */
    struct stamp pushed;
    bool discarded;   /* what was pushed must not be used, so another attempt is awaited */
    uint8_t *present; /* the tensors that this trainer has for the round */
    uint8_t *planned; /* those that its team pushes, and then those that changed */
    Wire__Clip clips[MAX_CLIPS];
    size_t clip_count;
    uint32_t skips_in_a_row;
};

static inline const struct model *model_of(const struct trainer *trainer)
{
    return &trainer->setup.recipe->model;
}

static inline bool is_trained(const struct trainer *trainer, size_t tensor)
{
    return trainer->setup.recipe->tensor_groups[tensor] != GROUP_NONE;
}

static inline bool has_gradient(const struct trainer *trainer, const void *const *gradients,
                                size_t tensor)
{
    return is_trained(trainer, tensor) && gradients[tensor];
}

static inline bool has_pushed(const struct trainer *trainer)
{
    return stamp_compare(trainer->pushed, trainer->control.open) == 0;
}

static inline bool is_sitting_out(const struct trainer *trainer)
{
    return trainer->goal == WIRE__GOAL__GOAL_SIT_OUT;
}

/* ---- joining.c */

/* Calls the lead. On failure the trainer still needs freeing. */
bool joining_equip(struct trainer *trainer, struct status *status);
void joining_begin(struct trainer *trainer);

/* After its call to the lead has ended, as a network or a restart may make it. */
bool joining_call_again(struct trainer *trainer, uint64_t now_ms, struct status *status);
bool joining_hear_welcome(struct trainer *trainer, struct status *status);

/* Lets go of the team and the routes and, unless they are to be used again, the regions. */
void joining_detach(struct trainer *trainer, bool keep_regions);

/* Once every route has settled on its transport, and the lead has sent an Open and a Heartbeat. */
void joining_finish_attaching(struct trainer *trainer);

/* ---- stepping.c */

/* Counts the step in hand, whose `skip` is NULL or says why it was skipped. */
bool stepping_record(struct trainer *trainer, const char *skip, struct status *status);

/* Hears a Muster, a Plan, an Access or a Decision. */
bool stepping_hear(struct trainer *trainer, const Wire__Frame *frame, uint64_t now_ms,
                   struct status *status);

/* Goes as far as it can from PHASE_MUSTERING on. `routes_idle` is as of this poll. */
void stepping_advance(struct trainer *trainer, bool routes_idle, uint64_t now_ms, bool *active);
