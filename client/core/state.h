/* The trainer's state, which the files of its core share. Nothing else includes this.
 *
 * - calls.c checks each call, and begins it.
 * - joining.c takes the trainer from Join, or from any later Welcome, to holding the job's weights.
 * - guessing.c pushes gradients before the call that they are for.
 * - stepping.c takes it through a round, alone or in a team.
 * - trainer.c polls, keeps the deadline, and ends. */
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
    PHASE_CHECKING,   /* that what it pushed early is what the call has brought */
    PHASE_PUSHING,    /* and waiting for the decision */
    PHASE_COLLECTING, /* the weights */
    PHASE_SPREADING,  /* in a team */
    PHASE_OVER,
};

/* An early push. */
struct guess {
    bool possible; /* `present` is that of a step, so the next step's is likely the same */
    bool begun;    /* and neither checked nor given up */
    uint8_t *offered;
    size_t first;         /* every tensor from here on that `present` has is offered */
    uint64_t release_ms;  /* when the routes next hear of that */
    uint64_t resume_step; /* it makes no guess before then */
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
    bool clipped; /* the last step was shortened, so this one's weights are not worth a bet */
    struct guess guess;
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

static inline const Wire__Member *own_entry(const struct trainer *trainer)
{
    const Wire__Open *open = control_members(&trainer->control);
    size_t i = 0;
    while (i + 1 < open->n_members && open->members[i]->rank != trainer->setup.rank)
        i++;
    return open->members[i];
}

/* Among those who are not sitting out. */
static inline bool is_lowest(const struct trainer *trainer)
{
    const Wire__Open *open = control_members(&trainer->control);
    size_t i = 0;
    while (i + 1 < open->n_members && open->members[i]->sitting_out)
        i++;
    return open->members[i] == own_entry(trainer);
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

/* ---- guessing.c */

/* Lets the routes push what has been offered, if that is due. */
void guessing_release(struct trainer *trainer, uint64_t now_ms);

/* Goes on to PHASE_CHECKING, now that a call has brought the real gradients. */
void guessing_begin_check(struct trainer *trainer);

/* Checks a slice. Once all is checked it leaves PHASE_CHECKING, and has discarded a wrong guess. */
bool guessing_check(struct trainer *trainer, struct status *status);

/* ---- stepping.c */

/* Fills `set` with the tensors that the call in hand pushes. */
void stepping_find_present(const struct trainer *trainer, uint8_t *set);

/* Readies the depot to push `present` to the round that `pushed` names. */
void stepping_load_depot(struct trainer *trainer, Wire__Goal goal, const uint8_t *present,
                         struct team *team);

/* Gives up the push in hand, whether or not a call has begun. */
void stepping_stop_routes(struct trainer *trainer);

/* Has the lead open another attempt, if this trainer has pushed to the one that is open. */
void stepping_take_back(struct trainer *trainer);

/* Counts the step in hand, whose `skip` is NULL or says why it was skipped. */
bool stepping_record(struct trainer *trainer, const char *skip, struct status *status);

/* Hears a Muster, a Plan, an Access or a Decision. */
bool stepping_hear(struct trainer *trainer, const Wire__Frame *frame, uint64_t now_ms,
                   struct status *status);

/* A call that was declined, and has sat its round out, goes on to pull every weight, since the
 * caller's own may be in any tensor. */
void stepping_finish_declined(struct trainer *trainer);

/* Goes as far as it can from PHASE_MUSTERING on. `routes_idle` is as of this poll. */
void stepping_advance(struct trainer *trainer, bool routes_idle, uint64_t now_ms, bool *active);
