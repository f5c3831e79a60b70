#include "server/lead/job/comparison.h"

#include <string.h>

#include "common/base/text.h"
#include "server/lead/job/answers.h"

enum {
    TOPIC_MEAN_RECEIVED = 0 /* as in ComparedValue */
};

/* Returns the value that the member wants compared, or NULL if it asks for something else. */
static const Wire__ComparedValue *compared_value_of(const struct member *member)
{
    const Wire__Ready *request = member_request(member);
    return request->goal == WIRE__GOAL__GOAL_COMPARE ? request->compared_value : NULL;
}

static bool asks_about(const struct member *member, uint32_t topic)
{
    const Wire__ComparedValue *value = compared_value_of(member);
    return value && value->topic == topic;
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

static void send_comparison(struct job *job, Wire__Comparison *comparison)
{
    uint32_t topic = comparison->topic;
    uint64_t calls[MAX_TRAINERS] = {0};
    FOR_EACH_MEMBER (member, job)
        if (asks_about(member, topic))
            calls[member->rank] = member->call;
    Wire__Decision decision = WIRE__DECISION__INIT;
    decision.verdict = WIRE__DECISION__VERDICT__VERDICT_COMPARED;
    decision.goal = WIRE__GOAL__GOAL_COMPARE;
    decision.comparison = comparison;
    decision.calls = calls;
    decision.n_calls = job->members.world_size;
    FOR_EACH_MEMBER (member, job)
        if (asks_about(member, topic))
            frame_send(member->link, job->round.id, &decision.base, NULL);
    /* The comparison points into the requests, so they are freed only once all are answered. */
    FOR_EACH_MEMBER (member, job)
        if (asks_about(member, topic))
            member_drop_request(job, member);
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

    /* Only the members of the highest standing count, so that a newcomer can neither fail nor
     * overrule them. But a newcomer needs the mean of a reduce as much as any member does. */
    Wire__Standing least_standing = members_most_senior(job)->standing;
    if (topic == TOPIC_MEAN_RECEIVED)
        least_standing = WIRE__STANDING__STANDING_NEWCOMER;

    FOR_EACH_MEMBER (member, job) {
        if (member->sitting_out || member->standing < least_standing)
            continue;
        if (!asks_about(member, topic)) {
            silent_ranks[comparison.n_silent_ranks++] = member->rank;
            continue;
        }
        ranks[comparison.n_ranks++] = member->rank;
        ProtobufCBinaryData given = member_request(member)->compared_value->value;
        if (comparison.n_values == MAX_DISTINCT_VALUES || is_listed(&comparison, given))
            continue;
        Wire__Comparison__Value *value = &values[comparison.n_values];
        *value = (Wire__Comparison__Value)WIRE__COMPARISON__VALUE__INIT;
        value->rank = member->rank;
        value->value = given;
        list[comparison.n_values++] = value;
    }
    send_comparison(job, &comparison);
}

/* Fails every member's call with the objection. A newcomer's objection fails only its own call. */
static void on_objection(struct job *job, struct member *member, const char *objection)
{
    struct status status = {.code = CODE_INVALID};
    text_escape(status.message, sizeof status.message, objection);
    if (member_has_authority(job, member)) {
        cluster_report(job->cluster, job->name, "%s", status.message);
        answers_decline_plan(job, &status);
    } else {
        Wire__Error error = error_from_status(&status);
        answers_decline(job, member, WIRE__GOAL__GOAL_UNSPECIFIED, &error);
    }
}

bool comparison_answer(struct job *job)
{
    const Wire__ComparedValue *first = NULL;
    FOR_EACH_MEMBER (member, job) {
        const Wire__ComparedValue *value = compared_value_of(member);
        if (!value)
            continue;
        if (*value->objection) {
            on_objection(job, member, value->objection);
            return true;
        }
        if (!first || value->topic < first->topic)
            first = value;
    }
    if (!first)
        return false;
    compare(job, first->topic);
    return true;
}
