/* The update rules: their names, options and moments. The maths is in rules/. */
#pragma once

#include <stdint.h>

#include "common/status.h"

enum {
    RULE_MAX_OPTIONS = 12,
    RULE_MAX_MOMENTS = 3,
    RULE_MAX_CONSTANTS = 12,
};

enum rule_range {
    RULE_FLAG,         /* 0 or 1 */
    RULE_NOT_NEGATIVE, /* and finite in float32 */
    RULE_UP_TO_ONE,    /* [0, 1] */
    RULE_BELOW_ONE,    /* [0, 1) */
};

struct rule_option {
    const char *name; /* torch.optim's */
    double initial;   /* torch.optim's default */
    enum rule_range range;
};

/* What a kernel needs to make one step of one tensor, worked out once on the host. */
struct rule_step {
    uint32_t kernel;       /* the rule's row in rules/all.h */
    uint32_t moment_count; /* the kernel touches no moment past these */
    bool maximize;         /* the rule sees the gradient negated */
    uint32_t flags;        /* these and the constants mean what the rule says */
    float constants[RULE_MAX_CONSTANTS];
};

/* Hyperparameters are an array of doubles in the order of `options`. */
struct rule {
    const char *name;
    uint32_t option_count;
    const struct rule_option *options;
    const char *moments[RULE_MAX_MOMENTS]; /* torch.optim's names; NULL past the last */

    /* Private: the rule's own part of the functions below. `check` may be NULL. */
    bool (*check)(const double *options, struct status *status);
    uint32_t (*moment_count)(const double *options);
    void (*prepare)(const double *options, uint64_t step, uint32_t moments_held,
                    struct rule_step *prepared);
};

/* Each error lists the names that there are. */
const struct rule *rule_find(const char *name, struct status *status);
bool rule_find_option(const struct rule *rule, const char *name, uint32_t *index,
                      struct status *status);

/* Checks one value's range; rule_check() checks them all, and that they suit each other. */
bool rule_check_option(const struct rule *rule, uint32_t index, double value,
                       struct status *status);
bool rule_check(const struct rule *rule, const double *options, struct status *status);

/* How many of the rule's moments, from the first, these options use. */
uint32_t rule_moment_count(const struct rule *rule, const double *options);

/* `step` counts the tensor's updates from 1. `moments_held` is how many of its moments any earlier
 * step has written; the rest are zero. */
void rule_prepare(const struct rule *rule, const double *options, uint64_t step,
                  uint32_t moments_held, struct rule_step *prepared);
