/* What a job's state records of each tensor beside its elements, as in a Record.
 *
 * The lead and every shard keep the counters of all tensors, whoever owns their elements. All of
 * them count the same plans and loads, so their counters stay equal and need never be sent. */
#pragma once

#include "common/model/tensor_rules.h"
#include "stepwell/v1/training.pb-c.h"

/* Each array is indexed by tensor. */
struct tensor_counters {
    uint8_t *rules;  /* the number of its rule */
    uint64_t *steps; /* how many steps have updated the tensor */
    uint8_t *arrays; /* which of its weights and moments the job has */
    float *scalars;  /* RULE_MAX_SCALARS for each tensor */
};

/* Makes the counters of a job with no state, and checks `rules`. Call tensor_counters_free() even
 * if this fails. */
bool tensor_counters_init(struct tensor_counters *counters, const struct model *model,
                          ProtobufCBinaryData rules, struct status *status);
void tensor_counters_free(struct tensor_counters *counters);

/* Resets the counters to those of a job with no state. The tensors keep their rules. */
void tensor_counters_clear(struct tensor_counters *counters, const struct model *model);

/* Counts a load of `record`. A tensor for which the load brings no weights keeps those it has. */
void tensor_counters_load(struct tensor_counters *counters, const Wire__Record *record);

static inline const struct rule *tensor_counters_rule(const struct tensor_counters *counters,
                                                      size_t tensor)
{
    return rule_at(counters->rules[tensor]);
}

/* Returns whether a tensor can be stepped by `rule`: that is its rule, or it has no state yet. */
bool tensor_counters_allow(const struct tensor_counters *counters, size_t tensor,
                           const struct rule *rule);

/* Returns a tensor's counters in the form that a rule takes. */
struct rule_history tensor_counters_history(const struct tensor_counters *counters, size_t tensor);

/* Counts one step of a tensor, by a rule that the counters allow. */
void tensor_counters_step(struct tensor_counters *counters, size_t tensor, const struct rule *rule,
                          const double *options);
