#include "server/lead/job/stores.h"

#include <string.h>

#include "common/base/bits.h"
#include "server/lead/job/job.h"

struct member *stores_find_requester(const struct job *job)
{
    FOR_EACH_MEMBER (member, job)
        if (member->request && member_request(member)->goal == WIRE__GOAL__GOAL_STORE)
            return member;
    return NULL;
}

bool stores_wait_for(const struct job *job, const struct member *member)
{
    const struct cluster *cluster = job->cluster;
    bool never_had_weights = member->state == MEMBER_JOINING && !member->returned;
    if (member->request || never_had_weights ||
        round_id_equal(member->collected, job_state_id(job)))
        return false;
    /* A member that has been silent for half a lease has left its step unfinished, and may be
     * waiting for the storing rank at a barrier. The shards still keep the weights that they owe it
     * apart from the store. */
    return cluster->now_ms - member->lease.last_control_ms < cluster->setup.lease_ms / 2;
}

bool stores_is_open(const struct job *job)
{
    return job->stores.phase == STORE_OPEN && !job->round.attempt_reasons;
}

bool stores_allow_request(const struct job *job, const struct member *member,
                          const Wire__Ready *request)
{
    if (!stores_is_open(job))
        return true;
    return member->rank == job->stores.rank && request->goal == WIRE__GOAL__GOAL_STORE;
}

/* Counts the member as asking for a unanimous store. Returns whether every member of the last
 * outcome has now asked for it or, if that outcome had no members, whether every rank has. */
static bool add_proposer(struct job *job, const struct member *member, uint64_t digest)
{
    struct stores *stores = &job->stores;
    if (stores->proposed_digest != digest)
        memset(stores->proposers, 0, sizeof stores->proposers);
    stores->proposed_digest = digest;
    bits_add(stores->proposers, member->rank);

    const Wire__Outcome *last = &job->metadata.last_outcome;
    size_t count = last->n_ranks > 0 ? last->n_ranks : job->members.world_size;
    for (size_t i = 0; i < count; i++)
        if (!bits_has(stores->proposers, last->n_ranks > 0 ? last->ranks[i] : i))
            return false;
    return true;
}

static void answer(struct job *job, struct member *member, Wire__Decision__Verdict verdict)
{
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = verdict;
    decision.goal = WIRE__GOAL__GOAL_STORE;
    frame_send(member->link, job->round.id, &decision.base, NULL);
    member_drop_request(job, member);
}

bool stores_advance(struct job *job, struct member *requester)
{
    struct stores *stores = &job->stores;
    if (stores->phase == STORE_OPEN) {
        member_plan_request(job, requester);
        const Wire__OptimizerState *state = member_request(requester)->optimizer_state;
        vote_tally_set_plan(&job->round.tally, member_take_request(requester), job->model.count);
        if (!vote_tally_set_optimizer_state(&job->round.tally, state))
            job_round_request_attempt(job, ATTEMPT_PLAN_FAILED);
        return true;
    }
    FOR_EACH_MEMBER (member, job)
        if (stores_wait_for(job, member))
            return false;

    const Wire__Store *store = member_request(requester)->store;
    bool is_allowed = member_has_authority(job, requester);
    if (is_allowed && store->unanimous)
        is_allowed = add_proposer(job, requester, store->digest);
    if (!is_allowed) {
        answer(job, requester, WIRE__DECISION__VERDICT__VERDICT_DECLINED);
    } else if (store->digest && store->digest == stores->last_digest) {
        /* The job has these very values already. */
        answer(job, requester, WIRE__DECISION__VERDICT__VERDICT_APPLY);
    } else {
        stores->phase = STORE_DUE;
        stores->rank = requester->rank;
        job_round_request_attempt(job, ATTEMPT_STORE_DUE);
    }
    return true;
}

void stores_begin_attempt(struct job *job)
{
    job->stores.phase = job->stores.phase == STORE_DUE ? STORE_OPEN : STORE_NONE;
}

void stores_note_store(struct job *job, const Wire__Store *store)
{
    job->stores.last_digest = store->digest;
}

void stores_note_outcome(struct job *job)
{
    job->stores.last_digest = 0;
    memset(job->stores.proposers, 0, sizeof job->stores.proposers);
}

/* The loaded checkpoint may lack the last store, so that must not be taken as made. The ranks that
 * asked for a unanimous store may have left since, so their requests still count. */
void stores_note_load(struct job *job, bool has_same_outcome)
{
    job->stores.last_digest = 0;
    if (!has_same_outcome)
        stores_note_outcome(job);
}
