#include "server/lead/rpc/search.h"

#include <string.h>

#include "common/wire/methods.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/calls.h"
#include "server/lead/rpc/checkpoint_rpc.h"
#include "server/lead/rpc/pending_rpc.h"
#include "server/lead/state/manifest_fetch.h"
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
    if (method == &METHOD_CONTROL && frame->body_case == WIRE__FRAME__BODY_PIN_SNAPSHOT)
        return (struct need){frame->pin_snapshot->job, 0};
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
        return frame->body_case == WIRE__FRAME__BODY_PIN_SNAPSHOT || frame->join->resume;
    return method == &METHOD_CONSOLIDATE || method == &METHOD_READ_TENSOR;
}

struct search {
    struct pending_rpc pending;
    size_t method;
    struct need need;
    uint64_t sought; /* as an StorageRequest's `checkpoint` */
    struct manifest_fetch fetch;
};

/* NULL unless the duty is another search for the same job. */
static struct search *as_fellow(struct pending_rpc *pending, const struct search *search)
{
    struct search *other = (struct search *)pending;
    bool is_fellow = pending->kind == search->pending.kind && other != search &&
                     strcmp(other->need.job, search->need.job) == 0;
    return is_fellow ? other : NULL;
}

/* Trainers that start together ask for the same job, and the storage is asked once. */
static bool must_wait(const struct search *search)
{
    const struct cluster *cluster = search->pending.cluster;
    struct pending_rpc *pending;
    LIST_FOREACH (pending, &cluster->pending_rpcs, entry)
        if (as_fellow(pending, search) && as_fellow(pending, search)->fetch.request)
            return true;
    return !backoff_is_over(&cluster->searches, cluster->now_ms, LONGEST_BACKOFF_MS);
}

static bool add_found(struct search *search, struct status *status)
{
    const Wire__Record *record = message_frame(search->fetch.record)->record;
    struct job *job = job_table_add_recorded(search->pending.cluster, record, status);
    if (job && !manifest_fetch_checkpoint(&search->fetch)->retired) {
        job_set_stored(job, record);
        job->checkpoint = search->fetch.checkpoint;
        search->fetch.checkpoint = NULL;
    }
    return job != NULL;
}

/* All who wait for the job hear of it. Trainers take UNAVAILABLE as a reason to call again. */
static void note_outage(struct search *search, const struct status *cause)
{
    struct cluster *cluster = search->pending.cluster;
    backoff_fail(&cluster->searches, cluster->now_ms);
    status_set(&search->pending.failure, CODE_UNAVAILABLE,
               "the job's checkpoints could not be looked for: %s", cause->message);
    cluster_report(cluster, search->need.job, "%s", search->pending.failure.message);
    struct pending_rpc *pending;
    LIST_FOREACH (pending, &cluster->pending_rpcs, entry)
        if (as_fellow(pending, search))
            pending->failure = search->pending.failure;
}

/* There are checkpoints, but all are damaged or they are of unrelated histories. */
static bool is_impasse(const struct status *failure)
{
    return failure->code == CODE_DATA_LOSS || failure->code == CODE_EXISTS;
}

/* An impasse stops any call but a DeleteJob or a restore, which are the ways out of it. */
static void conclude(struct search *search, const struct status *outcome)
{
    struct pending_rpc *pending = &search->pending;
    const struct rpc_method *method = lead_method(search->method);
    if (is_impasse(outcome) && method == &METHOD_DELETE_JOB) {
        if (checkpoint_rpc_retire(pending->cluster, pending->link, search->need.job, 0,
                                  &pending->failure))
            pending->link = NULL;
    } else if (outcome->code == CODE_OK || (outcome->code == CODE_NOT_FOUND && !search->sought) ||
               (is_impasse(outcome) && method == &METHOD_RESTORE)) {
        calls_handle(pending->cluster, pending->link, search->method);
        pending->link = NULL;
    } else {
        status_set(&pending->failure, outcome->code, "%s%s", outcome->message,
                   is_impasse(outcome) && !search->sought
                       ? "; to start afresh, run `stepwell delete` on the job"
                       : "");
    }
}

static bool poll_search(struct pending_rpc *pending, bool *active)
{
    struct search *search = (struct search *)pending;
    struct manifest_fetch *fetch = &search->fetch;
    struct status status = {CODE_OK, ""};
    if (job_table_lookup(pending->cluster, search->need.job)) {
        conclude(search, &status);
        return false;
    }
    if (!fetch->request && must_wait(search))
        return true;
    bool ok = fetch->request ? manifest_fetch_poll(fetch, pending->cluster, active, &status)
                             : manifest_fetch_begin(fetch, pending->cluster, search->need.job,
                                                    search->sought, NULL, &status);
    if (ok && !fetch->record)
        return true;
    if (!ok && (status.code == CODE_UNAVAILABLE || status.code == CODE_DEADLINE)) {
        note_outage(search, &status);
        return false;
    }
    pending->cluster->searches = (struct backoff){0};
    if (!ok && search->sought != search->need.checkpoint &&
        (status.code == CODE_NOT_FOUND || is_impasse(&status))) {
        search->sought = search->need.checkpoint;
        manifest_fetch_clear(fetch);
        fetch->damage.code = CODE_OK;
        return true;
    }
    if (ok && add_found(search, &status))
        status.code = CODE_OK;
    conclude(search, &status);
    return false;
}

static void clear_search(struct pending_rpc *pending)
{
    manifest_fetch_clear(&((struct search *)pending)->fetch);
}

bool search_begin(struct cluster *cluster, struct link *link, size_t method)
{
    static const struct pending_rpc_kind kind = {sizeof(struct search), poll_search, clear_search};
    struct need need = need_of(lead_method(method), link_peek(link));
    struct status status;
    if (!cluster->setup.storage.call || !name_check("job", need.job, MAX_JOB_NAME_BYTES, &status))
        return false;
    struct job *job = job_table_lookup(cluster, need.job);
    if (job && needs_state(lead_method(method), link_peek(link)))
        job_look_again(job);
    if (job)
        return false;
    struct search *search = pending_rpc_new(cluster, &kind, link, &status);
    if (search) {
        search->method = method;
        search->need = need;
        if (needs_state(lead_method(method), link_peek(link)))
            search->fetch.storage_id = cluster->setup.storage.id;
    } else {
        link_close(link, &status);
    }
    return true;
}
