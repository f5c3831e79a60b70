#include "server/lead/rpc/calls.h"

#include <inttypes.h>

#include "common/base/text.h"
#include "common/wire/methods.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/checkpoint_rpc.h"
#include "server/lead/rpc/pending_rpc.h"
#include "server/lead/rpc/read_proxy.h"
#include "server/lead/rpc/report.h"
#include "server/lead/rpc/search.h"
#include "server/lead/shard_registry.h"
#include "server/lead/state/restore_relay.h"

/* ---- Handlers. Each closes the link or keeps it, unless it fails. */

static bool join_job(struct cluster *cluster, struct link *link, const Wire__Join *join,
                     struct status *status)
{
    bool sound = join_check(cluster, join, status);
    struct job *job = sound ? job_table_lookup(cluster, join->job) : NULL;
    if (sound && !job && join_check_new(cluster, join, status))
        job = job_table_add_joined(cluster, join, status);
    if (job && members_add(job, link, join, status)) {
        link_skip(link);
        return true;
    }
    cluster_report(cluster, sound ? join->job : "", "rank %u (%.100s) was refused: %s", join->rank,
                   join->process, status->message);
    return false;
}

static bool control(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__Frame *frame = link_peek(link);
    if (frame->body_case == WIRE__FRAME__BODY_RENEW_LEASE)
        return leases_accept(cluster, link, status);
    if (frame->body_case == WIRE__FRAME__BODY_JOIN)
        return join_job(cluster, link, frame->join, status);
    if (frame->body_case != WIRE__FRAME__BODY_PIN_SNAPSHOT)
        return fail_unexpected(status, frame, "in place of Join");
    struct job *job = job_table_find(cluster, frame->pin_snapshot->job, status);
    return job && pin_rpc_accept(job, link, status);
}

static bool get_status(struct cluster *cluster, struct link *link, struct status *status)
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

static bool list_tensors(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__ListTensorsRequest *request = link_peek(link);
    const struct job *job = job_table_find(cluster, request->job, status);
    if (!job)
        return false;
    Wire__Record record = job_record(job);
    report_tensors(link, &record, job->rule, ARRAYS_WEIGHTS | ARRAYS_MOMENTS, false);
    link_close(link, NULL);
    return true;
}

static bool read_tensor(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__ReadTensorRequest *request = link_peek(link);
    struct job *job = job_table_find(cluster, request->job, status);
    return job && read_tensor_accept(job, link, status);
}

static bool get_gradient_norms(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__GetGradientNormsRequest *request = link_peek(link);
    struct job *job = job_table_find(cluster, request->job, status);
    return job && tensor_norms_accept(job, link, status);
}

static bool delete_now(struct job *job, struct link *link, struct status *status)
{
    struct cluster *cluster = job->cluster;
    const Wire__DeleteJobRequest *request = link_peek(link);
    if (job->member_count > 0 && !request->force)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has %u trainer%s attached; stop them first, or give --force",
                    job->name, job->member_count, job->member_count == 1 ? "" : "s");
    if (saves_is_finishing(job) && !request->force)
        return fail(
            status, CODE_PRECONDITION,
            "job '%s' would lose its last steps, so mend this and try again, or give --force: %s",
            job->name, job->saves.failure.message);
    struct status reason;
    status_set(&reason, CODE_ABORTED, "job '%s' was deleted at step %" PRIu64 " by %s", job->name,
               job->round_id.step, link->peer);
    saves_end(job, &reason);
    if (!checkpoint_rpc_retire(cluster, link, job->name, job->round_id.step, status))
        return false;
    log_line(&cluster->setup.log, LOG_INFO, "%s", reason.message);
    job_table_remove(job, &reason);
    return true;
}

/* A script may delete a job as soon as its trainers have left. That waits for an attempt to save
 * their last steps. */
struct deletion {
    struct pending_rpc pending;
    uint64_t failed_saves; /* the job's, when the call came */
};

