/* The trainer's state, which the files of its core share. Nothing else includes this.
 *
 * - calls.c checks each call, and begins it.
 * - joining.c takes the trainer from Join, or from any later JoinResponse, to holding the job's
 * weights.
 * - early_push.c pushes gradients before the call that they are for.
 * - stepping.c takes it through a round, alone or in a team.
 * - requests.c tells the lead what the call wants, and hears and keeps its answers.
 * - trainer.c polls, keeps the deadline, and ends. */
#pragma once

#include "client/core/clips.h"
#include "client/core/control.h"
#include "client/core/deadline.h"
#include "client/core/state_upload.h"
#include "client/core/team.h"
#include "client/core/trainer.h"

enum phase {
    PHASE_IDLE,
    PHASE_JOINING,       /* waiting for JoinResponse */
    PHASE_ATTACHING,     /* to every shard */
    PHASE_RENDEZVOUSING, /* forming the team, if the open round has a new one */
    PHASE_ASKING,        /* waiting for the answer to a comparison, or for leave to store */
    PHASE_PLANNING,      /* in a team: waiting for the plan, which says what to sum */
    PHASE_REDUCING,      /* in a team */
    PHASE_CHECKING,      /* that what it pushed early is what the call has brought */
    PHASE_PUSHING,       /* and waiting for the decision */
    PHASE_COLLECTING,    /* the weights, or the mean gradient */
    PHASE_ALL_GATHERING, /* in a team */
    PHASE_OVER,
};

enum {
    TOPIC_MEAN_RECEIVED = 0 /* as in ComparedValue */
};

/* An early push. */
struct early_push {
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
    struct message *join_response;
    const char *addresses[MAX_SHARDS];
    struct round_id
        settled; /* the round whose outcome it last learnt; its epoch is 0 until it has joined */
    Wire__Standing standing;
    bool has_stepped_unchecked; /* by float16_check_weights() */
    bool owes_collected;      /* the lead is to be sent a Collected, once no more weights are due */
    struct message *progress; /* NULL unless it has set one since the job last moved without it */
    struct exchange exchange;
    struct shard_channel *channels;
    uint32_t channel_count;
    uint64_t channel_lost_ms;
    bool reseating; /* it has asked for another JoinResponse */
    struct team *team;
    uint64_t team_id; /* that it has tried to form; `team` is NULL if that failed at once */

    /* The call in hand. */
    Wire__Goal goal; /* unspecified once there is nothing left to do but pull */
    bool joining;
    bool leaving; /* once the step in hand is settled */
    struct deadline deadline;
    struct state_upload upload;
    uint8_t *selected; /* the tensors to assign, to store or to reduce */
    bool selects;      /* an assignment is of those alone */
    bool overflowed;   /* as in stepwell_arrays */
    void **means;      /* the caller's list, in a reduce; otherwise NULL */
    Wire__Store store;
    struct message *claim;   /* in a comparison */
    struct round_id asked;   /* the round in which it last sent a request */
    struct round_id reduced; /* the round whose mean it has received, in a reduce */
    uint64_t call;           /* as in Ready */

    /* Answers that have ended its calls. They are kept until the next outcome, which shows that
     * every member has had them. */
    struct message *comparison;   /* the last comparison's */
    struct message *later_answer; /* a norm or an error that came after that; or NULL */

    /* The step in hand, which may span several calls. */
    struct round_id pushed;
    bool discarded;   /* what was pushed must not be used, so another attempt is awaited */
    uint8_t *present; /* the tensors that this trainer has for the round */
    uint8_t *planned; /* those that its team pushes, and then those that changed */
    struct clips clips;
    bool measured;           /* a clip has pushed the gradients, or will at the step */
    uint8_t *with_gradients; /* the tensors that had one then */
    bool clipped; /* the last step was shortened, so this one's weights are not worth a bet */
    struct early_push early_push;
    uint32_t skips_in_a_row;
};

static inline const struct model *model_of(const struct trainer *trainer)
{
    return &trainer->setup.spec->model;
}

static inline bool is_trained(const struct trainer *trainer, size_t tensor)
{
    return trainer->setup.spec->tensor_groups[tensor] != GROUP_NONE;
}

static inline bool has_gradient(const struct trainer *trainer, const void *const *gradients,
                                size_t tensor)
{
    return is_trained(trainer, tensor) && gradients[tensor];
}

