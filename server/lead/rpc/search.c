#include "server/lead/rpc/search.h"

#include <string.h>

#include "common/wire/methods.h"
#include "server/lead/job/admission.h"
#include "server/lead/job/recovery.h"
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

/* The job that a request needs to be in the cluster. It is read from the checkpoint that the job
 * would resume from or, if there is no such checkpoint, from the one that the request names. */
struct search_target {
    const char *job; /* empty if the request needs none */
    uint64_t checkpoint;
};

static struct search_target target_of(const struct rpc_method *method, const void *request)
{
    const Wire__Frame *frame = request;
    const Wire__ConsolidateRequest *consolidate = request;
    const Wire__RestoreCheckpointRequest *restore = request;
    const Wire__StatePart *part = request;
    if (method == &METHOD_RESTORE && part->part_case == WIRE__STATE_PART__PART_HEADER)
        return (struct search_target){part->header->job, 0};
    if (method == &METHOD_CONTROL && frame->body_case == WIRE__FRAME__BODY_JOIN)
        return (struct search_target){frame->join->job, 0};
    if (method == &METHOD_CONTROL && frame->body_case == WIRE__FRAME__BODY_PIN_SNAPSHOT)
        return (struct search_target){frame->pin_snapshot->job, 0};
    if (method == &METHOD_RESTORE_CHECKPOINT)
        return (struct search_target){restore->job, restore->id};
    if (method == &METHOD_CONSOLIDATE && consolidate->checkpoint)
        return (struct search_target){"", 0};
    /* Any other request names its job in a field of that name, and needs the job unless it is about
     * checkpoints alone. */
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(method->request, "job");
    if (!field || method->request == &wire__checkpoints_request__descriptor ||
        method == &METHOD_DELETE_CHECKPOINTS)
        return (struct search_target){"", 0};
    return (struct search_target){*(const char *const *)((const char *)request + field->offset), 0};
}

/* Returns whether the call would go on from the job's state, rather than replace it or only look.
 * `job` is NULL if the lead does not have it. */
static bool needs_state(const struct rpc_method *method, const void *request, const struct job *job)
{
    const Wire__Frame *frame = request;
    if (method == &METHOD_CONTROL && frame->body_case == WIRE__FRAME__BODY_JOIN)
        return job ? admission_may_resume(job, frame->join)
                   : frame->join->resume || frame->join->run;
    return method == &METHOD_CONTROL || method == &METHOD_CONSOLIDATE ||
           method == &METHOD_READ_TENSOR;
}

struct search {
    struct pending_rpc pending;
    size_t method;
    struct search_target target;
    uint64_t sought; /* the id that is being opened; 0 for the checkpoint to resume from */
    struct manifest_fetch fetch;
};

/* Returns the pending RPC if it is another search for the same job, and otherwise NULL. */
static struct search *as_same_search(struct pending_rpc *pending, const struct search *search)
{
    struct search *other = (struct search *)pending;
    bool is_same = pending->kind == search->pending.kind && other != search &&
                   strcmp(other->target.job, search->target.job) == 0;
    return is_same ? other : NULL;
}

/* Trainers that start together ask for the same job, and the storage is asked once. */
static bool must_wait(const struct search *search)
{
    const struct cluster *cluster = search->pending.cluster;
    struct pending_rpc *pending;
    LIST_FOREACH (pending, &cluster->pending_rpcs, entry) {
        const struct search *other = as_same_search(pending, search);
        if (other && other->fetch.request)
            return true;
    }
    return !backoff_is_over(&cluster->searches, cluster->now_ms, LONGEST_BACKOFF_MS);
}

/* Adds the job whose checkpoint was found. From a retired checkpoint it takes only the model. */
static bool add_found(struct search *search, struct status *status)
{
    struct manifest_fetch *fetch = &search->fetch;
    const Wire__Record *record = manifest_fetch_record(fetch);
    struct job *job = job_table_add_recorded(search->pending.cluster, record, status);
    if (!job)
        return false;
    if (!manifest_fetch_checkpoint(fetch)->retired)
        recovery_set_stored(job, record, manifest_fetch_take_checkpoint(fetch));
    return true;
}

