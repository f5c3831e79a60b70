#include "server/core/plan.h"

#include <stdlib.h>

#include "common/bits.h"
#include "common/frame.h"
#include "common/limits.h"
#include "kernels/record.h"

static bool check_clips(const Wire__Ready *plan, struct status *status)
{
    size_t least = plan->goal == WIRE__GOAL__GOAL_MEASURE;
    size_t most = plan->goal <= WIRE__GOAL__GOAL_STEP ? MAX_CLIPS : 0;
    if (plan->n_clips < least || plan->n_clips > most)
        return fail(status, CODE_OUT_OF_RANGE, "%zu clips are out of range: ask for %zu to %zu",
                    plan->n_clips, least, most);
    for (size_t i = 0; i < plan->n_clips; i++)
        if (!clip_check(plan->clips[i]->max_norm, plan->clips[i]->norm_type, status))
            return false;
    return true;
}

static bool check_groups(const Wire__Ready *plan, const struct model *model,
                         const struct rule *rule, struct status *status)
{
    if (plan->n_groups > MAX_GROUPS || plan->n_tensor_groups != model->count)
        return fail(status, CODE_INVALID,
                    "a step names %zu groups for %zu tensors; name at most %u, and one for each of "
                    "the model's %zu",
                    plan->n_groups, plan->n_tensor_groups, MAX_GROUPS, model->count);
    for (size_t i = 0; i < plan->n_groups; i++) {
        if (plan->groups[i]->n_options != rule->option_count)
            return fail(status, CODE_INVALID,
                        "group %zu has %zu options, but %s has %u; use the same release everywhere",
                        i, plan->groups[i]->n_options, rule->name, rule->option_count);
        if (!rule_check(rule, plan->groups[i]->options, status))
            return fail(status, status->code, "group %zu: %s", i, status->message);
    }
    for (size_t i = 0; i < model->count; i++) {
        int64_t group = plan->tensor_groups[i];
        bool stepped = bits_has(plan->present.data, i) && !model->tensors[i]->buffer;
        if (group < (stepped ? 0 : -1) || group >= (int64_t)plan->n_groups)
            return fail(status, CODE_OUT_OF_RANGE,
                        "the group %d of tensor '%s' is out of range; use one of the %zu sent",
                        (int)group, model->tensors[i]->name, plan->n_groups);
    }
    return true;
}

bool plan_check(const Wire__Ready *plan, const struct model *model, const struct rule *rule,
                struct status *status)
{
    if (!plan || plan->goal < WIRE__GOAL__GOAL_MEASURE || plan->goal > WIRE__GOAL__GOAL_SIT_OUT)
        return fail(status, CODE_INVALID, "a round was asked for with no known goal; name one");
    if (plan->present.len != bits_bytes(model->count))
        return fail(
            status, CODE_INVALID,
            "the set of present tensors has %zu bytes; send %zu for the model's %zu tensors",
            plan->present.len, bits_bytes(model->count), model->count);
    return check_clips(plan, status) &&
           (plan->goal != WIRE__GOAL__GOAL_LOAD ||
            record_check_tallies(plan->record, model, rule, status)) &&
           (plan->goal != WIRE__GOAL__GOAL_STEP || check_groups(plan, model, rule, status));
}

#define AGREE "; all ranks must make the same calls with the same settings"

static const char *goal_call(Wire__Goal goal)
{
    return goal == WIRE__GOAL__GOAL_MEASURE  ? "clip_grad_norm"
           : goal == WIRE__GOAL__GOAL_STEP   ? "step"
           : goal == WIRE__GOAL__GOAL_ASSIGN ? "push_weights"
                                             : "load_state_dict";
}

static bool same_clip(const Wire__Clip *a, const Wire__Clip *b)
{
    return a->max_norm == b->max_norm && a->norm_type == b->norm_type;
}

bool plan_is_past(const Wire__Ready *plan, const Wire__Ready *other)
{
    if (plan->goal == WIRE__GOAL__GOAL_SIT_OUT)
        return other->goal == WIRE__GOAL__GOAL_MEASURE;
    size_t calls = plan->n_clips + (plan->goal == WIRE__GOAL__GOAL_STEP);
    bool past = other->goal == WIRE__GOAL__GOAL_MEASURE && calls > other->n_clips;
    for (size_t i = 0; past && i < other->n_clips; i++)
        past = same_clip(plan->clips[i], other->clips[i]);
    return past;
}

static bool compare_clips(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                          uint32_t other_rank, struct status *status)
{
    if (plan->n_clips != other->n_clips)
        return fail(status, CODE_INVALID, "rank %u clipped %zu times, but rank %u %zu times" AGREE,
                    rank, plan->n_clips, other_rank, other->n_clips);
    for (size_t i = 0; i < plan->n_clips; i++) {
        const Wire__Clip *a = plan->clips[i];
        const Wire__Clip *b = other->clips[i];
        if (!same_clip(a, b))
            return fail(
                status, CODE_INVALID,
                "rank %u clips the %g-norm to %.15g, but rank %u the %g-norm to %.15g" AGREE, rank,
                a->norm_type, a->max_norm, other_rank, b->norm_type, b->max_norm);
    }
    return true;
}

