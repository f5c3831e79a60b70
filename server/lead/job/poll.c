#include "server/lead/job/poll.h"

#include "server/lead/job/admission.h"
#include "server/lead/job/attempts.h"
#include "server/lead/job/invariants.h"
#include "server/lead/job/member_messages.h"
#include "server/lead/job/recovery.h"
#include "server/lead/job/two_phase_commit.h"
#include "server/lead/state/load_commit.h"

/* ---- The shards' messages */

static bool on_created(struct job *job, uint32_t shard, const Wire__Frame *frame,
                       struct status *status)
{
    if (!partitions_on_created(job, shard, frame, status))
        return false;
    if (frame->created->error) {
        struct status refusal;
        status_from_shard(&refusal, shard, frame->created->error);
        if (job->loading)
            recovery_on_load_failed(job, &refusal);
        else
            recovery_tear_down(job, &refusal);
    }
    return true;
}

static bool on_vote(struct job *job, uint32_t shard, const Wire__Frame *frame,
                    struct status *status)
{
    partitions_note_bytes(job, shard, frame->vote->bytes);
    /* A vote on an attempt that has been given up counts for nothing. */
    if (round_id_compare(frame_round_id(frame), job->round.id) < 0)
        return true;
    tensor_norms_on_vote(job, frame->vote);
    return vote_tally_add_vote(&job->round.tally, shard, frame->vote, status);
}

static bool on_fault_report(struct job *job, uint32_t shard, const Wire__Frame *frame,
                            struct status *status)
{
    const Wire__FaultReport *report = frame->fault_report;
    if (!report->error)
        return fail_unexpected(status, frame, "with no error");
    struct status fault;
    status_from_shard(&fault, shard, report->error);
    if (report->broken_invariant) {
        recovery_fail_internally(job, &fault);
    } else if (!report->session) {
        recovery_on_partition_lost(job, fault.message);
    } else {
        FOR_EACH_MEMBER (member, job)
            if (member->session == report->session)
                members_remove(job, member, &fault);
    }
    return true;
}

bool job_on_shard_message(struct job *job, uint32_t shard, const Wire__Frame *frame,
                          struct status *status)
{
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_CREATED:
        return on_created(job, shard, frame, status);
    case WIRE__FRAME__BODY_VOTE:
        return on_vote(job, shard, frame, status);
    case WIRE__FRAME__BODY_APPLYING:
        partitions_on_applying(job, shard, frame->applying);
        return true;
    case WIRE__FRAME__BODY_FAULT_REPORT:
        return on_fault_report(job, shard, frame, status);
    case WIRE__FRAME__BODY_TRANSFER_PROGRESS:
        saves_on_progress(job, shard, frame->transfer_progress);
        loading_on_progress(job, shard, frame->transfer_progress);
        return true;
    default:
        return fail_unexpected(status, frame, "from a shard");
    }
}

/* ---- Polling */

/* Does the next thing that training needs: a state to load, partitions to create, an attempt to
 * open or a round to decide. Returns whether there was anything to do. */
static bool advance(struct job *job)
{
    if (recovery_poll_reload(job))
        return true;
    bool is_whole = cluster_is_whole(job->cluster);
    if (job->partitions.phase == PARTITIONS_NONE) {
        bool can_start = job->residency.state == JOB_EMPTY && admission_has_gathered(job);
        if (!is_whole || !(can_start || job->loading))
            return false;
        partitions_create(job);
        return true;
    }
    if (job->partitions.phase != PARTITIONS_READY)
        return false;
    if (attempts_advance(job))
        return true;
    return is_whole && two_phase_commit_advance(job);
}

static bool advance_fully(struct job *job)
{
    bool active = false;
    while (advance(job))
        active = true;
    return active;
}

static bool poll_loading(struct job *job)
{
    if (!job->loading)
        return false;
    struct status status;
    enum load_progress progress = loading_poll(job, &status);
    if (progress == LOAD_FAILED)
        recovery_on_load_failed(job, &status);
    else if (progress == LOAD_COMPLETE)
        load_commit(job);
    return progress != LOAD_WAITING;
}

static void check_invariants(struct job *job)
{
    struct status status;
    bool has_tripped = job_has_failed(job) && job->residency.failure.code == CODE_INTERNAL;
    if (!has_tripped && !invariants_check_job(job, &status))
        recovery_fail_internally(job, &status);
}

bool job_poll(struct job *job)
{
    waiting_count_time(job);
    bool active = member_messages_poll(job);
    active |= advance_fully(job);

    active |= poll_loading(job);
    /* Callers that came while a failed job was being restored have nothing to wait for if the
     * restore has failed too. */
    if (job_has_failed(job) && job_has_callers(job))
        recovery_end_calls(job, &job->residency.failure);
    /* The members must be told of a loaded state before any more of their messages are taken. */
    advance_fully(job);

    /* The check comes before the saves too, so that none begins or commits in a broken job. */
    check_invariants(job);
    active |= saves_poll(job);
    active |= snapshot_pins_poll(job);
    check_invariants(job);

    waiting_warn(job);
    return active;
}
