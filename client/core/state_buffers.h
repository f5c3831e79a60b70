/* The caller's host memory for a job's state. A consolidation writes it, and a restore reads it. */
#pragma once

#include "common/model/span_iter.h"

enum {
    MAX_STATE_NAMES = 32 /* more than all the rules have between them, of moments or of scalars */
};

/* The caller owns all of this memory. Each list has an entry for each tensor. Any list may be NULL,
 * and so may any pointer in a list. A name applies to each tensor whose rule has it. */
struct state_buffers {
    uint64_t *step_count;
    uint64_t *steps;
    void **weights;
    const char **rules;
    size_t moment_count;
    struct {
        const char *name;
        void **arrays;
    } moments[MAX_STATE_NAMES];
    size_t scalar_count;
    struct {
        const char *name;
        float *values;
    } scalars[MAX_STATE_NAMES];
    const Wire__DataCursor *cursor; /* for a restore, which copies it; NULL keeps the job's */
};

/* Fails if the caller gives a name twice, a moment that none of `rules` has, or a scalar that no
 * rule at all has. */
bool state_buffers_check(const struct state_buffers *state_buffers, const struct rule_set *rules,
                         struct status *status);

/* Returns the caller's memory for one array of a tensor under `rule`, or NULL if there is none. */
void *state_buffers_array(const struct state_buffers *state_buffers, size_t tensor,
                          const struct rule *rule, uint32_t array);

/* Returns the caller's list for the scalar of this name, or NULL if there is none. */
float *state_buffers_scalars(const struct state_buffers *state_buffers, const char *name);