static inline bool has_pushed(const struct trainer *trainer)
{
    return round_id_compare(trainer->pushed, trainer->control.open) == 0;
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
static inline const Wire__Member *lowest_entry(const struct trainer *trainer)
{
    const Wire__Open *open = control_members(&trainer->control);
    size_t i = 0;
    while (i + 1 < open->n_members && open->members[i]->sitting_out)
        i++;
    return open->members[i];
}

static inline bool is_lowest(const struct trainer *trainer)
{
    return lowest_entry(trainer) == own_entry(trainer);
}

static inline bool is_sitting_out(const struct trainer *trainer)
{
    return trainer->goal == WIRE__GOAL__GOAL_SIT_OUT;
}

/* Whether the call has been decided, and is writing the caller's weights. */
static inline bool is_collecting_weights(const struct trainer *trainer)
{
    return trainer->phase >= PHASE_COLLECTING && trainer->goal != WIRE__GOAL__GOAL_REDUCE &&
           trainer->goal != WIRE__GOAL__GOAL_STORE;
}

/* Whether the clip that is being measured is the call's own, and not an earlier one of its step. */
static inline bool is_last_clip(const struct trainer *trainer)
{
    return trainer->goal == WIRE__GOAL__GOAL_MEASURE &&
           trainer->clips.applied + 1 == trainer->clips.count;
}

/* Whether the call assigns only selected tensors, in the middle of a step. */
static inline bool is_editing(const struct trainer *trainer)
{
    return trainer->goal == WIRE__GOAL__GOAL_ASSIGN && trainer->selects;
}

/* For when the round that the call asked for has had its outcome. */
static inline void note_work(struct trainer *trainer)
{
    if (!is_sitting_out(trainer) && !is_editing(trainer))
        trainer->standing = WIRE__STANDING__STANDING_ESTABLISHED;
}

/* Whether the open round is a store, in which only the storing member may ask for anything. */
static inline bool is_store_open(const struct trainer *trainer)
{
    return control_members(&trainer->control)->store;
}

static inline void forget_clips(struct trainer *trainer)
{
    clips_clear(&trainer->clips);
    trainer->measured = false;
}

/* ---- joining.c */

/* Calls the lead. On failure the trainer still needs freeing. */
bool joining_equip(struct trainer *trainer, struct status *status);
void joining_begin(struct trainer *trainer);

/* After its call to the lead has ended, as a network or a restart may make it. */
bool joining_call_again(struct trainer *trainer, uint64_t now_ms, struct status *status);
bool joining_on_join_response(struct trainer *trainer, struct status *status);

/* Lets go of the team and the routes and, unless they are to be used again, the regions. */
void joining_detach(struct trainer *trainer, bool keep_regions);

/* Once every route has settled on its transport, and the lead has sent an Open and a Heartbeat. */
void joining_finish_attaching(struct trainer *trainer);

/* ---- early_push.c */

/* Lets the routes push what has been offered, if that is due. */
void early_push_release(struct trainer *trainer, uint64_t now_ms);

/* Goes on to PHASE_CHECKING, now that a call has brought the real gradients. */
void early_push_begin_check(struct trainer *trainer);

/* Checks a slice. Once all is checked it leaves PHASE_CHECKING, and has discarded a wrong guess. */
bool early_push_check(struct trainer *trainer, struct status *status);

/* ---- requests.c */

/* Gives the call in hand a name that no earlier answer has in its `calls`. */
void requests_name_call(struct trainer *trainer);

/* Sends the lead a Collected, if it is owed one and the trainer awaits no weights. */
void requests_report_collected(struct trainer *trainer);

/* Sends the lead the call's request for the open round. A clip that is not yet measured in this
 * attempt goes first. */
void requests_send(struct trainer *trainer);

/* Goes on from a reduce whose mean has all arrived, to learn whether every member's has. */
void requests_confirm_mean(struct trainer *trainer);

/* Hears a Decision, and takes it from the lead's link. */
bool requests_on_decision(struct trainer *trainer, struct status *status);

/* Notes that every member has had the answers so far. */
void requests_forget_answers(struct trainer *trainer);

/* ---- stepping.c */

/* Fills `set` with the tensors that the call in hand pushes. */
void stepping_find_present(const struct trainer *trainer, uint8_t *set);

/* Readies the depot to push `present` to the round that `pushed` names. */
void stepping_load_exchange(struct trainer *trainer, Wire__Goal goal, const uint8_t *present,
                            struct team *team);

/* Gives up the push in hand, whether or not a call has begun. */
void stepping_stop_channels(struct trainer *trainer);

/* Has the lead open another attempt, if this trainer has pushed to the one that is open. */
void stepping_take_back(struct trainer *trainer);

/* Ends the call with the error of a Decision that declines it. The trainer stays a member. */
void stepping_refuse(struct trainer *trainer, const Wire__Error *error);

/* Notes who is the lowest rank of the open round. */
void stepping_note_lowest(struct trainer *trainer);

/* Counts the step in hand, whose `skip` is NULL or says why it was skipped. */
bool stepping_record(struct trainer *trainer, const char *skip, struct status *status);

/* Hears the Decision of a round that the trainer has pushed to, or is about to. */
bool stepping_on_decision(struct trainer *trainer, const Wire__Frame *frame, struct status *status);

/* Hears a Rendezvous, a Plan or an TransferGrant. */
bool stepping_on(struct trainer *trainer, const Wire__Frame *frame, uint64_t now_ms,
                 struct status *status);

/* A call that was declined, and has sat its round out, goes on to pull every weight, since the
 * caller's own may be in any tensor. */
void stepping_finish_declined(struct trainer *trainer);

/* Goes as far as it can from PHASE_RENDEZVOUSING on. `channels_idle` is as of this poll. */
void stepping_advance(struct trainer *trainer, bool channels_idle, uint64_t now_ms, bool *active);

/* ---- float16.c */

/* Once a step is over, even a skipped one: fails if a weight is too large for the float16 that it
 * came in. */
bool float16_check_weights(struct trainer *trainer, struct status *status);