static bool compare_groups(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                           uint32_t other_rank, const struct model *model, const struct rule *rule,
                           struct status *status)
{
    for (size_t i = 0; i < model->count; i++)
        if (plan->tensor_groups[i] != other->tensor_groups[i])
            return fail(status, CODE_INVALID,
                        "'%s' is in group %d on rank %u, but in group %d on rank %u (-1 is "
                        "frozen)" AGREE,
                        model->tensors[i]->name, plan->tensor_groups[i], rank,
                        other->tensor_groups[i], other_rank);
    /* A group that only one has holds no tensor, or the loop above would have stopped. */
    for (size_t group = 0; group < plan->n_groups && group < other->n_groups; group++) {
        const double *a = plan->groups[group]->options;
        const double *b = other->groups[group]->options;
        for (uint32_t i = 0; i < rule->option_count; i++)
            if (a[i] != b[i])
                return fail(status, CODE_INVALID,
                            "%s of group %zu is %.16g on rank %u, but %.16g on rank %u" AGREE,
                            rule->options[i].name, group, a[i], rank, b[i], other_rank);
    }
    return true;
}

bool plan_compare(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                  uint32_t other_rank, const struct model *model, const struct rule *rule,
                  struct status *status)
{
    if (plan->goal != other->goal)
        return fail(status, CODE_INVALID, "rank %u called %s, but rank %u called %s" AGREE, rank,
                    goal_call(plan->goal), other_rank, goal_call(other->goal));
    return compare_clips(plan, rank, other, other_rank, status) &&
           (plan->goal != WIRE__GOAL__GOAL_STEP ||
            compare_groups(plan, rank, other, other_rank, model, rule, status));
}

const double *plan_options(const Wire__Ready *plan, const struct model *model, size_t tensor)
{
    if (plan->goal != WIRE__GOAL__GOAL_STEP || !bits_has(plan->present.data, tensor) ||
        model->tensors[tensor]->buffer)
        return NULL;
    return plan->groups[plan->tensor_groups[tensor]]->options;
}

enum norm_kind plan_norm_kind(const Wire__Ready *plan, size_t clip)
{
    enum norm_kind kind = NORM_2;
    norm_kind_of(plan->clips[clip]->norm_type, &kind);
    return kind;
}

uint8_t plan_arrays(const Wire__Ready *plan, const struct model *model, const struct rule *rule,
                    size_t tensor)
{
    const double *options = plan_options(plan, model, tensor);
    if (options)
        return (uint8_t)(ARRAYS_WEIGHTS | rule_moments(rule, options) << 1);
    return bits_has(plan->present.data, tensor) ? ARRAYS_WEIGHTS : 0;
}

void plan_record(const Wire__Ready *plan, const struct model *model, const struct rule *rule,
                 struct tallies *tallies)
{
    for (size_t i = 0; i < model->count; i++) {
        const double *options = plan_options(plan, model, i);
        if (options) {
            struct rule_history next = rule_advance(rule, options, tallies_history(tallies, i));
            tallies->steps[i] = next.steps;
            tallies->scalars[i] = next.scalar;
        }
        tallies->arrays[i] |= plan_arrays(plan, model, rule, i);
    }
}

bool tallies_init(struct tallies *tallies, const struct model *model, struct status *status)
{
    tallies->steps = calloc(model->count, sizeof *tallies->steps);
    tallies->arrays = calloc(model->count, 1);
    tallies->scalars = calloc(model->count, sizeof *tallies->scalars);
    if (!tallies->steps || !tallies->arrays || !tallies->scalars)
        return fail_memory(status);
    tallies_clear(tallies, model);
    return true;
}

void tallies_clear(struct tallies *tallies, const struct model *model)
{
    for (size_t i = 0; i < model->count; i++) {
        tallies->steps[i] = 0;
        tallies->scalars[i] = 0;
        tallies->arrays[i] = model->tensors[i]->elements == 0 ? ARRAYS_WEIGHTS : 0;
    }
}

void tallies_free(struct tallies *tallies)
{
    free(tallies->steps);
    free(tallies->arrays);
    free(tallies->scalars);
}

void tallies_adopt(struct tallies *tallies, const Wire__Record *record)
{
    for (size_t i = 0; i < record->n_steps; i++) {
        tallies->steps[i] = record->steps[i];
        tallies->scalars[i] = record_scalar(record, i);
        tallies->arrays[i] = record->arrays.data[i] | (tallies->arrays[i] & ARRAYS_WEIGHTS);
    }
}
