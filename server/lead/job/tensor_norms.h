/* The norms of a job's mean gradient, for status and for GetGradientNorms.
 *
 * Measuring each tensor's norm costs the shards a pass of its own, so a step does that only if
 * somebody has asked since the last measurement. A step carries no gradient for a tensor that the
 * trainers step, so such a tensor's norm is taken from the reduce that comes before the step. */
#pragma once

#include "server/lead/cluster.h"

struct job;

/* Starts zeroed. */
struct tensor_norms {
    bool wanted;
    /* By tensor, the sum of the squares in the votes so far. NULL unless the open round measures.
     */
    double *squares;

    /* What the open step's reduces have given. */
    double *reduced;    /* by tensor, the norm in the last reduce that had it; NULL if none has */
    bool missed_reduce; /* the last reduce was not measured */

    /* The last measurement. */
    double *norms; /* by tensor; NULL before the first */
    double total_norm;
    uint64_t step;
    uint64_t measurements; /* so far */

    /* The norm of the whole gradient, from that measurement or from a later clip. */
    double latest_norm;
};

void tensor_norms_free(struct tensor_norms *norms);

/* Has the job's next step measure each tensor. */
void tensor_norms_request(struct job *job);

/* Returns whether the shards are to measure each tensor for this plan. */
bool tensor_norms_begin(struct job *job, const Wire__Ready *plan);

void tensor_norms_on_vote(struct job *job, const Wire__Vote *vote);

/* Follows the decision on a plan, and ends any measurement of it. `divisor` turns the summed
 * gradient into the mean. */
void tensor_norms_finish(struct job *job, const Wire__Ready *plan, double divisor);

/* Drops the open round's measurement, if it has one. */
void tensor_norms_cancel(struct job *job);

/* Notes the norm that was measured for a clip. */
void tensor_norms_note_clip(struct job *job, const Wire__Ready *plan, double norm);
