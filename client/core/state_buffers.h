/* A job's state in a caller's host memory: where to consolidate it to, or to restore it from. */
#pragma once

#include "common/model/span_iter.h"
#include "kernels/rule.h"

/* All of it is the caller's. Any list, or entry of one, may be NULL. */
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

/* The caller's lists, by array. Fails if it names a moment twice, or one that the rule lacks. */
bool state_buffers_arrange(const struct state_buffers *state_buffers, const struct rule *rule,
                           void **lists[static 1 + RULE_MAX_MOMENTS], struct status *status);
