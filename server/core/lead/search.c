#include "server/core/lead/search.h"

#include <string.h>

#include "common/methods.h"
#include "server/core/lead/calls.h"
#include "server/core/lead/directory.h"
#include "server/core/lead/duty.h"
#include "server/core/lead/inquiry.h"
#include "server/core/lead/opening.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    /* Calls wait out the pause after a failure, so it is short. */
    LONGEST_BACKOFF_MS = 8000
};

/* What a request needs to be in the cluster: a job, from the checkpoint that it would resume
 * from or, if there is no such checkpoint, from a given one. */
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
    if (!field || method->request == &wire__checkpoints_request__descriptor ||
        method == &METHOD_DELETE_CHECKPOINTS)
        return (struct need){"", 0};
    return (struct need){*(const char *const *)((const char *)request + field->offset), 0};
}

/* Whether the call would go on from the job's state, rather than replace it or only look. */
static bool needs_state(const struct rpc_method *method, const void *request)
{
    const Wire__Frame *frame = request;
    if (method == &METHOD_CONTROL)
        return frame->body_case == WIRE__FRAME__BODY_HOLD || frame->join->resume;
    return method == &METHOD_CONSOLIDATE || method == &METHOD_READ_TENSOR;
}

struct search {
    struct duty duty;
    size_t method;
    struct need need;
    uint64_t sought; /* as an Errand's `checkpoint` */
    struct opening opening;
};

/* NULL unless the duty is another search for the same job. */
static struct search *as_fellow(struct duty *duty, const struct search *search)
{
    struct search *other = (struct search *)duty;
    bool is_fellow = duty->kind == search->duty.kind && other != search &&
                     strcmp(other->need.job, search->need.job) == 0;
    return is_fellow ? other : NULL;
}

/* Trainers that start together ask for the same job, and the storage is asked once. */
static bool must_wait(const struct search *search)
{
    const struct cluster *cluster = search->duty.cluster;
    struct duty *duty;
    LIST_FOREACH (duty, &cluster->duties, entry)
        if (as_fellow(duty, search) && as_fellow(duty, search)->opening.errand)
            return true;
    return !backoff_is_over(&cluster->searches, cluster->now_ms, LONGEST_BACKOFF_MS);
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

/* All who wait for the job hear of it. Trainers take UNAVAILABLE as a reason to call again. */
static void note_outage(struct search *search, const struct status *cause)
{
    struct cluster *cluster = search->duty.cluster;
    backoff_fail(&cluster->searches, cluster->now_ms);
    status_set(&search->duty.failure, CODE_UNAVAILABLE,
               "the job's checkpoints could not be looked for: %s", cause->message);
    cluster_report(cluster, search->need.job, "%s", search->duty.failure.message);
    struct duty *duty;
    LIST_FOREACH (duty, &cluster->duties, entry)
        if (as_fellow(duty, search))
            duty->failure = search->duty.failure;
}

/* There are checkpoints, but all are damaged or they are of unrelated histories. */
static bool is_impasse(const struct status *failure)
{
    return failure->code == CODE_DATA_LOSS || failure->code == CODE_EXISTS;
}

/* An impasse stops any call but a DeleteJob or a restore, which are the ways out of it. */
static void conclude(struct search *search, const struct status *outcome)
{
    struct duty *duty = &search->duty;
    const struct rpc_method *method = lead_method(search->method);
    if (is_impasse(outcome) && method == &METHOD_DELETE_JOB) {
        if (inquiry_retire(duty->cluster, duty->link, search->need.job, 0, &duty->failure))
            duty->link = NULL;
    } else if (outcome->code == CODE_OK || (outcome->code == CODE_NOT_FOUND && !search->sought) ||
               (is_impasse(outcome) && method == &METHOD_RESTORE)) {
        calls_handle(duty->cluster, duty->link, search->method);
        duty->link = NULL;
    } else {
        status_set(&duty->failure, outcome->code, "%s%s", outcome->message,
                   is_impasse(outcome) && !search->sought
                       ? "; to start afresh, run `stepwell delete` on the job"
                       : "");
    }
}

static bool poll_search(struct duty *duty, bool *active)
{
    struct search *search = (struct search *)duty;
    struct opening *opening = &search->opening;
    struct status status = {CODE_OK, ""};
    if (directory_lookup(duty->cluster, search->need.job)) {
        conclude(search, &status);
        return false;
    }
    if (!opening->errand && must_wait(search))
        return true;
    bool ok = opening->errand ? opening_poll(opening, duty->cluster, active, &status)
                              : opening_begin(opening, duty->cluster, search->need.job,
                                              search->sought, NULL, &status);
    if (ok && !opening->record)
        return true;
    if (!ok && (status.code == CODE_UNAVAILABLE || status.code == CODE_DEADLINE)) {
        note_outage(search, &status);
        return false;
    }
    duty->cluster->searches = (struct backoff){0};
    if (!ok && search->sought != search->need.checkpoint &&
        (status.code == CODE_NOT_FOUND || is_impasse(&status))) {
        search->sought = search->need.checkpoint;
        opening_clear(opening);
        opening->damage.code = CODE_OK;
        return true;
    }
    if (ok && add_found(search, &status))
        status.code = CODE_OK;
    conclude(search, &status);
    return false;
}

static void clear_search(struct duty *duty)
{
    opening_clear(&((struct search *)duty)->opening);
}

bool search_begin(struct cluster *cluster, struct link *link, size_t method)
{
    static const struct duty_kind kind = {sizeof(struct search), poll_search, clear_search};
    struct need need = need_of(lead_method(method), link_peek(link));
    struct status status;
    if (!cluster->setup.storage.call || !name_check("job", need.job, MAX_JOB_NAME_BYTES, &status))
        return false;
    struct job *job = directory_lookup(cluster, need.job);
    if (job && needs_state(lead_method(method), link_peek(link)))
        job_look_again(job);
    if (job)
        return false;
    struct search *search = duty_new(cluster, &kind, link, &status);
    if (search) {
        search->method = method;
        search->need = need;
        if (needs_state(lead_method(method), link_peek(link)))
            search->opening.storage_id = cluster->setup.storage.id;
    } else {
        link_close(link, &status);
    }
    return true;
}