/* Fails every call that waits for this job. Trainers take UNAVAILABLE as a reason to call again. */
static void note_outage(struct search *search, const struct status *cause)
{
    struct cluster *cluster = search->pending.cluster;
    backoff_fail(&cluster->searches, cluster->now_ms);
    status_set(&search->pending.failure, CODE_UNAVAILABLE,
               "the job's checkpoints could not be looked for: %s", cause->message);
    cluster_report(cluster, search->target.job, "%s", search->pending.failure.message);
    struct pending_rpc *pending;
    LIST_FOREACH (pending, &cluster->pending_rpcs, entry)
        if (as_same_search(pending, search))
            pending->failure = search->pending.failure;
}

/* Returns whether the job has checkpoints, but all are damaged or they are of unrelated histories.
 */
static bool is_unresumable(const struct status *failure)
{
    return failure->code == CODE_DATA_LOSS || failure->code == CODE_EXISTS;
}

/* Hands the call on, or fails it. If the job cannot be resumed, only a DeleteJob or a restore may
 * go on, since those are how a user mends that. */
static void conclude(struct search *search, const struct status *outcome)
{
    struct pending_rpc *pending = &search->pending;
    const struct rpc_method *method = lead_method(search->method);
    if (is_unresumable(outcome) && method == &METHOD_DELETE_JOB) {
        if (checkpoint_rpc_retire(pending->cluster, pending->link, search->target.job, 0,
                                  &pending->failure))
            pending->link = NULL;
    } else if (outcome->code == CODE_OK || (outcome->code == CODE_NOT_FOUND && !search->sought) ||
               (is_unresumable(outcome) && method == &METHOD_RESTORE)) {
        calls_dispatch(pending->cluster, pending->link, search->method);
        pending->link = NULL;
    } else {
        status_set(&pending->failure, outcome->code, "%s%s", outcome->message,
                   is_unresumable(outcome) && !search->sought
                       ? "; to start afresh, run `stepwell delete` on the job"
                       : "");
    }
}

static bool poll_search(struct pending_rpc *pending, bool *active)
{
    struct search *search = (struct search *)pending;
    struct manifest_fetch *fetch = &search->fetch;
    struct status status = {CODE_OK, ""};
    if (job_table_lookup(pending->cluster, search->target.job)) {
        conclude(search, &status);
        return false;
    }
    if (!fetch->request && must_wait(search))
        return true;
    bool ok = fetch->request ? manifest_fetch_poll(fetch, pending->cluster, active, &status)
                             : manifest_fetch_begin(fetch, pending->cluster, search->target.job,
                                                    search->sought, NULL, &status);
    if (ok && !fetch->record)
        return true;
    if (!ok && (status.code == CODE_UNAVAILABLE || status.code == CODE_DEADLINE)) {
        note_outage(search, &status);
        return false;
    }
    pending->cluster->searches = (struct backoff){0};
    /* There is nothing to resume from, but the request names a checkpoint of its own. */
    if (!ok && search->sought != search->target.checkpoint &&
        (status.code == CODE_NOT_FOUND || is_unresumable(&status))) {
        search->sought = search->target.checkpoint;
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
    struct search_target target = target_of(lead_method(method), link_peek(link));
    struct status status;
    if (!cluster->setup.storage.call || !name_check("job", target.job, MAX_JOB_NAME_BYTES, &status))
        return false;
    struct job *job = job_table_lookup(cluster, target.job);
    bool wants_state = needs_state(lead_method(method), link_peek(link), job);
    if (job) {
        if (wants_state)
            recovery_retry_failed(job);
        return false;
    }
    struct search *search = pending_rpc_new(cluster, &kind, link, &status);
    if (!search) {
        link_close(link, &status);
        return true;
    }
    search->method = method;
    search->target = target;
    /* A storage that is not mounted looks empty, and a resume must not take that for a new job. */
    if (wants_state)
        search->fetch.storage_id = cluster->setup.storage.id;
    return true;
}
