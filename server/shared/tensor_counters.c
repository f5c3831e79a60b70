#include "server/shared/tensor_counters.h"

#include <stdlib.h>
#include <string.h>

#include "common/model/record.h"
#include "common/model/span_iter.h"

bool tensor_counters_init(struct tensor_counters *counters, const struct model *model,
                          ProtobufCBinaryData rules, struct status *status)
{
    if (!rules_check(rules, model->count, status))
        return false;
    counters->rules = malloc(model->count);
    counters->steps = calloc(model->count, sizeof *counters->steps);
    counters->arrays = calloc(model->count, 1);
    counters->scalars = calloc(model->count * RULE_MAX_SCALARS, sizeof *counters->scalars);
    if (!counters->rules || !counters->steps || !counters->arrays || !counters->scalars)
        return fail_memory(status);
    memcpy(counters->rules, rules.data, model->count);
    tensor_counters_clear(counters, model);
    return true;
}

void tensor_counters_clear(struct tensor_counters *counters, const struct model *model)
{
    memset(counters->scalars, 0, model->count * RULE_MAX_SCALARS * sizeof *counters->scalars);
    for (size_t i = 0; i < model->count; i++) {
        counters->steps[i] = 0;
        /* A tensor with no elements has nothing to assign, so it counts as having its weights. */
        counters->arrays[i] = model->tensors[i]->elements == 0 ? ARRAYS_WEIGHTS : 0;
    }
}

void tensor_counters_free(struct tensor_counters *counters)
{
    free(counters->rules);
    free(counters->steps);
    free(counters->arrays);
    free(counters->scalars);
}

void tensor_counters_load(struct tensor_counters *counters, const Wire__Record *record)
{
    for (size_t i = 0; i < record->n_steps; i++) {
        counters->rules[i] = record->rules.data[i];
        counters->steps[i] = record->steps[i];
        for (uint32_t k = 0; k < RULE_MAX_SCALARS; k++)
            counters->scalars[i * RULE_MAX_SCALARS + k] = record_scalar(record, i, k);
        counters->arrays[i] = record->arrays.data[i] | (counters->arrays[i] & ARRAYS_WEIGHTS);
    }
}

bool tensor_counters_allow(const struct tensor_counters *counters, size_t tensor,
                           const struct rule *rule)
{
    bool has_state = counters->steps[tensor] > 0 || counters->arrays[tensor] & ARRAYS_MOMENTS;
    return !has_state || rule == tensor_counters_rule(counters, tensor);
}

struct rule_history tensor_counters_history(const struct tensor_counters *counters, size_t tensor)
{
    struct rule_history history = {.steps = counters->steps[tensor],
                                   .moments = counters->arrays[tensor] >> 1U};
    memcpy(history.scalars, &counters->scalars[tensor * RULE_MAX_SCALARS], sizeof history.scalars);
    return history;
}

void tensor_counters_step(struct tensor_counters *counters, size_t tensor, const struct rule *rule,
                          const double *options)
{
    struct rule_history next =
        rule_advance(rule, options, tensor_counters_history(counters, tensor));
    counters->rules[tensor] = rule_number(rule);
    counters->steps[tensor] = next.steps;
    memcpy(&counters->scalars[tensor * RULE_MAX_SCALARS], next.scalars, sizeof next.scalars);
}
