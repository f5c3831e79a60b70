/* A training script. script.c makes a trainer's calls, and returns.c checks what each returns.
 *
 * All ranks must make the same calls, so those follow from the seed and from the state in hand. */
#pragma once

#include "client/core/trainer.h"
#include "tests/simulator/inquirer.h"
#include "tests/simulator/schedule.h"

/* Zeroed up to `inquirer`, but for the first two fields and `resumes`. */
struct script {
    struct process *process;
    uint32_t rank;
    struct optimizer_spec spec;
    struct trainer *trainer;
    size_t
        held; /* the reference's state that it has caught up with; NO_STATE until it has joined */
    bool resumes;
    bool newcomer;  /* it has made no call but its join */
    bool put_out;   /* at some time */
    uint32_t leads; /* how many there had been when it started */
    bool finished;  /* it has made its last call, and is to leave */

    /* What it knows of its standing. */
    bool may_have_worked; /* in a round that makes a veteran, whether or not it learnt of that */
    bool has_worked;      /* in one that it did learn of */
    bool fell_behind;     /* since the last such round */

    /* The step in hand. */
    struct schedule schedule;
    size_t next;        /* the entry of the call in hand, or of the next */
    bool has_gradient;  /* from a backward pass */
    bool has_lent;      /* that gradient to a call */
    bool all_out;       /* its last round found every member sitting out */
    bool was_declined;  /* its call to replace the state was declined, and was no intrusion */
    bool wants_inquiry; /* its next call is a read or a save */
    size_t unoffered;   /* the tensors that backward has yet to come to */

    /* The call in hand, or the last. */
    Wire__Goal goal;
    struct pledge pledge; /* its goal is to sit out if the call has given way to the others' */
    bool intruding;       /* it is one that the others do not make */
    bool attached; /* it has attached to the shards anew, so it may have pulled the weights */
    size_t used;   /* the tensors that forward has read during it */
    size_t since;
    size_t prior; /* `since` of the call before */
    uint64_t began_ms;
    void *weights[TENSORS];
    const void *gradients[TENSORS];
    void *means[TENSORS];
    struct view offer_view;

    struct inquirer inquirer;
    struct state memory; /* its weights, and its gradients in place of moments */
    struct state before; /* its weights as the call began */
    struct state offer;  /* the state that it loads, or the room for a reduce's means */
    struct state seen;   /* by forward */
};

/* ---- script.c */

/* Returns false, with no trainer, if there is no memory for one. */
bool script_join(struct script *script);

/* May begin a backward pass that offers its gradients, for script_backward() to go on with. That
 * returns whether there was anything to do. */
void script_compute(struct script *script);
bool script_backward(struct script *script);

/* Reads the weights that a call in hand says that it has written. */
void script_forward(struct script *script);

/* Begins the next call, which may be a query. */
void script_call(struct script *script);

/* Checks a call that has returned and left the trainer a member, and moves on from it. */
void script_finish_call(struct script *script);

/* Whether it has begun a step, and so takes little time over each call. */
static inline bool script_is_mid_step(const struct script *script)
{
    return script->next > 0;
}

/* Whether its last call asked to replace the job's whole state. */
static inline bool script_replaces(const struct script *script)
{
    return script->goal == WIRE__GOAL__GOAL_LOAD ||
           (script->goal == WIRE__GOAL__GOAL_ASSIGN && !script->pledge.edits);
}

/* ---- returns.c */

/* Checks a call that has returned, and finds `held`. After a reduce, returns the reduction whose
 * mean it got; otherwise 0. */
size_t returns_check(struct script *script);

/* Checks the standing that the trainer has told the lead, as it makes a request. */
void returns_check_standing(const struct script *script);
