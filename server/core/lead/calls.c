#include "server/core/lead/calls.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/methods.h"
#include "common/text.h"
#include "server/core/lead/directory.h"
#include "server/core/lead/following.h"
#include "server/core/lead/inquiry.h"
#include "server/core/lead/reading.h"
#include "server/core/lead/report.h"
#include "server/core/lead/upload.h"

/* ---- Handlers. Each closes the link or keeps it, unless it fails. */

static bool join_job(struct cluster *cluster, struct link *link, const Wire__Join *join,
                     struct status *status)
{
    bool sound = join_check(join, status);
    struct job *job = sound ? directory_lookup(cluster, join->job) : NULL;
    if (sound && !job && join_check_new(cluster, join, status))
        job = directory_add_joined(cluster, join, status);
    if (job && roster_add(job, link, join, status)) {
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
    if (frame->body_case == WIRE__FRAME__BODY_HEARTBEAT)
        return leases_accept(cluster, link, status);
    if (frame->body_case == WIRE__FRAME__BODY_JOIN)
        return join_job(cluster, link, frame->join, status);
    if (frame->body_case != WIRE__FRAME__BODY_HOLD)
        return fail_unexpected(status, frame, "in place of Join");
    struct job *job = directory_find(cluster, frame->hold->job, status);
    return job && lending_accept(job, link, status);
}

static bool get_status(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__GetStatusRequest *request = link_peek(link);
    const struct job *only = *request->job ? directory_find(cluster, request->job, status) : NULL;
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
    const struct job *job = directory_find(cluster, request->job, status);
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
    struct job *job = directory_find(cluster, request->job, status);
    return job && read_tensor_accept(job, link, status);
}

static bool get_gradient_norms(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__GetGradientNormsRequest *request = link_peek(link);
    struct job *job = directory_find(cluster, request->job, status);
    return job && survey_accept(job, link, status);
}

static bool delete_job(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__DeleteJobRequest *request = link_peek(link);
    struct job *job = directory_find(cluster, request->job, status);
    if (!job)
        return false;
    leases_expel_cut(job);
    if (job->member_count > 0 && !request->force)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has %u trainer%s attached; stop them first, or give --force",
                    job->name, job->member_count, job->member_count == 1 ? "" : "s");
    struct status reason;
    status_set(&reason, CODE_ABORTED, "job '%s' was deleted at step %" PRIu64 " by %s", job->name,
               job->stamp.step, link->peer);
    saves_end(job, &reason);
    if (!inquiry_retire(cluster, link, job->name, job->stamp.step, status))
        return false;
    log_line(&cluster->setup.log, LOG_INFO, "%s", reason.message);
    directory_remove(job, &reason);
    return true;
}

static bool save_checkpoint(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__SaveCheckpointRequest *request = link_peek(link);
    struct job *job = directory_find(cluster, request->job, status);
    return job && saves_add_caller(job, link, status);
}

static bool list_checkpoints(struct cluster *cluster, struct link *link, struct status *status)
{
    return inquiry_list(cluster, link, WIRE__ERRAND__KIND__KIND_LIST, status);
}

static bool verify_checkpoints(struct cluster *cluster, struct link *link, struct status *status)
{
    return inquiry_list(cluster, link, WIRE__ERRAND__KIND__KIND_VERIFY, status);
}

static bool restore_checkpoint(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__RestoreCheckpointRequest *request = link_peek(link);
    struct job *job = storage_check(&cluster->setup.storage, status)
                          ? directory_find(cluster, request->job, status)
                          : NULL;
    return job && loading_from_checkpoint(job, request->id, link, status);
}

static const struct {
    const struct rpc_method *method;
    bool (*handle)(struct cluster *cluster, struct link *link, struct status *status);
} METHODS[LEAD_METHODS] = {
    {&METHOD_CONTROL, control},
    {&METHOD_FOLLOW, following_accept},
    {&METHOD_GET_STATUS, get_status},
    {&METHOD_LIST_TENSORS, list_tensors},
    {&METHOD_READ_TENSOR, read_tensor},
    {&METHOD_GET_GRADIENT_NORMS, get_gradient_norms},
    {&METHOD_CONSOLIDATE, consolidate_accept},
    {&METHOD_RESTORE, upload_accept},
    {&METHOD_DELETE_JOB, delete_job},
    {&METHOD_SAVE_CHECKPOINT, save_checkpoint},
    {&METHOD_LIST_CHECKPOINTS, list_checkpoints},
    {&METHOD_VERIFY_CHECKPOINTS, verify_checkpoints},
    {&METHOD_RESTORE_CHECKPOINT, restore_checkpoint},
};

const struct rpc_method *lead_method(size_t index)
{
    return METHODS[index].method;
}

static void handle(struct cluster *cluster, struct link *link, size_t method)
{
    struct status status;
    if (!METHODS[method].handle(cluster, link, &status))
        link_close(link, &status);
}

/* ---- Looking in the storage */

/* What a request needs to be in the cluster: a job, from its newest checkpoint or, if it has none
 * that is whole, from a given one. */
struct need {
    const char *job; /* empty for nothing */
    uint64_t checkpoint;
};

