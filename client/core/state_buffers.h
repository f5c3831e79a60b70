/* The caller's host memory for a job's state. A consolidation writes it, and a restore reads it. */
#pragma once

#include "common/model/span_iter.h"
#include "kernels/rule.h"

/* The caller owns all of this memory. Each list has an entry for each tensor. Any list may be NULL,
 * and so may any pointer in a list. */
struct state_buffers {
    uint64_t *step_count;
    uint64_t *steps;
    void **weights;
    size_t moment_count;
    struct {
        const char *name;
        void **arrays;
    } moments[RULE_MAX_MOMENTS];
    float *scalars;
};

/* Sorts the caller's lists into `lists` by array: the weights first, and then the rule's moments in
 * order. Fails if the caller names a moment twice, or names one that the rule lacks. */
bool state_buffers_arrange(const struct state_buffers *state_buffers, const struct rule *rule,
                           void **lists[static 1 + RULE_MAX_MOMENTS], struct status *status);
