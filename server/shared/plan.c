#include "server/shared/plan.h"

#include "common/base/bits.h"
#include "common/base/limits.h"
#include "common/model/data_cursor.h"
#include "common/model/optimizer_state.h"
#include "common/model/record.h"
#include "common/wire/frame.h"

/* ---- Checking one plan */

static bool check_set(ProtobufCBinaryData set, const char *name, const struct model *model,
                      struct status *status)
{
    if (set.len == bits_bytes(model->count))
        return true;
    return fail(status, CODE_INVALID,
                "the set of %s tensors has %zu bytes; send %zu for the model's %zu tensors", name,
                set.len, bits_bytes(model->count), model->count);
}

static bool check_scales(const Wire__Ready *plan, const struct model *model, struct status *status)
{
    bool valid = plan->n_scales == 0 || (plan_is_clipped(plan) && plan->n_scales == model->count);
    for (size_t i = 0; valid && i < plan->n_scales; i++)
        valid = plan->scales[i] >= 0 && plan->scales[i] <= 1;
    if (valid)
        return true;
    return fail(status, CODE_INVALID,
                "the scales are unsound; send none or, for a step or a norm, one from 0 to 1 for "
                "each tensor");
}

static bool check_compared_value(const Wire__ComparedValue *compared, struct status *status)
{
    if (compared && compared->value.len <= MAX_COMPARED_BYTES)
        return true;
    return fail(status, CODE_INVALID, "a comparison needs a value, of at most %u bytes",
                MAX_COMPARED_BYTES);
}

static bool check_store(const Wire__Store *store, const struct model *model, struct status *status)
{
    if (!store)
        return fail(status, CODE_INVALID, "a store was asked for with no digest; send one");
    return check_set(store->dropped, "dropped", model, status);
}

static bool check_reduced(const Wire__Ready *plan, const struct model *model, struct status *status)
{
    for (size_t i = 0; i < model->count; i++)
        if (bits_has(plan->present.data, i) && model->tensors[i]->buffer)
            return fail(status, CODE_INVALID, "'%s' is a buffer; reduce only parameters' gradients",
                        model->tensors[i]->name);
    return true;
}

static bool check_group(const Wire__Group *group, size_t index, struct status *status)
{
    const struct rule *rule = rule_at(group->rule);
    if (!rule)
        return fail(status, CODE_INVALID,
                    "group %zu has the unknown rule %u; use the same release everywhere", index,
                    group->rule);
    if (group->n_options != rule->option_count)
        return fail(status, CODE_INVALID,
                    "group %zu has %zu options, but %s has %u; use the same release everywhere",
                    index, group->n_options, rule_describe(rule), rule->option_count);
    if (!rule_check(rule, group->options, status))
        return fail(status, status->code, "group %zu: %s", index, status->message);
    return true;
}

static bool check_rule(const Wire__Ready *plan, const struct model *model,
                       const struct tensor_counters *counters, size_t tensor, struct status *status)
{
    const struct rule *rule = plan_rule(plan, tensor);
    if (!tensor_counters_allow(counters, tensor, rule))
        return fail(status, CODE_PRECONDITION,
                    "'%s' has the state of %s, so %s cannot step it; keep its optimizer, or first "
                    "load a state that is of the new one",
                    model->tensors[tensor]->name,
                    rule_describe(tensor_counters_rule(counters, tensor)), rule_describe(rule));
    return tensor_check_shape(model->tensors[tensor], rule, status);
}

static bool check_groups(const Wire__Ready *plan, const struct model *model,
                         const struct tensor_counters *counters, struct status *status)
{
    if (plan->n_groups > MAX_GROUPS || plan->n_tensor_groups != model->count)
        return fail(status, CODE_INVALID,
                    "a step names %zu groups for %zu tensors; name at most %u, and one for each of "
                    "the model's %zu",
                    plan->n_groups, plan->n_tensor_groups, MAX_GROUPS, model->count);
    for (size_t i = 0; i < plan->n_groups; i++)
        if (!check_group(plan->groups[i], i, status))
            return false;
    for (size_t i = 0; i < model->count; i++) {
        int64_t group = plan->tensor_groups[i];
        bool stepped = bits_has(plan->present.data, i) && !model->tensors[i]->buffer;
        /* A tensor that is not stepped may be in no group, which is written as -1. */
        if (group < (stepped ? 0 : -1) || group >= (int64_t)plan->n_groups)
            return fail(status, CODE_OUT_OF_RANGE,
                        "the group %d of tensor '%s' is out of range; use one of the %zu sent",
                        (int)group, model->tensors[i]->name, plan->n_groups);
        if (stepped && !check_rule(plan, model, counters, i, status))
            return false;
    }
    return true;
}

static bool check_optimizer_state(const Wire__Ready *plan, const struct model *model,
                                  struct status *status)
{
    if (plan->optimizer_state && !goal_pushes_optimizer_state(plan->goal) &&
        plan->goal != WIRE__GOAL__GOAL_LOAD)
        return fail(status, CODE_INVALID,
                    "only a round that writes weights may bring optimizer state");
    return optimizer_state_check(plan->optimizer_state, model, status);
}