static bool poll_deletion(struct pending_rpc *pending, bool *active)
{
    (void)active;
    const Wire__DeleteJobRequest *request = link_peek(pending->link);
    struct job *job = job_table_find(pending->cluster, request->job, &pending->failure);
    if (job && saves_is_finishing(job) &&
        job->saves.failed_count == ((struct deletion *)pending)->failed_saves)
        return true;
    if (job && delete_now(job, pending->link, &pending->failure))
        pending->link = NULL;
    return false;
}

static bool delete_job(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct deletion), poll_deletion, NULL};
    const Wire__DeleteJobRequest *request = link_peek(link);
    struct job *job = job_table_find(cluster, request->job, status);
    if (!job)
        return false;
    leases_expel_cut(job);
    if (!saves_is_finishing(job))
        return delete_now(job, link, status);
    struct deletion *deletion = pending_rpc_new(cluster, &kind, link, status);
    if (deletion)
        deletion->failed_saves = job->saves.failed_count;
    saves_hurry(job);
    return deletion != NULL;
}

static bool save_checkpoint(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__SaveCheckpointRequest *request = link_peek(link);
    struct job *job = job_table_find(cluster, request->job, status);
    return job && saves_add_caller(job, link, status);
}

static bool list_checkpoints(struct cluster *cluster, struct link *link, struct status *status)
{
    return checkpoint_rpc_list(cluster, link, WIRE__STORAGE_REQUEST__KIND__KIND_LIST, status);
}

static bool verify_checkpoints(struct cluster *cluster, struct link *link, struct status *status)
{
    return checkpoint_rpc_list(cluster, link, WIRE__STORAGE_REQUEST__KIND__KIND_VERIFY, status);
}

static bool restore_checkpoint(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__RestoreCheckpointRequest *request = link_peek(link);
    struct job *job = storage_check(&cluster->setup.storage, status)
                          ? job_table_find(cluster, request->job, status)
                          : NULL;
    return job && loading_from_checkpoint(job, request->id, link, status);
}

static const struct {
    const struct rpc_method *method;
    bool (*handle)(struct cluster *cluster, struct link *link, struct status *status);
} METHODS[LEAD_METHODS] = {
    {&METHOD_CONTROL, control},
    {&METHOD_FOLLOW, shard_registry_accept},
    {&METHOD_GET_STATUS, get_status},
    {&METHOD_LIST_TENSORS, list_tensors},
    {&METHOD_READ_TENSOR, read_tensor},
    {&METHOD_GET_GRADIENT_NORMS, get_gradient_norms},
    {&METHOD_CONSOLIDATE, consolidate_accept},
    {&METHOD_RESTORE, restore_relay_accept},
    {&METHOD_DELETE_JOB, delete_job},
    {&METHOD_SAVE_CHECKPOINT, save_checkpoint},
    {&METHOD_LIST_CHECKPOINTS, list_checkpoints},
    {&METHOD_VERIFY_CHECKPOINTS, verify_checkpoints},
    {&METHOD_RESTORE_CHECKPOINT, restore_checkpoint},
    {&METHOD_DELETE_CHECKPOINTS, checkpoint_rpc_delete},
};

const struct rpc_method *lead_method(size_t index)
{
    return METHODS[index].method;
}

void calls_handle(struct cluster *cluster, struct link *link, size_t method)
{
    struct status status;
    if (!METHODS[method].handle(cluster, link, &status))
        link_close(link, &status);
}

void calls_admit(struct cluster *cluster, struct link *link, size_t method)
{
    struct status status;
    const Wire__Frame *frame = lead_method(method) == &METHOD_CONTROL ? link_peek(link) : NULL;
    if (frame && frame->body_case != WIRE__FRAME__BODY_PIN_SNAPSHOT &&
        !link_check_writer(link, &status))
        link_close(link, &status);
    else if (!search_begin(cluster, link, method))
        calls_handle(cluster, link, method);
}
