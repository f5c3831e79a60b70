#include "server/core/lead/stores.h"

#include <string.h>

#include "common/bits.h"
#include "server/core/lead/job.h"

struct member *stores_storer(const struct job *job)
{
    struct member *member = job->stores.storer ? roster_find(job, job->stores.storer) : NULL;
    return member && member->welcomed ? member : NULL;
}

bool stores_allow_request(const struct job *job, const struct member *member,
                          const Wire__Ready *request)
{
    if (!job->stores.storer || job->unsettled)
        return true;
    return member->id == job->stores.storer && request->goal == WIRE__GOAL__GOAL_STORE;
}

static struct member *find_asker(const struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (member && member->request && member_request(member)->goal == WIRE__GOAL__GOAL_STORE)
            return member;
    }
    return NULL;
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
    frame_send(member->link, job->stamp, &decision.base, NULL);
    member_drop_request(member);
}

bool stores_advance(struct job *job)
{
    struct member *member = find_asker(job);
    if (!member)
        return false;
    if (member->id == job->stores.storer) {
        job->ballot.request = member->request;
        member->request = NULL;
        member->planned = true;
        return true;
    }
    const Wire__Store *store = member_request(member)->store;
    if (!roster_counts(job, member) ||
        (store->unanimous && !add_proposer(job, member, store->digest))) {
        answer(job, member, WIRE__DECISION__VERDICT__VERDICT_DECLINED);
    } else if (store->digest && store->digest == job->stores.last_digest) {
        answer(job, member, WIRE__DECISION__VERDICT__VERDICT_APPLY);
    } else {
        job->stores.storer = member->id;
        job->unsettled = true;
    }
    return true;
}

void stores_finish(struct job *job)
{
    job->stores.storer = 0;
    job->stores.last_digest = ballot_plan(&job->ballot)->store->digest;
}

void stores_forget(struct job *job)
{
    job->stores = (struct stores){0};
}
