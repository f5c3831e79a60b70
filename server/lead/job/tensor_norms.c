#include "server/lead/job/tensor_norms.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/pending_rpc.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    TIMEOUT_MS = 2000,
    DEFAULT_LIMIT = 10,
    MAX_LIMIT = 1000,
};

void tensor_norms_free(struct tensor_norms *tensor_norms)
{
    free(tensor_norms->squares);
    free(tensor_norms->norms);
}

/* With no memory for it, the step simply has none. */
bool tensor_norms_begin(struct job *job, const Wire__Ready *plan)
{
    if (job->tensor_norms.wanted && plan->goal == WIRE__GOAL__GOAL_STEP)
        job->tensor_norms.squares = calloc(job->model.count, sizeof(double));
    return job->tensor_norms.squares != NULL;
}

void tensor_norms_on(struct job *job, const Wire__Vote *vote)
{
    if (job->tensor_norms.squares && vote->n_squares != job->model.count)
        tensor_norms_end(job, 0);
    for (size_t i = 0; job->tensor_norms.squares && i < vote->n_squares; i++)
        job->tensor_norms.squares[i] += vote->squares[i];
}

void tensor_norms_end(struct job *job, uint32_t members)
{
    struct tensor_norms *tensor_norms = &job->tensor_norms;
    double *squares = tensor_norms->squares;
    tensor_norms->squares = NULL;
    if (!squares || members == 0) {
        free(squares);
        return;
    }
    double total = 0;
    for (size_t i = 0; i < job->model.count; i++) {
        total += squares[i];
        squares[i] = sqrt(squares[i]) / members;
    }
    free(tensor_norms->norms);
    job->gradient_norm = sqrt(total) / members;
    *tensor_norms = (struct tensor_norms){.norms = squares,
                                          .norm = job->gradient_norm,
                                          .step = job->round_id.step,
                                          .count = tensor_norms->count + 1};
}

/* ---- The call */

struct asking {
    struct pending_rpc pending;
    char job[MAX_JOB_NAME_BYTES + 1];
    uint64_t count; /* of the job's surveys when it was made */
    uint64_t deadline_ms;
};

static int compare_norms(const void *a, const void *b)
{
    double x = (*(Wire__TensorNorm *const *)a)->norm;
    double y = (*(Wire__TensorNorm *const *)b)->norm;
    return isnan(x) || isnan(y) ? !isnan(x) - !isnan(y) : (x < y) - (x > y);
}

static bool answer(struct link *link, const struct job *job, struct status *status)
{
    const Wire__GetGradientNormsRequest *request = link_peek(link);
    Wire__GetGradientNormsResponse response = WIRE__GET_GRADIENT_NORMS_RESPONSE__INIT;
    response.step = job->tensor_norms.step;
    response.norm = job->tensor_norms.norm;
    response.tensors =
        message_new_list(link->waiting, &wire__tensor_norm__descriptor, job->model.count);
    if (!response.tensors)
        return fail_memory(status);
    for (size_t i = 0; job->tensor_norms.norms && i < job->model.count; i++) {
        if (job->model.tensors[i]->buffer)
            continue;
        response.tensors[response.n_tensors]->tensor = job->model.tensors[i]->name;
        response.tensors[response.n_tensors++]->norm = job->tensor_norms.norms[i];
    }
    qsort(response.tensors, response.n_tensors, sizeof(Wire__TensorNorm *), compare_norms);
    size_t limit = request->limit ? request->limit : DEFAULT_LIMIT;
    response.n_tensors = response.n_tensors < limit ? response.n_tensors : limit;
    link_send(link, &response.base, NULL);
    return true;
}

static bool poll_asking(struct pending_rpc *pending, bool *active)
{
    struct asking *asking = (struct asking *)pending;
    const struct job *job = job_table_find(pending->cluster, asking->job, &pending->failure);
    if (job && job->tensor_norms.count == asking->count && job->member_count > 0 &&
        pending->cluster->now_ms < asking->deadline_ms)
        return true;
    *active = true;
    if (job)
        answer(pending->link, job, &pending->failure);
    return false;
}

bool tensor_norms_accept(struct job *job, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct asking), poll_asking, NULL};
    const Wire__GetGradientNormsRequest *request = link_peek(link);
    if (request->limit > MAX_LIMIT)
        return fail(status, CODE_OUT_OF_RANGE,
                    "a limit of %u is out of range; ask for %d tensors at most", request->limit,
                    MAX_LIMIT);
    struct asking *asking = pending_rpc_new(job->cluster, &kind, link, status);
    if (!asking)
        return false;
    text_format(asking->job, sizeof asking->job, "%s", job->name);
    asking->count = job->tensor_norms.count;
    asking->deadline_ms = job->cluster->now_ms + TIMEOUT_MS;
    job->tensor_norms.wanted = true;
    return true;
}
