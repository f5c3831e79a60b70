/* A training script: which call a trainer makes next, and what must be true when it returns.
 *
 * All ranks must make the same calls, so those follow from the seed and from the state in hand. */
#pragma once

#include "client/core/trainer.h"
#include "tests/simulator/inquirer.h"

/* Zeroed up to `inquirer`, but for the first two fields and `resumes`. */
struct script {
    struct process *process;
    uint32_t rank;
    struct recipe recipe;
    struct trainer *trainer;
    size_t held;     /* the reference's state whose weights it has; NO_STATE until it has joined */
    bool own_buffer; /* it has changed its buffer since */
    bool resumes;
    bool newcomer;
    bool intruding; /* its call is one that the others do not make */
    bool gave_way;  /* its call has become one to sit out */
    bool overruled; /* its last call was declined, though it was no intrusion */
    bool all_out;
    bool put_out;   /* at some time */
    uint32_t leads; /* how many there had been when it started */

    bool has_gradients; /* from a backward pass since the last call */
    size_t unoffered;   /* the tensors that it has yet to come to */
    size_t used;        /* those that forward has read during the call in hand */

    /* The call in hand, or the last. */
    struct pledge pledge;
    size_t since;
    size_t prior; /* `since` of the call before */
    uint64_t began_ms;
    void *weights[TENSORS];
    const void *gradients[TENSORS];
    struct view offer_view;

    struct inquirer inquirer;
    struct state memory; /* its weights, and its gradients in place of moments */
    struct state offer;
    struct state seen; /* by forward */
};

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

/* Checks a call that has returned, and left the trainer a member. */
void script_check(struct script *script);