bool plan_check(const Wire__Ready *plan, const struct model *model,
                const struct tensor_counters *counters, struct status *status)
{
    if (!plan || !goal_traits(plan->goal)->call)
        return fail(status, CODE_INVALID, "a round was asked for with no known goal; name one");
    if (!check_set(plan->present, "present", model, status))
        return false;
    if (!check_scales(plan, model, status) || !check_optimizer_state(plan, model, status))
        return false;
    bool selects = plan->goal == WIRE__GOAL__GOAL_MEASURE ||
                   plan->goal == WIRE__GOAL__GOAL_REDUCE || plan->selected.len > 0;
    if (selects && !check_set(plan->selected, "selected", model, status))
        return false;
    switch (plan->goal) {
    case WIRE__GOAL__GOAL_MEASURE:
        if (!plan->clip)
            return fail(status, CODE_INVALID,
                        "a norm was asked for with no clip; say which it is for");
        return norm_type_check(plan->norm_type, status);
    case WIRE__GOAL__GOAL_STEP:
        return check_groups(plan, model, counters, status);
    case WIRE__GOAL__GOAL_LOAD:
        if (!record_check_counters(plan->record, model, status))
            return false;
        return data_cursor_check(plan->record->cursor, status);
    case WIRE__GOAL__GOAL_REDUCE:
        return check_reduced(plan, model, status);
    case WIRE__GOAL__GOAL_COMPARE:
        return check_compared_value(plan->compared_value, status);
    case WIRE__GOAL__GOAL_STORE:
        return check_store(plan->store, model, status);
    default:
        return true;
    }
}

/* ---- Comparing two members' plans */

#define MUST_AGREE "; all ranks must make the same calls with the same settings"

/* A member knows no scale for a tensor that it has no gradient for, so only the tensors that both
 * members push are compared. */
static bool compare_scales(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                           uint32_t other_rank, const struct model *model, struct status *status)
{
    if (plan->n_scales == 0 && other->n_scales == 0)
        return true;
    for (size_t i = 0; i < model->count; i++)
        if (bits_has(plan->present.data, i) && bits_has(other->present.data, i) &&
            plan_scale(plan, i) != plan_scale(other, i))
            return fail(status, CODE_INVALID,
                        "rank %u clips the gradient of '%s' by a factor of %.9g, but rank %u by "
                        "%.9g; all ranks must clip the same tensors to the same max_norm, by the "
                        "norm of the mean gradient",
                        rank, model->tensors[i]->name, plan_scale(plan, i), other_rank,
                        plan_scale(other, i));
    return true;
}

static bool compare_reduced(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                            uint32_t other_rank, const struct model *model, struct status *status)
{
    for (size_t i = 0; i < model->count; i++) {
        bool pushed = bits_has(plan->present.data, i) || bits_has(other->present.data, i);
        if (pushed && bits_has(plan->selected.data, i) != bits_has(other->selected.data, i))
            return fail(status, CODE_INVALID,
                        "only one of ranks %u and %u reduces the gradient of '%s'" MUST_AGREE, rank,
                        other_rank, model->tensors[i]->name);
    }
    return true;
}

static bool compare_assigned(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                             uint32_t other_rank, const struct model *model, struct status *status)
{
    if (plan_edits(plan) != plan_edits(other))
        return fail(
            status, CODE_INVALID,
            "rank %u called push_weights for all tensors, but rank %u for a selection" MUST_AGREE,
            plan_edits(plan) ? other_rank : rank, plan_edits(plan) ? rank : other_rank);
    if (!plan_edits(plan))
        return true;
    for (size_t i = 0; i < model->count; i++)
        if (bits_has(plan->selected.data, i) != bits_has(other->selected.data, i))
            return fail(status, CODE_INVALID,
                        "only one of ranks %u and %u pushes the weights of '%s'" MUST_AGREE, rank,
                        other_rank, model->tensors[i]->name);
    return true;
}

static bool compare_groups(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                           uint32_t other_rank, const struct model *model, struct status *status)
{
    for (size_t i = 0; i < model->count; i++)
        if (plan->tensor_groups[i] != other->tensor_groups[i])
            return fail(status, CODE_INVALID,
                        "'%s' is in group %d on rank %u, but in group %d on rank %u (-1 is "
                        "frozen)" MUST_AGREE,
                        model->tensors[i]->name, plan->tensor_groups[i], rank,
                        other->tensor_groups[i], other_rank);
    /* A group that only one plan has can be ignored: if it held a tensor, the loop above would have
     * failed. */
    for (size_t group = 0; group < plan->n_groups && group < other->n_groups; group++) {
        const struct rule *rule = rule_at(plan->groups[group]->rule);
        const struct rule *other_rule = rule_at(other->groups[group]->rule);
        if (rule != other_rule)
            return fail(status, CODE_INVALID,
                        "rank %u steps group %zu with %s, but rank %u with %s" MUST_AGREE, rank,
                        group, rule_describe(rule), other_rank, rule_describe(other_rule));
        const double *options = plan->groups[group]->options;
        const double *other_options = other->groups[group]->options;
        for (uint32_t i = 0; i < rule->option_count; i++)
            if (options[i] != other_options[i])
                return fail(status, CODE_INVALID,
                            "%s of group %zu is %.16g on rank %u, but %.16g on rank %u" MUST_AGREE,
                            rule->options[i].name, group, options[i], rank, other_options[i],
                            other_rank);
    }
    return true;
}

