/* Compares a small value among a job's members, for the checks that PyTorch trainers make of each
 * other: which weights each has edited, and how. The values are opaque to the lead.
 *
 * Members that have asked for something else go on waiting, so a comparison that only some ranks
 * make cannot hang. */
#include "server/lead/job/job.h"

#include <string.h>

#include "common/base/text.h"

enum {
    TOPIC_MEAN_RECEIVED = 0 /* as in ComparedValue */
};

/* NULL unless the member asks for a comparison. */
static const Wire__ComparedValue *claim_of(const struct member *member)
{
    if (!member || member_request(member)->goal != WIRE__GOAL__GOAL_COMPARE)
        return NULL;
    return member_request(member)->compared_value;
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

static bool asks_about(const struct member *member, uint32_t topic)
{
    return claim_of(member) && claim_of(member)->topic == topic;
}

static void answer(struct job *job, Wire__Comparison *comparison)
{
    uint64_t calls[MAX_TRAINERS];
    bool asks[MAX_TRAINERS];
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_COMPARED;
    decision.goal = WIRE__GOAL__GOAL_COMPARE;
    decision.comparison = comparison;
    decision.calls = calls;
    decision.n_calls = job->world_size;
    for (size_t rank = 0; rank < decision.n_calls; rank++) {
        asks[rank] = asks_about(job->members[rank], comparison->topic);
        calls[rank] = asks[rank] ? job->members[rank]->call : 0;
    }
    for (size_t rank = 0; rank < decision.n_calls; rank++)
        if (asks[rank])
            frame_send(job->members[rank]->link, job->round_id, &decision.base, NULL);
    /* The values lie in the requests, so those are freed only once all are answered. */
    for (size_t rank = 0; rank < decision.n_calls; rank++)
        if (asks[rank])
            member_drop_request(job->members[rank]);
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
    /* A newcomer needs the mean of a reduce as much as any other member does. */
    Wire__Standing least = topic == TOPIC_MEAN_RECEIVED ? WIRE__STANDING__STANDING_NEWCOMER
                                                        : members_oldest(job)->standing;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const struct member *member = job->members[rank];
        if (!member || member->sitting_out || member->standing < least)
            continue;
        if (!asks_about(member, topic)) {
            silent_ranks[comparison.n_silent_ranks++] = rank;
            continue;
        }
        ranks[comparison.n_ranks++] = rank;
        ProtobufCBinaryData claimed = claim_of(member)->value;
        if (comparison.n_values == MAX_DISTINCT_VALUES || is_listed(&comparison, claimed))
            continue;
        Wire__Comparison__Value *value = &values[comparison.n_values];
        *value = (Wire__Comparison__Value)WIRE__COMPARISON__VALUE__INIT;
        value->rank = rank;
        value->value = claimed;
        list[comparison.n_values++] = value;
    }
    answer(job, &comparison);
}

/* A newcomer's objection fails only its own call. */
static void object(struct job *job, struct member *member)
{
    struct status status;
    char text[STATUS_MESSAGE_BYTES];
    text_escape(text, sizeof text, claim_of(member)->objection);
    status_set(&status, CODE_INVALID, "%s", text);
    if (members_counts(job, member)) {
        cluster_report(job->cluster, job->name, "%s", status.message);
        job_decline_plan(job, &status);
        return;
    }
    Wire__Error error = error_from_status(&status);
    job_decline(job, member, WIRE__GOAL__GOAL_UNSPECIFIED, &error);
}

bool comparison_answer(struct job *job)
{
    const Wire__ComparedValue *first = NULL;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        const Wire__ComparedValue *claim = claim_of(job->members[rank]);
        if (claim && *claim->objection) {
            object(job, job->members[rank]);
            return true;
        }
        if (claim && (!first || claim->topic < first->topic))
            first = claim;
    }
    if (first)
        compare(job, first->topic);
    return first != NULL;
}
