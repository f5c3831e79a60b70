/* A plan is what a round's members have agreed to do, in the form of a Ready message. The lead and
 * every shard read plans through these functions, so that all take them to mean the same. */
#pragma once

#include "common/model/span_iter.h"
#include "kernels/norm.h"
#include "server/shared/tensor_counters.h"

/* Checks every field of a plan that came from a peer, and that the job's counters allow the rule of
 * each tensor that it steps. `plan` may be NULL, which fails. The other functions here take only
 * plans that have passed. */
bool plan_check(const Wire__Ready *plan, const struct model *model,
                const struct tensor_counters *counters, struct status *status);

/* Fails if two members' plans differ in anything that members must agree on. The error says how,
 * and names the members by the ranks given. */
bool plan_compare(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                  uint32_t other_rank, const struct model *model, struct status *status);

/* Returns whether the step's clips so far apply to the plan. */
static inline bool plan_is_clipped(const Wire__Ready *plan)
{
    return plan->goal == WIRE__GOAL__GOAL_STEP || plan->goal == WIRE__GOAL__GOAL_MEASURE;
}

/* Returns the factor by which those clips multiply a tensor's mean gradient. */
static inline double plan_scale(const Wire__Ready *plan, size_t tensor)
{
    return plan->n_scales > 0 ? plan->scales[tensor] : 1;
}

/* Returns whether the plan replaces the job's weights or state with a member's. */
static inline bool plan_replaces(const Wire__Ready *plan)
{
    return plan->goal == WIRE__GOAL__GOAL_ASSIGN || plan->goal == WIRE__GOAL__GOAL_LOAD;
}

/* Returns whether the plan assigns only selected tensors, as it does when the members have edited
 * some weights in the middle of a step. */
static inline bool plan_edits(const Wire__Ready *plan)
{
    return plan->goal == WIRE__GOAL__GOAL_ASSIGN && plan->selected.len > 0;
}

/* Returns whether the plan is a step of this tensor, which then has a gradient and is no buffer. */
bool plan_steps(const Wire__Ready *plan, const struct model *model, size_t tensor);

/* Returns whether the plan is a step of this tensor that the trainers have made themselves. */
bool plan_takes_weights(const Wire__Ready *plan, const struct model *model, size_t tensor);

/* Returns the hyperparameters with which the shards step a tensor. Returns NULL if the plan does
 * not step it, or if the trainers have done so. */
const double *plan_options(const Wire__Ready *plan, const struct model *model, size_t tensor);

/* Returns the rule by which the plan steps a tensor, for which plan_steps() is true. */
static inline const struct rule *plan_rule(const Wire__Ready *plan, size_t tensor)
{
    return rule_at(plan->groups[plan->tensor_groups[tensor]]->rule);
}

/* Returns which norm a plan that measures asks for. */
enum norm_kind plan_norm_kind(const Wire__Ready *plan);

/* Returns the arrays of a tensor that applying the plan writes, as a bit for each. */
uint8_t plan_arrays(const Wire__Ready *plan, const struct model *model, size_t tensor);

/* Updates the counters for a plan that has been applied. */
void plan_update_counters(const Wire__Ready *plan, const struct model *model,
                          struct tensor_counters *counters);
