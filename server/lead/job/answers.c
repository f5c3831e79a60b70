/* Passes on the answers that members lose with their connections.
 *
 * A norm, a comparison or an error ends several members' calls at once, and changes nothing in the
 * job. A member that misses it asks again, but the others have gone on to their next calls by then.
 * The lead cannot keep the answer, since it may be restarted, so every member keeps its last. */
#include "server/lead/job/job.h"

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

/* NULL unless some member has kept an answer to this member's call. */
static const Wire__Decision *find_lost_answer(const struct job *job, const struct member *member)
{
    for (uint32_t rank = 0; member->call && rank < job->world_size; rank++) {
        const struct member *other = job->members[rank];
        const Wire__Decision *answer = other ? member_request(other)->last_answer : NULL;
        if (answer && member->rank < answer->n_calls && answer->calls[member->rank] == member->call)
            return answer;
    }
    return NULL;
}

bool answers_pass_on(struct job *job)
{
    bool any = false;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *member = job->members[rank];
        const Wire__Decision *lost = member ? find_lost_answer(job, member) : NULL;
        if (!lost)
            continue;
        Wire__Decision decision = *lost;
        decision.passed_on = true;
        frame_send(member->link, job->round_id, &decision.base, NULL);
        any = job->needs_new_attempt = true;
    }
    return any;
}
