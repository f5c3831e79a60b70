#include "server/core/lead/ballot.h"

#include <string.h>

#include "common/bits.h"
#include "server/core/plan.h"

void ballot_clear(struct ballot *ballot)
{
    message_free(ballot->request);
    memset(ballot, 0, sizeof *ballot);
}

static bool is_well_formed(const Wire__Vote *vote, const Wire__Ready *plan)
{
    bool ok = plan->goal == WIRE__GOAL__GOAL_MEASURE
                  ? vote->norm && vote->norm->n_words == NORM_WORDS
                  : !vote->norm;
    for (size_t i = 0; i < vote->n_nonfinite_ranks; i++)
        ok &= vote->nonfinite_ranks[i] < MAX_TRAINERS;
    return ok;
}

bool ballot_add_vote(struct ballot *ballot, uint32_t shard, const Wire__Vote *vote,
                     struct status *status)
{
    const Wire__Ready *plan = ballot_plan(ballot);
    if (!plan || !(vote->error || is_well_formed(vote, plan)) || !roll_add(&ballot->votes, shard))
        return fail(status, CODE_INVALID, "its vote was malformed, repeated or not asked for");
    if (vote->error) {
        if (ballot->refusal.code == CODE_OK)
            status_from_shard(&ballot->refusal, shard, vote->error);
        return true;
    }
    for (size_t i = 0; i < vote->n_nonfinite_ranks; i++)
        bits_add(ballot->nonfinite, vote->nonfinite_ranks[i]);
    ballot->overflow |= vote->overflow;
    if (vote->norm) {
        struct norm part;
        memcpy(part.words, vote->norm->words, sizeof part.words);
        norm_merge(&ballot->norm, &part, plan_norm_kind(plan));
    }
    return true;
}

Wire__Decision ballot_decide(const struct ballot *ballot, uint32_t members,
                             uint32_t ranks[static MAX_TRAINERS])
{
    const Wire__Ready *plan = ballot_plan(ballot);
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.goal = plan->goal;
    decision.present = plan->present;
    decision.nonfinite_ranks = ranks;
    for (uint32_t rank = 0; rank < MAX_TRAINERS; rank++)
        if (bits_has(ballot->nonfinite, rank))
            ranks[decision.n_nonfinite_ranks++] = rank;

    bool finite = !ballot->overflow && decision.n_nonfinite_ranks == 0;
    if (plan->goal == WIRE__GOAL__GOAL_MEASURE) {
        decision.verdict = WIRE__DECISION__VERDICT__VERDICT_MEASURED;
        decision.norm = 1.0 / members * norm_value(&ballot->norm, plan_norm_kind(plan));
        decision.present = plan->selected;
    } else if (plan->goal == WIRE__GOAL__GOAL_STEP && !finite) {
        decision.verdict = WIRE__DECISION__VERDICT__VERDICT_SKIP;
    } else {
        decision.verdict = WIRE__DECISION__VERDICT__VERDICT_APPLY;
    }
    return decision;
}
