#include "server/lead/job/gradient_weights.h"

#include "common/base/bits.h"
#include "server/lead/job/job.h"

/* Buffers are no gradients, and nor are the new weights of an optimizer in the trainers. */
static bool pushes_gradients(const struct model *model, const Wire__Ready *request)
{
    if (!goal_takes_gradients(request->goal))
        return false;
    for (size_t i = 0; i < model->count; i++)
        if (bits_has(request->present.data, i) && !model->tensors[i]->buffer &&
            !plan_takes_weights(request, model, i))
            return true;
    return false;
}

bool gradient_weights_check(const struct model *model, const Wire__Ready *request,
                            struct status *status)
{
    if (!request->weight)
        return true;
    if (!goal_takes_gradients(request->goal))
        return fail(status, CODE_INVALID, "only a step, a norm or a reduce may have a weight");
    double weight = (double)request->weight->value;
    if (weight == 0 && pushes_gradients(model, request))
        return fail(status, CODE_INVALID, "a gradient has a weight of 0; push none");
    if (weight == 0 || (weight >= MIN_GRADIENT_WEIGHT && weight <= MAX_GRADIENT_WEIGHT))
        return true;
    return fail(status, CODE_INVALID,
                "a gradient has a weight of %g; it must be 0, or from 2^-40 to 2^40", weight);
}

static bool has_positive_weight(const struct member *member)
{
    const Wire__GradientWeight *weight = member_request(member)->weight;
    return weight && weight->value > 0;
}

static bool lacks_weight(const struct model *model, const struct member *member)
{
    return !member_request(member)->weight && pushes_gradients(model, member_request(member));
}

bool gradient_weights_compare(const struct model *model, const struct member *member,
                              const struct member *other, struct status *status)
{
    const struct member *weighted = has_positive_weight(member) ? member : other;
    const struct member *plain = weighted == member ? other : member;
    if (!has_positive_weight(weighted) || !lacks_weight(model, plain))
        return true;
    return fail(status, CODE_INVALID,
                "rank %u called %s with a weight of %.9g, but rank %u called %s with none; give a "
                "weight on every rank that has gradients, or on none",
                weighted->rank, goal_traits(member_request(weighted)->goal)->call,
                (double)member_request(weighted)->weight->value, plain->rank,
                goal_traits(member_request(plain)->goal)->call);
}

const struct member *gradient_weights_find_senior(const struct job *job)
{
    /* A member with a weight of 0, or with neither a weight nor gradients, goes with any other. */
    const struct member *senior = NULL;
    FOR_EACH_MEMBER (member, job)
        if ((!senior || member_is_senior(member, senior)) &&
            (has_positive_weight(member) || lacks_weight(&job->model, member)))
            senior = member;
    return senior;
}

void gradient_weights_remove_misfits(struct job *job)
{
    const struct member *senior = gradient_weights_find_senior(job);
    FOR_EACH_MEMBER (member, job) {
        struct status status;
        if (senior && !gradient_weights_compare(&job->model, member, senior, &status))
            members_remove(job, member, &status);
    }
}

/* The shards work out the same divisor from the pushes. */
void gradient_weights_collect(const struct job *job, struct gradient_weights *weights)
{
    *weights = (struct gradient_weights){0};
    FOR_EACH_MEMBER (member, job)
        weights->any_positive |= has_positive_weight(member);
    float plain_weight = weights->any_positive ? 0 : 1;
    FOR_EACH_MEMBER (member, job) {
        if (member->sitting_out)
            continue;
        const Wire__GradientWeight *weight = member_request(member)->weight;
        weights->by_rank[member->rank] = weight ? weight->value : plain_weight;
        weights->divisor += (double)weights->by_rank[member->rank];
    }
    if (weights->divisor == 0)
        weights->divisor = 1;
}
