#include "server/lead/job/answers.h"

/* ---- Declining */

void answers_decline(struct job *job, struct member *member, Wire__Goal others_goal,
                     Wire__Error *error)
{
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_DECLINED;
    decision.goal = others_goal;
    decision.error = error;
    frame_send(member->link, job->round.id, &decision.base, NULL);
    /* A member that is declined with no error may go on to pull the weights. */
    if (!error)
        member_note_pulling(member);
    job_round_request_attempt(job, ATTEMPT_CALL_ENDED);
}

static bool is_working(const struct member *member)
{
    return member_is_admitted(member) && !member->sitting_out;
}

void answers_decline_plan(struct job *job, const struct status *reason)
{
    uint64_t calls[MAX_TRAINERS] = {0};
    FOR_EACH_MEMBER (member, job)
        if (is_working(member))
            calls[member->rank] = member->call;
    Wire__Error error = error_from_status(reason);
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_DECLINED;
    decision.error = &error;
    decision.calls = calls;
    decision.n_calls = job->members.world_size;
    FOR_EACH_MEMBER (member, job)
        if (is_working(member))
            frame_send(member->link, job->round.id, &decision.base, NULL);
    job_round_request_attempt(job, ATTEMPT_CALL_ENDED);
}

/* ---- Passing on lost answers */

static bool is_sound_comparison(const Wire__Comparison *comparison)
{
    if (!comparison || comparison->n_values > MAX_DISTINCT_VALUES ||
        comparison->n_ranks + comparison->n_silent_ranks > MAX_TRAINERS)
        return false;
    for (size_t i = 0; i < comparison->n_values; i++)
        if (comparison->values[i]->value.len > MAX_COMPARED_BYTES)
            return false;
    return true;
}

static bool is_sound(const Wire__Decision *answer)
{
    switch (answer->verdict) {
    case WIRE__DECISION__VERDICT__VERDICT_MEASURED:
        return !(answer->norm < 0);
    case WIRE__DECISION__VERDICT__VERDICT_COMPARED:
        return is_sound_comparison(answer->comparison);
    case WIRE__DECISION__VERDICT__VERDICT_DECLINED:
        return answer->error != NULL;
    default:
        return false;
    }
}

bool answers_check(const Wire__Decision *answer, struct status *status)
{
    if (!answer || (answer->n_calls <= MAX_TRAINERS && is_sound(answer)))
        return true;
    return fail(status, CODE_INVALID,
                "the last answer is not a norm, a comparison or an error that the lead could have "
                "sent; send it back as it came");
}

/* Returns the answer to this member's call, if some member has kept one, and otherwise NULL. */
static const Wire__Decision *find_lost_answer(const struct job *job, const struct member *member)
{
    if (!member->call)
        return NULL;
    FOR_EACH_MEMBER (other, job) {
        const Wire__Decision *answer = member_request(other)->last_answer;
        if (answer && member->rank < answer->n_calls && answer->calls[member->rank] == member->call)
            return answer;
    }
    return NULL;
}

bool answers_pass_on(struct job *job)
{
    bool any = false;
    FOR_EACH_MEMBER (member, job) {
        const Wire__Decision *lost = find_lost_answer(job, member);
        if (!lost)
            continue;
        Wire__Decision decision = *lost;
        decision.passed_on = true;
        frame_send(member->link, job->round.id, &decision.base, NULL);
        job_round_request_attempt(job, ATTEMPT_CALL_ENDED);
        any = true;
    }
    return any;
}