static struct need need_of(const struct rpc_method *method, const void *request)
{
    const Wire__Frame *frame = request;
    const Wire__ConsolidateRequest *consolidate = request;
    const Wire__RestoreCheckpointRequest *restore = request;
    const Wire__StatePart *part = request;
    if (method == &METHOD_RESTORE && part->part_case == WIRE__STATE_PART__PART_HEADER)
        return (struct need){part->header->job, 0};
    if (method == &METHOD_CONTROL && frame->body_case == WIRE__FRAME__BODY_JOIN)
        return (struct need){frame->join->job, 0};
    if (method == &METHOD_CONTROL && frame->body_case == WIRE__FRAME__BODY_HOLD)
        return (struct need){frame->hold->job, 0};
    if (method == &METHOD_RESTORE_CHECKPOINT)
        return (struct need){restore->job, restore->id};
    if (method == &METHOD_CONSOLIDATE && consolidate->checkpoint)
        return (struct need){"", 0};
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(method->request, "job");
    if (!field || method->request == &wire__checkpoints_request__descriptor)
        return (struct need){"", 0};
    return (struct need){*(const char *const *)((const char *)request + field->offset), 0};
}

struct search {
    struct duty duty;
    size_t method;
    struct need need;
    uint64_t sought; /* as an Errand's `checkpoint` */
    struct opening opening;
};

static bool is_sought_by_another(const struct search *search)
{
    const struct duty *duty;
    LIST_FOREACH (duty, &search->duty.cluster->duties, entry) {
        const struct search *other = (const struct search *)duty;
        if (duty->kind == search->duty.kind && other->opening.errand &&
            strcmp(other->need.job, search->need.job) == 0)
            return true;
    }
    return false;
}

static bool add_found(struct search *search, struct status *status)
{
    const Wire__Record *record = message_frame(search->opening.record)->record;
    struct job *job = directory_add_recorded(search->duty.cluster, record, status);
    if (job && !opening_checkpoint(&search->opening)->retired) {
        job_set_stored(job, record);
        job->checkpoint = search->opening.checkpoint;
        search->opening.checkpoint = NULL;
    }
    return job != NULL;
}

/* Damage stops any call but a DeleteJob or a Restore, which are the ways out of it. */
static bool conclude_search(struct search *search, const struct status *failure)
{
    struct duty *duty = &search->duty;
    const struct rpc_method *method = lead_method(search->method);
    bool damaged = failure && failure->code == CODE_DATA_LOSS;
    if (damaged && method == &METHOD_DELETE_JOB) {
        if (inquiry_retire(duty->cluster, duty->link, search->need.job, 0, &duty->failure))
            duty->link = NULL;
    } else if (!failure || (failure->code == CODE_NOT_FOUND && !search->sought) ||
               (damaged && method == &METHOD_RESTORE)) {
        handle(duty->cluster, duty->link, search->method);
        duty->link = NULL;
    } else {
        status_set(&duty->failure, failure->code, "%s%s", failure->message,
                   damaged && !search->sought
                       ? "; to start afresh, run `stepwell delete` on the job"
                       : "");
    }
    return false;
}

/* Trainers that start together ask for the same job, and the storage is asked once. */
static bool poll_search(struct duty *duty, bool *active)
{
    struct search *search = (struct search *)duty;
    struct opening *opening = &search->opening;
    struct status status;
    if (directory_lookup(duty->cluster, search->need.job))
        return conclude_search(search, NULL);
    if (!opening->errand && is_sought_by_another(search))
        return true;
    bool ok = opening->errand ? opening_poll(opening, duty->cluster, active, &status)
                              : opening_begin(opening, duty->cluster, search->need.job,
                                              search->sought, 0, &status);
    if (!ok && search->sought != search->need.checkpoint &&
        (status.code == CODE_NOT_FOUND || status.code == CODE_DATA_LOSS)) {
        search->sought = search->need.checkpoint;
        opening_clear(opening);
        opening->damage.code = CODE_OK;
        ok = true;
    }
    if (ok && !opening->record)
        return true;
    return conclude_search(search, ok && add_found(search, &status) ? NULL : &status);
}

static void clear_search(struct duty *duty)
{
    opening_clear(&((struct search *)duty)->opening);
}

void calls_admit(struct cluster *cluster, struct link *link, size_t method)
{
    static const struct duty_kind kind = {sizeof(struct search), poll_search, clear_search};
    struct need need = need_of(lead_method(method), link_peek(link));
    struct status status;
    const Wire__Frame *frame = lead_method(method) == &METHOD_CONTROL ? link_peek(link) : NULL;
    if (frame && frame->body_case != WIRE__FRAME__BODY_HOLD && !link_check_writer(link, &status)) {
        link_close(link, &status);
        return;
    }
    if (!cluster->setup.storage.call || !name_check("job", need.job, MAX_JOB_NAME_BYTES, &status) ||
        directory_lookup(cluster, need.job)) {
        handle(cluster, link, method);
        return;
    }
    struct search *search = duty_new(cluster, &kind, link, &status);
    if (!search) {
        link_close(link, &status);
        return;
    }
    search->method = method;
    search->need = need;
}
