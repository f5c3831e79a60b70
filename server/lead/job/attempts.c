#include "server/lead/job/attempts.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/bits.h"
#include "server/lead/job/admission.h"

static void send_join_response(const struct job *job, const struct member *member)
{
    const struct cluster *cluster = job->cluster;
    const char *gpus[MAX_SHARDS];
    for (size_t shard = 0; shard < cluster->setup.shards; shard++)
        gpus[shard] = cluster->peers[shard].gpu;
    Wire__JoinResponse response = WIRE__JOIN_RESPONSE__INIT;
    response.session = member->session;
    response.map = job->map;
    response.empty = !job_is_resident(job);
    response.was_absent = member->was_absent;
    response.addresses = cluster->addresses;
    response.gpus = gpus;
    response.n_addresses = response.n_gpus = cluster->setup.shards;
    response.last = (Wire__Outcome *)&job->metadata.last_outcome;
    response.progress = (Wire__Progress *)job_progress(job);
    response.has_storage = cluster->setup.storage.call != NULL;
    response.save_trial_latest = cluster->setup.storage.save_trial_latest;
    response.assignment = message_assignment(job->sampling.assignment);
    frame_send(member->link, job->round.id, &response.base, NULL);
}

static void send_open(const struct job *job)
{
    Wire__Member entries[MAX_TRAINERS];
    Wire__Member *list[MAX_TRAINERS];
    Wire__Open open = WIRE__OPEN__INIT;
    open.members = list;
    open.store = job->stores.phase == STORE_OPEN;
    open.storing_rank = open.store ? job->stores.rank : 0;
    FOR_EACH_MEMBER (member, job) {
        if (!member_is_admitted(member))
            continue;
        Wire__Member *entry = &entries[member->rank];
        *entry = (Wire__Member)WIRE__MEMBER__INIT;
        entry->rank = member->rank;
        entry->session = member->session;
        entry->gradient_dtype = (Wire__Dtype)member->dtypes.gradient;
        entry->weight_dtype = (Wire__Dtype)member->dtypes.weight;
        entry->sitting_out = member->sitting_out;
        entry->team = member->nccl.team.id;
        entry->gpu = member->nccl.team.id ? member->gpu : "";
        list[open.n_members++] = entry;
    }
    cluster_broadcast(job->cluster, job->round.id, &open.base);

    /* A session's id is its trainer's proof at the shards, so the trainers' copy has none. */
    for (size_t i = 0; i < open.n_members; i++)
        list[i]->session = 0;
    uint8_t assigned[MAX_TENSORS / 8];
    open.assigned = (ProtobufCBinaryData){bits_bytes(job->model.count), assigned};
    memset(assigned, 0, open.assigned.len);
    for (size_t i = 0; i < job->model.count; i++)
        if (job->metadata.counters.arrays[i] & ARRAYS_WEIGHTS)
            bits_add(assigned, i);
    FOR_EACH_MEMBER (member, job)
        if (member_is_admitted(member))
            frame_send(member->link, job->round.id, &open.base, NULL);
}

/* Gives up the open attempt, and opens the next for the members that there are now. */
static void open_next_attempt(struct job *job)
{
    stores_begin_attempt(job);
    bool had_work = (job->round.attempt_reasons & ATTEMPT_PUSH_DISCARDED) || job_plan(job) ||
                    members_count_requests(job) > 0;
    bool is_retry = had_work && job_is_resident(job) && job->stores.phase != STORE_OPEN;

    if (job->loading && job->loading->source == LOAD_FROM_MEMBER)
        loading_cancel(job, NULL);
    tensor_norms_cancel(job);
    waiting_restart(job);
    FOR_EACH_MEMBER (member, job)
        member_drop_request(job, member);
    unsigned reasons = job_round_next_attempt(job, is_retry);

    if (cluster_is_whole(job->cluster) && admission_has_gathered(job))
        members_forget_departure(job);
    FOR_EACH_MEMBER (member, job) {
        if (admission_can_admit(job, member)) {
            member_admit(job, member, admission_is_early(job, member));
            send_join_response(job, member);
        }
    }
    if (reasons & (ATTEMPT_MEMBERS_CHANGED | ATTEMPT_TEAMS_CHANGED))
        teams_assign(job, reasons & ATTEMPT_MEMBERS_CHANGED);
    send_open(job);
}

/* A job without min_trainers cannot decide a round while a rank is missing. So members that ask for
 * one are told why, in place of waiting. A store needs no other member, and is spared. Returns
 * whether any member was dismissed. */
static bool dismiss_stranded_members(struct job *job)
{
    const struct members *members = &job->members;
    if (members->min_trainers || job_has_quorum(job) || members->departure.code == CODE_OK)
        return false;
    struct status status;
    status_set(&status, CODE_ABORTED,
               "%s. The job keeps step %" PRIu64 "; start its trainers again with resume. If "
               "ranks have different numbers of batches, have each call sit_out after its last",
               members->departure.message, job_step(job));
    bool any = false;
    FOR_EACH_MEMBER (member, job) {
        if (member->request && member_request(member)->goal != WIRE__GOAL__GOAL_STORE) {
            members_dismiss(job, member, &status);
            any = true;
        }
    }
    return any;
}

bool attempts_advance(struct job *job)
{
    if (admission_has_gathered(job))
        members_note_gathered(job);
    if (job->round.attempt_reasons) {
        open_next_attempt(job);
        return true;
    }
    /* Time alone can make a member admissible, as when an elastic job stops waiting for more. */
    FOR_EACH_MEMBER (member, job) {
        if (admission_can_admit(job, member)) {
            job_round_request_attempt(job, ATTEMPT_MEMBERS_CHANGED);
            return true;
        }
    }
    return dismiss_stranded_members(job);
}
