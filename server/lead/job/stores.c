#include "server/lead/job/stores.h"

#include <string.h>

#include "common/base/bits.h"
#include "server/lead/job/job.h"

struct member *stores_find_asker(const struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (member && member->request && member_request(member)->goal == WIRE__GOAL__GOAL_STORE)
            return member;
    }
    return NULL;
}

/* A member that has been silent for half a lease has left its step unfinished, and may be waiting
 * for the storing rank at a barrier. The shards still keep its weights apart from the store. */
bool stores_wait_for(const struct job *job, const struct member *member)
{
    const struct cluster *cluster = job->cluster;
    if (!member || member->request || !(member->session || member->returned))
        return false;
    return !round_id_equal(member->collected, outcome_round_id(&job->last)) &&
           cluster->now_ms - member->spoke_ms < cluster->setup.lease_ms / 2;
}

/* Counts the member in, and returns whether every member of the last step has now asked. If the
 * last outcome had no members, every rank must have. */
static bool add_proposer(struct job *job, const struct member *member, uint64_t digest)
{
    struct stores *stores = &job->stores;
    if (stores->proposed_digest != digest)
        memset(stores->proposers, 0, sizeof stores->proposers);
    stores->proposed_digest = digest;
    bits_add(stores->proposers, member->rank);
    size_t count = job->last.n_ranks > 0 ? job->last.n_ranks : job->world_size;
    for (size_t i = 0; i < count; i++)
        if (!bits_has(stores->proposers, job->last.n_ranks > 0 ? job->last.ranks[i] : i))
            return false;
    return true;
}

static void answer(struct job *job, struct member *member, Wire__Decision__Verdict verdict)
{
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = verdict;
    decision.goal = WIRE__GOAL__GOAL_STORE;
    frame_send(member->link, job->round_id, &decision.base, NULL);
    member_drop_request(member);
}

bool stores_advance(struct job *job, struct member *asker)
{
    struct stores *stores = &job->stores;
    if (stores->phase == STORE_OPEN) {
        vote_tally_set_plan(&job->tally, asker->request, job->model.count);
        asker->request = NULL;
        asker->planned = true;
        return true;
    }
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (stores_wait_for(job, job->members[rank]))
            return false;
    const Wire__Store *store = member_request(asker)->store;
    if (!members_counts(job, asker) ||
        (store->unanimous && !add_proposer(job, asker, store->digest))) {
        answer(job, asker, WIRE__DECISION__VERDICT__VERDICT_DECLINED);
    } else if (store->digest && store->digest == stores->last_digest) {
        answer(job, asker, WIRE__DECISION__VERDICT__VERDICT_APPLY);
    } else {
        stores->phase = STORE_DUE;
        stores->rank = asker->rank;
        job->needs_new_attempt = true;
    }
    return true;
}

void stores_begin_attempt(struct job *job)
{
    job->stores.phase = job->stores.phase == STORE_DUE ? STORE_OPEN : STORE_NONE;
}

bool stores_allow_request(const struct job *job, const struct member *member,
                          const Wire__Ready *request)
{
    if (job->stores.phase != STORE_OPEN || job->needs_new_attempt)
        return true;
    return member->rank == job->stores.rank && request->goal == WIRE__GOAL__GOAL_STORE;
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

/* The checkpoint may lack the last store. The ranks that have asked for a unanimous one may have
 * left since, so their word stands. */
void stores_note_load(struct job *job, bool has_same_outcome)
{
    job->stores.last_digest = 0;
    if (!has_same_outcome)
        stores_note_outcome(job);
}
