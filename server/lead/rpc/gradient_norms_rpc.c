/* GetGradientNorms: has the job's next step measure each tensor's gradient, and waits a little for
 * that. If no step comes, it answers with the last measurement. */
#include <math.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/handlers.h"
#include "server/lead/rpc/pending_rpc.h"

enum {
    STEP_TIMEOUT_MS = 2000,
    DEFAULT_LIMIT = 10,
    MAX_LIMIT = 1000,
};

struct gradient_norms_rpc {
    struct pending_rpc pending;
    char job[MAX_JOB_NAME_BYTES + 1];
    uint64_t measurements; /* that the job had made when the call came */
    uint64_t deadline_ms;
};

/* Sorts NaN first, and then the largest norms. */
static int compare_norms(const void *a, const void *b)
{
    double x = (*(Wire__TensorNorm *const *)a)->norm;
    double y = (*(Wire__TensorNorm *const *)b)->norm;
    if (isnan(x) || isnan(y))
        return !isnan(x) - !isnan(y);
    return (x < y) - (x > y);
}

static bool answer(struct link *link, const struct job *job, struct status *status)
{
    const Wire__GetGradientNormsRequest *request = link_peek(link);
    const struct tensor_norms *measured = &job->tensor_norms;
    Wire__GetGradientNormsResponse response = WIRE__GET_GRADIENT_NORMS_RESPONSE__INIT;
    response.step = measured->step;
    response.norm = measured->total_norm;
    response.tensors =
        message_new_list(link->waiting, &wire__tensor_norm__descriptor, job->model.count);
    if (!response.tensors)
        return fail_memory(status);
    for (size_t i = 0; measured->norms && i < job->model.count; i++) {
        if (job->model.tensors[i]->buffer)
            continue;
        Wire__TensorNorm *entry = response.tensors[response.n_tensors++];
        entry->tensor = job->model.tensors[i]->name;
        entry->norm = measured->norms[i];
    }
    qsort(response.tensors, response.n_tensors, sizeof(Wire__TensorNorm *), compare_norms);
    size_t limit = request->limit ? request->limit : DEFAULT_LIMIT;
    if (response.n_tensors > limit)
        response.n_tensors = limit;
    link_send(link, &response.base, NULL);
    return true;
}

static bool poll_norms(struct pending_rpc *pending, bool *active)
{
    (void)active;
    const struct gradient_norms_rpc *call = (struct gradient_norms_rpc *)pending;
    const struct job *job = job_table_find(pending->cluster, call->job, &pending->failure);
    if (!job)
        return false;
    if (job->tensor_norms.measurements == call->measurements && job->members.count > 0 &&
        pending->cluster->now_ms < call->deadline_ms)
        return true;
    answer(pending->link, job, &pending->failure);
    return false;
}

bool gradient_norms_rpc_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct gradient_norms_rpc), poll_norms,
                                                 NULL};
    const Wire__GetGradientNormsRequest *request = link_peek(link);
    struct job *job = job_table_find(cluster, request->job, status);
    if (!job)
        return false;
    if (request->limit > MAX_LIMIT)
        return fail(status, CODE_OUT_OF_RANGE,
                    "a limit of %u is out of range; ask for %d tensors at most", request->limit,
                    MAX_LIMIT);
    struct gradient_norms_rpc *call = pending_rpc_new(cluster, &kind, link, status);
    if (!call)
        return false;
    text_format(call->job, sizeof call->job, "%s", job->name);
    call->measurements = job->tensor_norms.measurements;
    call->deadline_ms = cluster->now_ms + STEP_TIMEOUT_MS;
    tensor_norms_request(job);
    return true;
}
