/* Compares a small value among a job's members, for the checks that PyTorch trainers make of each
 * other: which weights each has edited, and how. The values are opaque to the lead.
 *
 * Members that have asked for something else go on waiting, so a comparison that only some ranks
 * make cannot hang. */
#include "server/core/lead/job.h"

#include <string.h>

#include "common/text.h"

/* NULL unless the member asks for a comparison. */
static const Wire__Claim *claim_of(const struct member *member)
{
    if (!member || member_request(member)->goal != WIRE__GOAL__GOAL_COMPARE)
        return NULL;
    return member_request(member)->claim;
}

static void answer(struct job *job, struct member *member, const Wire__Comparison *comparison)
{
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_COMPARED;
    decision.goal = WIRE__GOAL__GOAL_COMPARE;
    decision.comparison = (Wire__Comparison *)comparison;
    frame_send(member->link, job->stamp, &decision.base, NULL);
    member_drop_request(member);
}

/* Returns the answer that the others got to this member's comparison, if the member lost its own
 * copy. They have gone on since, so comparing again would find them silent. */
static const Wire__Comparison *find_lost_answer(const struct job *job, const struct member *member)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *other = job->members[rank];
        const Wire__Comparison *last = other ? member_request(other)->last_comparison : NULL;
        if (!last || other == member || last->number <= member_request(member)->comparisons ||
            last->topic != claim_of(member)->topic)
            continue;
        for (size_t i = 0; i < last->n_ranks; i++)
            if (last->ranks[i] == member->rank)
                return last;
    }
    return NULL;
}

static bool is_listed(const Wire__Comparison *comparison, ProtobufCBinaryData value)
{
    for (size_t i = 0; i < comparison->n_values; i++) {
        ProtobufCBinaryData listed = comparison->values[i]->value;
        if (listed.len == value.len &&
            (value.len == 0 || memcmp(listed.data, value.data, value.len) == 0))
            return true;
    }
    return false;
}

static void compare(struct job *job, uint32_t topic)
{
    Wire__Comparison__Value values[MAX_DISTINCT_VALUES];
    Wire__Comparison__Value *list[MAX_DISTINCT_VALUES];
    uint32_t ranks[MAX_TRAINERS];
    uint32_t silent_ranks[MAX_TRAINERS];
    Wire__Comparison comparison = WIRE__COMPARISON__INIT;
    comparison.topic = topic;
    comparison.values = list;
    comparison.ranks = ranks;
    comparison.silent_ranks = silent_ranks;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *member = job->members[rank];
        if (!member)
            continue;
        if (comparison.number <= member_request(member)->comparisons)
            comparison.number = member_request(member)->comparisons + 1;
        if (!roster_counts(job, member))
            continue;
        const Wire__Claim *claim = claim_of(member);
        if (!claim || claim->topic != topic) {
            silent_ranks[comparison.n_silent_ranks++] = rank;
            continue;
        }
        ranks[comparison.n_ranks++] = rank;
        if (comparison.n_values == MAX_DISTINCT_VALUES || is_listed(&comparison, claim->value))
            continue;
        Wire__Comparison__Value *value = &values[comparison.n_values];
        *value = (Wire__Comparison__Value)WIRE__COMPARISON__VALUE__INIT;
        value->rank = rank;
        value->value = claim->value;
        list[comparison.n_values++] = value;
    }
    /* The values lie in the requests, so those are freed only once all are answered. */
    struct message *requests[MAX_TRAINERS] = {0};
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!claim_of(member) || claim_of(member)->topic != topic)
            continue;
        requests[rank] = member->request;
        member->request = NULL;
        answer(job, member, &comparison);
    }
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        message_free(requests[rank]);
}

/* A newcomer's objection fails only its own call. */
static void object(struct job *job, struct member *member)
{
    struct status status;
    char text[STATUS_MESSAGE_BYTES];
    text_escape(text, sizeof text, claim_of(member)->objection);
    status_set(&status, CODE_INVALID, "%s", text);
    if (roster_counts(job, member)) {
        cluster_report(job->cluster, job->name, "%s", status.message);
        job_decline_plan(job, &status);
        return;
    }
    Wire__Error error = error_from_status(&status);
    job_decline(job, member, WIRE__GOAL__GOAL_UNSPECIFIED, &error);
    job->unsettled = true;
}

bool comparison_answer(struct job *job)
{
    const Wire__Claim *first = NULL;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        const Wire__Claim *claim = claim_of(member);
        if (!claim)
            continue;
        if (*claim->objection) {
            object(job, member);
            return true;
        }
        const Wire__Comparison *lost = find_lost_answer(job, member);
        if (lost) {
            answer(job, member, lost);
            return true;
        }
        if (!first || claim->topic < first->topic)
            first = claim;
    }
    if (first)
        compare(job, first->topic);
    return first != NULL;
}
