#include "server/lead/rpc/calls.h"

#include "common/model/record.h"
#include "common/wire/methods.h"
#include "server/lead/job/admission.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/checkpoint_rpc.h"
#include "server/lead/rpc/handlers.h"
#include "server/lead/rpc/report.h"
#include "server/lead/rpc/search.h"
#include "server/lead/shard_registry.h"

/* ---- The short handlers. Each closes or keeps the link if it succeeds. */

static bool refuse_join(struct cluster *cluster, const char *job, const Wire__Join *join,
                        const struct status *status)
{
    cluster_report(cluster, job, "rank %u (%.100s) was refused: %s", join->rank, join->process,
                   status->message);
    return false;
}

static bool on_join(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__Join *join = message_frame(link->waiting)->join;
    if (!admission_check_join(cluster, join, status))
        return refuse_join(cluster, "", join, status);
    struct job *job = job_table_lookup(cluster, join->job);
    if (!job && admission_check_fresh_start(cluster, join, status))
        job = job_table_add_joined(cluster, join, status);
    if (!job || !admission_join(job, link, join, status))
        return refuse_join(cluster, join->job, join, status);
    link_skip(link);
    return true;
}

static bool on_control(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__Frame *frame = link_peek(link);
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_JOIN:
        return on_join(cluster, link, status);
    case WIRE__FRAME__BODY_RENEW_LEASE:
        return lease_rpc_accept(cluster, link, status);
    case WIRE__FRAME__BODY_PIN_SNAPSHOT:
        return pin_rpc_accept(cluster, link, status);
    default:
        return fail_unexpected(status, frame, "in place of Join");
    }
}

static bool on_get_status(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__GetStatusRequest *request = link_peek(link);
    const struct job *only = *request->job ? job_table_find(cluster, request->job, status) : NULL;
    if (*request->job && !only)
        return false;
    const Wire__GetStatusResponse *response = report_status(link->waiting, cluster, only);
    if (!response)
        return fail_memory(status);
    link_send(link, &response->base, NULL);
    link_close(link, NULL);
    return true;
}

static bool on_list_tensors(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__ListTensorsRequest *request = link_peek(link);
    const struct job *job = job_table_find(cluster, request->job, status);
    if (!job)
        return false;
    struct message *record = job_copy_whole_record(job);
    if (!record)
        return fail_memory(status);
    report_tensors(link, message_record(record), ARRAYS_WEIGHTS | ARRAYS_MOMENTS, false);
    message_free(record);
    link_close(link, NULL);
    return true;
}

static bool on_save_checkpoint(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__SaveCheckpointRequest *request = link_peek(link);
    struct job *job = job_table_find(cluster, request->job, status);
    if (!job)
        return false;
    return save_callers_add(job, link, status);
}

static bool on_restore_checkpoint(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__RestoreCheckpointRequest *request = link_peek(link);
    if (!storage_check(&cluster->setup.storage, status))
        return false;
    struct job *job = job_table_find(cluster, request->job, status);
    if (!job)
        return false;
    return loading_from_checkpoint(job, request->id, link, status);
}

/* ---- Routing */

static const struct {
    const struct rpc_method *method;
    bool (*handle)(struct cluster *cluster, struct link *link, struct status *status);
} METHODS[LEAD_METHODS] = {
    {&METHOD_CONTROL, on_control},
    {&METHOD_FOLLOW, shard_registry_accept},
    {&METHOD_GET_STATUS, on_get_status},
    {&METHOD_LIST_TENSORS, on_list_tensors},
    {&METHOD_READ_TENSOR, read_tensor_rpc_accept},
    {&METHOD_GET_GRADIENT_NORMS, gradient_norms_rpc_accept},
    {&METHOD_CONSOLIDATE, consolidate_rpc_accept},
    {&METHOD_RESTORE, restore_rpc_accept},
    {&METHOD_DELETE_JOB, delete_job_rpc_accept},
    {&METHOD_SAVE_CHECKPOINT, on_save_checkpoint},
    {&METHOD_LIST_CHECKPOINTS, checkpoint_rpc_list},
    {&METHOD_VERIFY_CHECKPOINTS, checkpoint_rpc_verify},
    {&METHOD_RESTORE_CHECKPOINT, on_restore_checkpoint},
    {&METHOD_DELETE_CHECKPOINTS, checkpoint_rpc_delete},
};

const struct rpc_method *lead_method(size_t index)
{
    return METHODS[index].method;
}

void calls_dispatch(struct cluster *cluster, struct link *link, size_t method)
{
    struct status status;
    if (!METHODS[method].handle(cluster, link, &status))
        link_close(link, &status);
}

/* Returns whether the call is a trainer's. A reader's token lets it open a Control call, but only
 * to pin a snapshot. */
static bool is_for_training(const struct link *link, size_t method)
{
    if (lead_method(method) != &METHOD_CONTROL)
        return false;
    return message_frame(link->waiting)->body_case != WIRE__FRAME__BODY_PIN_SNAPSHOT;
}

void calls_accept(struct cluster *cluster, struct link *link, size_t method)
{
    struct status status;
    if (is_for_training(link, method) && !link_check_writer(link, &status))
        link_close(link, &status);
    else if (!search_begin(cluster, link, method))
        calls_dispatch(cluster, link, method);
}
