#include "server/lead/rpc/checkpoint_rpc.h"

#include "common/base/text.h"
#include "common/model/model.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/pending_rpc.h"
#include "stepwell/v1/state.pb-c.h"

struct checkpoint_rpc {
    struct pending_rpc pending;
    struct link *request;
    char retired_job[MAX_JOB_NAME_BYTES + 1]; /* empty unless the call is a DeleteJob */
    uint64_t step;
    bool deletes; /* the storage answers with the checkpoints that it has deleted */
};

static void answer_delete(struct link *link, const char *job, uint64_t step)
{
    Wire__DeleteJobResponse response = WIRE__DELETE_JOB_RESPONSE__INIT;
    response.job = job;
    response.step = step;
    link_send(link, &response.base, NULL);
}

/* A stored job whose checkpoint is deleted leaves the table, so that the lead searches the storage
 * again when the job is next wanted. */
static void note_deletion(struct cluster *cluster, const Wire__Checkpoint *checkpoint)
{
    struct job *job = job_table_lookup(cluster, checkpoint->job);
    if (!job)
        return;
    saves_note_deletion(job, checkpoint->id);
    if (job_is_stored(job) && !job->saves.checkpoint && job->members.count == 0 && !job->loading) {
        struct status reason;
        status_set(&reason, CODE_UNAVAILABLE, "the job's checkpoint was deleted; try again");
        job_table_remove(job, &reason);
    }
}

static void note_damage(struct cluster *cluster, const Wire__Checkpoint *checkpoint)
{
    struct job *job = job_table_lookup(cluster, checkpoint->job);
    if (job)
        saves_note_damage(job, checkpoint->id);
}

static bool poll_call(struct pending_rpc *pending, bool *active)
{
    struct checkpoint_rpc *call = (struct checkpoint_rpc *)pending;
    struct link *request = call->request;
    const Wire__Frame *frame = link_peek(request);
    if (frame && link_has_room(pending->link)) {
        if (frame->body_case == WIRE__FRAME__BODY_CHECKPOINT && !*call->retired_job) {
            link_send(pending->link, &frame->checkpoint->base, NULL);
            if (call->deletes)
                note_deletion(pending->cluster, frame->checkpoint);
            else if (*frame->checkpoint->damage)
                note_damage(pending->cluster, frame->checkpoint);
        }
        link_skip(request);
        *active = true;
    }
    if (!link_at_eof(request))
        return true;
    pending->failure = request->status;
    if (*call->retired_job && request->status.code == CODE_OK)
        answer_delete(pending->link, call->retired_job, call->step);
    else if (*call->retired_job)
        status_set(&pending->failure, request->status.code,
                   "the job is freed, but its checkpoints are not retired: %s; delete it again",
                   request->status.message);
    return false;
}

static void clear_call(struct pending_rpc *pending)
{
    link_close(((struct checkpoint_rpc *)pending)->request, NULL);
}

static struct checkpoint_rpc *forward(struct cluster *cluster, struct link *link,
                                      const Wire__StorageRequest *request, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct checkpoint_rpc), poll_call,
                                                 clear_call};
    struct checkpoint_rpc *call = pending_rpc_new(cluster, &kind, link, status);
    if (call)
        call->request = storage_call(&cluster->setup.storage, request, &call->pending.failure);
    return call;
}

static bool forward_listing(struct cluster *cluster, struct link *link,
                            Wire__StorageRequest__Kind kind, struct status *status)
{
    const Wire__CheckpointsRequest *request = link_peek(link);
    if (*request->job && !name_check("job", request->job, MAX_JOB_NAME_BYTES, status))
        return false;
    Wire__StorageRequest to_storage = storage_request_of(kind, request->job, request->id);
    return forward(cluster, link, &to_storage, status) != NULL;
}

bool checkpoint_rpc_list(struct cluster *cluster, struct link *link, struct status *status)
{
    return forward_listing(cluster, link, WIRE__STORAGE_REQUEST__KIND__KIND_LIST, status);
}

bool checkpoint_rpc_verify(struct cluster *cluster, struct link *link, struct status *status)
{
    return forward_listing(cluster, link, WIRE__STORAGE_REQUEST__KIND__KIND_VERIFY, status);
}

bool checkpoint_rpc_retire(struct cluster *cluster, struct link *link, const char *job,
                           uint64_t step, struct status *status)
{
    if (!cluster->setup.storage.call) {
        answer_delete(link, job, step);
        link_close(link, NULL);
        return true;
    }
    Wire__StorageRequest to_storage =
        storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_RETIRE, job, 0);
    struct checkpoint_rpc *call = forward(cluster, link, &to_storage, status);
    if (call) {
        text_format(call->retired_job, sizeof call->retired_job, "%s", job);
        call->step = step;
    }
    return call != NULL;
}

bool checkpoint_rpc_delete(struct cluster *cluster, struct link *link, struct status *status)
{
    const Wire__DeleteCheckpointsRequest *request = link_peek(link);
    Wire__StorageRequest to_storage =
        storage_request_of(WIRE__STORAGE_REQUEST__KIND__KIND_DELETE, request->job, request->id);
    to_storage.history = request->history;
    if (!name_check("job", request->job, MAX_JOB_NAME_BYTES, status))
        return false;
    struct checkpoint_rpc *call = forward(cluster, link, &to_storage, status);
    if (call)
        call->deletes = true;
    return call != NULL;
}
