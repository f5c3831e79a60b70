/* A simulated training script. script.c makes a trainer's calls, and script_checks.c checks what
 * each call returns.
 *
 * All ranks must make the same calls, so the calls follow from the seed and from the job's state.
 */
#pragma once

#include "client/core/trainer.h"
#include "tests/simulator/checked_query.h"
#include "tests/simulator/loader.h"
#include "tests/simulator/schedule.h"

/* Before script_join(), the owner zeroes the fields up to `query`, and then sets `process`, `rank`
 * and `resumes`. Every state that is named by an index is one of the reference's. */
struct script {
    struct process *process;
    uint32_t rank;
    struct optimizer_spec spec;
    struct trainer *core;
    struct loader loader;
    size_t current_state; /* that the trainer has caught up with; NO_STATE until it has joined */
    bool resumes;
    bool newcomer;        /* it has made no call but its join */
    bool was_expelled;    /* at any time so far */
    uint32_t lead_starts; /* how many leads had started when it did */
    bool finished;        /* it has made its last call, and is to leave */

    /* What the script knows of its standing. Working in a round makes a member established. */
    bool may_have_worked; /* it has worked in a round, whether or not it learnt of that */
    bool has_worked;      /* it has worked in a round, and learnt of it */
    bool fell_behind;     /* it has got Rejoined since the last such round */

    /* The current step. */
    struct schedule schedule;
    size_t next;          /* the schedule's entry for the current call, or for the next */
    bool has_gradient;    /* from a backward pass */
    bool gradient_in_use; /* a call has been given that gradient */
    bool all_out;         /* the last round found every member sitting out */
    bool was_declined;    /* a scheduled call to replace the state was declined */
    bool wants_query;     /* the next call is a read or a save */
    size_t unoffered;     /* how many tensors the backward pass has yet to offer */

    /* The current call, or the last one. */
    Wire__Goal goal;
    struct intent intent; /* its goal becomes sitting out if the call gives way to other ranks' */
    bool is_stray_push;   /* the call is a push_weights that the other ranks do not make */
    bool attached;        /* the trainer has attached to the shards anew, so may have pulled */
    size_t forward_count; /* how many tensors the forward pass has read during the call */
    size_t start_state;   /* the latest state when the call began */
    size_t previous_start_state;
    uint64_t began_ms;
    void *weights[TENSORS];
    const void *gradients[TENSORS];
    void *means[TENSORS];
    struct state_view load_view; /* of `scratch` */
    struct sim_cursor load_cursor;

    struct checked_query query;
    struct sim_optimizer_state optimizer; /* of the step or the load */
    struct model_state memory;            /* its weights, with its gradients in place of moments */
    struct model_state before;            /* its weights when the call began */
    struct model_state scratch;         /* the state that it loads, or room for a reduce's means */
    struct model_state forward_weights; /* the weights that the forward pass has read */
};

/* ---- script.c */

/* Begins the join. Returns false, leaving no core, if there is no memory for one. */
bool script_join(struct script *script);

/* May begin a backward pass that offers its gradients for an early push. */
void script_compute(struct script *script);

/* Goes on with that backward pass. Returns whether there was anything to do. */
bool script_backward(struct script *script);

/* Reads the weights that the current call says it has already written. */
void script_forward(struct script *script);

/* Begins the next call, which may be a query. */
void script_call(struct script *script);

/* Checks a call that has returned and left the trainer a member, and moves on from it. */
void script_finish_call(struct script *script);

/* Returns whether the script has begun a step, and so takes little time between calls. */
static inline bool script_is_mid_step(const struct script *script)
{
    return script->next > 0;
}

/* Returns whether the last call asked to replace the job's whole state. */
static inline bool script_replaces(const struct script *script)
{
    return script->goal == WIRE__GOAL__GOAL_LOAD ||
           (script->goal == WIRE__GOAL__GOAL_ASSIGN && !script->intent.edits);
}

/* ---- script_checks.c */

/* Checks a call that has returned, and sets `current_state`. After a reduce, returns the reduction
 * whose mean the call got; otherwise returns 0. */
size_t script_check_return(struct script *script);

/* Checks the standing that the trainer has told the lead, at the moment that it makes a request. */
void script_check_standing(const struct script *script);
