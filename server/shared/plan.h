/* A plan is what a round's members agreed to do: a Ready message. The lead and every shard read it
 * the same way, so each keeps the same tally of every tensor, whoever owns its chunks. */
#pragma once

#include "common/model/model.h"
#include "common/model/span_iter.h"
#include "kernels/norm.h"
#include "kernels/rule.h"
#include "stepwell/v1/training.pb-c.h"

/* Checks all of a peer's plan, which may be NULL. The functions below rely on that. */
bool plan_check(const Wire__Ready *plan, const struct model *model, const struct rule *rule,
                struct status *status);

/* If they differ in anything that members must agree on, says how, calling their senders by their
 * ranks. */
bool plan_compare(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                  uint32_t other_rank, const struct model *model, const struct rule *rule,
                  struct status *status);

/* Whether the clips made so far apply to it. */
static inline bool plan_is_clipped(const Wire__Ready *plan)
{
    return plan->goal == WIRE__GOAL__GOAL_STEP || plan->goal == WIRE__GOAL__GOAL_MEASURE;
}

/* What the clips multiply a tensor's mean gradient by. */
static inline double plan_scale(const Wire__Ready *plan, size_t tensor)
{
    return plan->n_scales > 0 ? plan->scales[tensor] : 1;
}

/* Whether it puts a member's weights or state in place of the job's. */
static inline bool plan_replaces(const Wire__Ready *plan)
{
    return plan->goal == WIRE__GOAL__GOAL_ASSIGN || plan->goal == WIRE__GOAL__GOAL_LOAD;
}

/* Whether it assigns only selected tensors, which the members have edited in the middle of a step.
 */
static inline bool plan_edits(const Wire__Ready *plan)
{
    return plan->goal == WIRE__GOAL__GOAL_ASSIGN && plan->selected.len > 0;
}

/* The hyperparameters that a step applies to a tensor; NULL if it is absent or is assigned. */
const double *plan_options(const Wire__Ready *plan, const struct model *model, size_t tensor);

enum norm_kind plan_norm_kind(const Wire__Ready *plan);

/* As in a Record. */
struct tensor_counters {
    uint64_t *steps;
    uint8_t *arrays;
    float *scalars;
};

/* On failure they still need freeing. */
bool tensor_counters_init(struct tensor_counters *counters, const struct model *model,
                          struct status *status);
void tensor_counters_clear(struct tensor_counters *counters, const struct model *model);
void tensor_counters_free(struct tensor_counters *counters);

static inline struct rule_history tensor_counters_history(const struct tensor_counters *counters,
                                                          size_t tensor)
{
    return (struct rule_history){counters->steps[tensor], counters->arrays[tensor] >> 1U,
                                 counters->scalars[tensor]};
}

/* Counts a load. A tensor that it brings no weights for keeps those that it has. */
void tensor_counters_load(struct tensor_counters *counters, const Wire__Record *record);

/* The arrays that applying the plan writes of a tensor. */
uint8_t plan_arrays(const Wire__Ready *plan, const struct model *model, const struct rule *rule,
                    size_t tensor);

/* Counts an applied plan. */
void plan_record(const Wire__Ready *plan, const struct model *model, const struct rule *rule,
                 struct tensor_counters *counters);
