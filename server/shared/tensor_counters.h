/* What a job's state records of each tensor beside its elements, as in a Record.
 *
 * The lead and every shard keep the counters of all tensors, whoever owns their elements. All of
 * them count the same plans and loads, so their counters stay equal and need never be sent. */
#pragma once

#include "common/model/model.h"
#include "kernels/rule.h"
#include "stepwell/v1/training.pb-c.h"

/* Each array is indexed by tensor. */
struct tensor_counters {
    uint64_t *steps; /* how many steps have updated the tensor */
    uint8_t *arrays; /* which of its weights and moments the job has */
    float *scalars;  /* the rule's scalar for it, if the rule has one */
};

/* Makes the counters of a job with no state. Call tensor_counters_free() even if this fails. */
bool tensor_counters_init(struct tensor_counters *counters, const struct model *model,
                          struct status *status);
void tensor_counters_free(struct tensor_counters *counters);

/* Resets the counters to those of a job with no state. */
void tensor_counters_clear(struct tensor_counters *counters, const struct model *model);

/* Counts a load of `record`. A tensor for which the load brings no weights keeps those it has. */
void tensor_counters_load(struct tensor_counters *counters, const Wire__Record *record);

/* Returns a tensor's counters in the form that a rule takes. */
static inline struct rule_history tensor_counters_history(const struct tensor_counters *counters,
                                                          size_t tensor)
{
    return (struct rule_history){counters->steps[tensor], counters->arrays[tensor] >> 1U,
                                 counters->scalars[tensor]};
}
