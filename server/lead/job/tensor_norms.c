#include "server/lead/job/tensor_norms.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/bits.h"
#include "server/lead/job/job.h"

void tensor_norms_free(struct tensor_norms *norms)
{
    free(norms->squares);
    free(norms->reduced);
    free(norms->norms);
}

void tensor_norms_request(struct job *job)
{
    job->tensor_norms.wanted = true;
}

static bool is_stepped_by_trainers(const struct job *job, const Wire__Ready *plan, size_t tensor)
{
    return bits_has(plan->present.data, tensor) && !job->model.tensors[tensor]->buffer &&
           plan_rule(plan, tensor) == &trainer_rule;
}

static bool needs_reduce(const struct job *job, const Wire__Ready *plan)
{
    for (size_t i = 0; i < job->model.count; i++)
        if (is_stepped_by_trainers(job, plan, i))
            return true;
    return false;
}

/* A step whose reduce was needed and missed leaves the measurement to the next step. */
static bool should_measure(const struct job *job, const Wire__Ready *plan)
{
    const struct tensor_norms *norms = &job->tensor_norms;
    if (!norms->wanted)
        return false;
    if (plan->goal == WIRE__GOAL__GOAL_STEP)
        return !(norms->missed_reduce && needs_reduce(job, plan));
    return plan->goal == WIRE__GOAL__GOAL_REDUCE;
}

bool tensor_norms_begin(struct job *job, const Wire__Ready *plan)
{
    struct tensor_norms *norms = &job->tensor_norms;
    /* If there is no memory for the sums, the round goes ahead without a measurement. */
    if (should_measure(job, plan))
        norms->squares = calloc(job->model.count, sizeof *norms->squares);
    return norms->squares != NULL;
}

void tensor_norms_on_vote(struct job *job, const Wire__Vote *vote)
{
    double *squares = job->tensor_norms.squares;
    if (!squares)
        return;
    if (vote->n_squares != job->model.count) {
        tensor_norms_cancel(job);
        return;
    }
    for (size_t i = 0; i < vote->n_squares; i++)
        squares[i] += vote->squares[i];
}

static void finish_reduce(struct job *job, const Wire__Ready *plan, double divisor)
{
    struct tensor_norms *norms = &job->tensor_norms;
    if (norms->squares && !norms->reduced)
        norms->reduced = calloc(job->model.count, sizeof *norms->reduced);
    norms->missed_reduce = !norms->squares || !norms->reduced;
    if (norms->missed_reduce)
        return;
    for (size_t i = 0; i < job->model.count; i++)
        if (bits_has(plan->present.data, i))
            norms->reduced[i] = sqrt(norms->squares[i]) / divisor;
}

static void finish_step(struct job *job, const Wire__Ready *plan, double divisor)
{
    struct tensor_norms *norms = &job->tensor_norms;
    free(norms->norms);
    norms->norms = norms->squares;
    norms->squares = NULL;
    double total = 0;
    for (size_t i = 0; i < job->model.count; i++) {
        bool was_reduced = norms->reduced && is_stepped_by_trainers(job, plan, i);
        norms->norms[i] = was_reduced ? norms->reduced[i] : sqrt(norms->norms[i]) / divisor;
        total += norms->norms[i] * norms->norms[i];
    }
    norms->total_norm = norms->latest_norm = sqrt(total);
    norms->step = job_step(job);
    norms->measurements++;
    norms->wanted = false;
}

void tensor_norms_finish(struct job *job, const Wire__Ready *plan, double divisor)
{
    struct tensor_norms *norms = &job->tensor_norms;
    if (plan->goal == WIRE__GOAL__GOAL_REDUCE) {
        finish_reduce(job, plan, divisor);
    } else if (plan->goal == WIRE__GOAL__GOAL_STEP) {
        if (norms->squares)
            finish_step(job, plan, divisor);
        free(norms->reduced);
        norms->reduced = NULL;
        norms->missed_reduce = false;
    }
    tensor_norms_cancel(job);
}

void tensor_norms_cancel(struct job *job)
{
    free(job->tensor_norms.squares);
    job->tensor_norms.squares = NULL;
}

/* Status shows the norm of the whole gradient, so a norm of only some tensors, or of what an
 * earlier clip has left, is passed over. */
void tensor_norms_note_clip(struct job *job, const Wire__Ready *plan, double norm)
{
    for (size_t i = 0; i < job->model.count; i++) {
        bool has_gradient = bits_has(plan->present.data, i) && !job->model.tensors[i]->buffer;
        if (has_gradient && (!bits_has(plan->selected.data, i) || plan_scale(plan, i) != 1))
            return;
    }
    job->tensor_norms.latest_norm = norm;
}
