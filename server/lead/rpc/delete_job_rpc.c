/* DeleteJob: frees a job, and retires its checkpoints. A script may delete a job as soon as its
 * trainers have left, so the call first waits for one attempt to save their last steps. */
#include <inttypes.h>

#include "server/lead/job_table.h"
#include "server/lead/rpc/checkpoint_rpc.h"
#include "server/lead/rpc/handlers.h"
#include "server/lead/rpc/pending_rpc.h"

struct delete_job_rpc {
    struct pending_rpc pending;
    uint64_t failed_saves; /* that the job had had when the call came */
};

/* Takes the link if it succeeds. */
static bool delete_now(struct job *job, struct link *link, struct status *status)
{
    struct cluster *cluster = job->cluster;
    const Wire__DeleteJobRequest *request = link_peek(link);
    uint32_t trainers = job->members.count;
    if (trainers > 0 && !request->force)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has %u trainer%s attached; stop them first, or give --force",
                    job->name, trainers, trainers == 1 ? "" : "s");
    if (saves_is_finishing(job) && !request->force)
        return fail(
            status, CODE_PRECONDITION,
            "job '%s' would lose its last steps, so mend this and try again, or give --force: %s",
            job->name, job->saves.failure.message);
    struct status reason;
    status_set(&reason, CODE_ABORTED, "job '%s' was deleted at step %" PRIu64 " by %s", job->name,
               job_step(job), link->peer);
    saves_end(job, &reason);
    if (!checkpoint_rpc_retire(cluster, link, job->name, job_step(job), status))
        return false;
    log_line(&cluster->setup.log, LOG_INFO, "%s", reason.message);
    job_table_remove(job, &reason);
    return true;
}

static bool poll_deletion(struct pending_rpc *pending, bool *active)
{
    (void)active;
    const struct delete_job_rpc *call = (struct delete_job_rpc *)pending;
    const Wire__DeleteJobRequest *request = link_peek(pending->link);
    struct job *job = job_table_find(pending->cluster, request->job, &pending->failure);
    if (!job)
        return false;
    if (saves_is_finishing(job) && job->saves.failed_count == call->failed_saves)
        return true;
    if (delete_now(job, pending->link, &pending->failure))
        pending->link = NULL;
    return false;
}

bool delete_job_rpc_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct delete_job_rpc), poll_deletion,
                                                 NULL};
    const Wire__DeleteJobRequest *request = link_peek(link);
    struct job *job = job_table_find(cluster, request->job, status);
    if (!job)
        return false;
    FOR_EACH_MEMBER (member, job)
        lease_remove_if_disconnected(job, member);
    if (!saves_is_finishing(job))
        return delete_now(job, link, status);
    saves_skip_backoff(job);
    struct delete_job_rpc *call = pending_rpc_new(cluster, &kind, link, status);
    if (!call)
        return false;
    call->failed_saves = job->saves.failed_count;
    return true;
}
