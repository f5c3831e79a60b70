#include "server/lead/job/tensor_norms.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/bits.h"
#include "server/lead/job/job.h"

void tensor_norms_free(struct tensor_norms *norms)
{
    free(norms->squares);
    free(norms->norms);
}

void tensor_norms_request(struct job *job)
{
    job->tensor_norms.wanted = true;
}

bool tensor_norms_begin(struct job *job, const Wire__Ready *plan)
{
    struct tensor_norms *norms = &job->tensor_norms;
    /* If there is no memory for the sums, the step goes ahead without a measurement. */
    if (norms->wanted && plan->goal == WIRE__GOAL__GOAL_STEP)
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

void tensor_norms_finish(struct job *job, uint32_t members)
{
    struct tensor_norms *norms = &job->tensor_norms;
    if (!norms->squares)
        return;
    free(norms->norms);
    norms->norms = norms->squares;
    norms->squares = NULL;
    double total = 0;
    for (size_t i = 0; i < job->model.count; i++) {
        total += norms->norms[i];
        norms->norms[i] = sqrt(norms->norms[i]) / members;
    }
    norms->total_norm = norms->latest_norm = sqrt(total) / members;
    norms->step = job_step(job);
    norms->measurements++;
    norms->wanted = false;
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