/* Any member may become the lowest, so all must have the state, or a step could commit weights
 * without it. A member whose gradient overflowed has the step skipped, and needs none. */
static bool compare_optimizer_states(const Wire__Ready *plan, uint32_t rank,
                                     const Wire__Ready *other, uint32_t other_rank,
                                     struct status *status)
{
    if (!plan->optimizer_state == !other->optimizer_state || plan->nonfinite || other->nonfinite)
        return true;
    return fail(status, CODE_INVALID,
                "only one of ranks %u and %u gives its call an optimizer state" MUST_AGREE, rank,
                other_rank);
}

/* A member that gives no cursor goes on with the batches that it has drawn. */
static bool compare_cursors(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                            uint32_t other_rank, struct status *status)
{
    if (!plan->record->cursor == !other->record->cursor)
        return true;
    return fail(status, CODE_INVALID,
                "only one of ranks %u and %u loads a state that has a sampler's cursor" MUST_AGREE,
                rank, other_rank);
}

bool plan_compare(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                  uint32_t other_rank, const struct model *model, struct status *status)
{
    if (plan->goal != other->goal)
        return fail(status, CODE_INVALID, "rank %u called %s, but rank %u called %s" MUST_AGREE,
                    rank, goal_traits(plan->goal)->call, other_rank,
                    goal_traits(other->goal)->call);
    switch (plan->goal) {
    case WIRE__GOAL__GOAL_REDUCE:
        return compare_reduced(plan, rank, other, other_rank, model, status);
    case WIRE__GOAL__GOAL_ASSIGN:
        if (!compare_optimizer_states(plan, rank, other, other_rank, status))
            return false;
        return compare_assigned(plan, rank, other, other_rank, model, status);
    case WIRE__GOAL__GOAL_LOAD:
        return compare_cursors(plan, rank, other, other_rank, status);
    case WIRE__GOAL__GOAL_MEASURE:
        return compare_scales(plan, rank, other, other_rank, model, status);
    case WIRE__GOAL__GOAL_STEP:
        if (!compare_groups(plan, rank, other, other_rank, model, status))
            return false;
        if (!compare_optimizer_states(plan, rank, other, other_rank, status))
            return false;
        return compare_scales(plan, rank, other, other_rank, model, status);
    default:
        return true;
    }
}

/* ---- What applying a plan does */

bool plan_steps(const Wire__Ready *plan, const struct model *model, size_t tensor)
{
    return plan->goal == WIRE__GOAL__GOAL_STEP && bits_has(plan->present.data, tensor) &&
           !model->tensors[tensor]->buffer;
}

bool plan_takes_weights(const Wire__Ready *plan, const struct model *model, size_t tensor)
{
    return plan_steps(plan, model, tensor) && plan_rule(plan, tensor) == &trainer_rule;
}

const double *plan_options(const Wire__Ready *plan, const struct model *model, size_t tensor)
{
    if (!plan_steps(plan, model, tensor) || plan_takes_weights(plan, model, tensor))
        return NULL;
    return plan->groups[plan->tensor_groups[tensor]]->options;
}

enum norm_kind plan_norm_kind(const Wire__Ready *plan)
{
    enum norm_kind kind = NORM_2;
    norm_kind_of(plan->norm_type, &kind);
    return kind;
}

uint8_t plan_arrays(const Wire__Ready *plan, const struct model *model, size_t tensor)
{
    const double *options = plan_options(plan, model, tensor);
    if (options) {
        const struct rule *rule = plan_rule(plan, tensor);
        uint32_t of_shape = rule_shape_moments(rule, tensor_shape_of(model->tensors[tensor]));
        return (uint8_t)(ARRAYS_WEIGHTS | (rule_moments(rule, options) & of_shape) << 1);
    }
    bool writes = plan->goal == WIRE__GOAL__GOAL_STEP || goal_assigns(plan->goal);
    return writes && bits_has(plan->present.data, tensor) ? ARRAYS_WEIGHTS : 0;
}

void plan_update_counters(const Wire__Ready *plan, const struct model *model,
                          struct tensor_counters *counters)
{
    for (size_t i = 0; i < model->count; i++) {
        if (plan_steps(plan, model, i))
            tensor_counters_step(counters, i, plan_rule(plan, i), plan_options(plan, model, i));
        counters->arrays[i] |= plan_arrays(plan, model, i);
        /* A dropped tensor loses only its weights. Its moments stay counted, because the shards
         * keep their values, and a rule expects zeros in any moment that is not counted. */
        if (plan->goal == WIRE__GOAL__GOAL_STORE && bits_has(plan->store->dropped.data, i) &&
            model->tensors[i]->elements > 0)
            counters->arrays[i] &= ARRAYS_MOMENTS;
    }
}
