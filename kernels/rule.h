/* The update rules: their names, options and moments. The maths is in rules/. */
#pragma once

#include <stdint.h>

#include "common/base/status.h"

enum {
    RULE_MAX_OPTIONS = 12,
    RULE_MAX_MOMENTS = 3,
    RULE_MAX_CONSTANTS = 12,
    RULE_ALWAYS = 0, /* in `switches`; option 0 is "lr", which turns no moment on */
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

/* What a tensor's earlier steps have left, besides the elements. A *set* of moments has a bit for
 * each, by its place in the rule's list. */
struct rule_history {
    uint64_t steps;
    uint32_t moments; /* the set that has been written; the rest are zero */
    float scalar;     /* means nothing while that set is empty */
};

enum rule_flag {
    RULE_MAXIMIZES = 1,
    RULE_DECAYS_GRADIENT = 2,
    RULE_DECAYS_WEIGHT = 4,
    RULE_OWN_FLAG = 8, /* the bits from here on mean what each rule defines */
};

/* What a kernel needs to make one step of one tensor, worked out once on the host. */
struct rule_step {
    uint32_t kernel;  /* the rule's row in rules/all.h */
    uint32_t moments; /* the set that the kernel touches */
    uint32_t flags;
    /* This times the weight is added to the gradient, with RULE_DECAYS_GRADIENT, or replaces the
     * weight, with RULE_DECAYS_WEIGHT. */
    float decay;
    float constants[RULE_MAX_CONSTANTS];
};

/* Hyperparameters are an array of doubles in the order of `options`, whose first is "lr". */
struct rule {
    const char *name; /* torch.optim's class, in small letters */
    uint32_t option_count;
    const struct rule_option *options;
    const char *moments[RULE_MAX_MOMENTS]; /* torch.optim's names; NULL past the last */
    /* By moment: the option that turns it on by not being 0, or RULE_ALWAYS. */
    uint32_t switches[RULE_MAX_MOMENTS];
    /* The name of a number from 0 to 1 that each tensor carries from step to step, or NULL. */
    const char *scalar;

    /* Private: the rule's own part of the functions below. Only `prepare` is required. */
    bool (*check)(const double *options, struct status *status);
    void (*prepare)(const double *options, struct rule_history past, struct rule_step *prepared);
    float (*next_scalar)(const double *options, struct rule_history past);
};

/* These find a rule, and one of a rule's options, by name. On failure the error lists the valid
 * names. */
const struct rule *rule_find(const char *name, struct status *status);
bool rule_find_option(const struct rule *rule, const char *name, uint32_t *index,
                      struct status *status);

/* rule_check_option() checks one value's range. rule_check() checks every value, and that the
 * values suit each other. */
bool rule_check_option(const struct rule *rule, uint32_t index, double value,
                       struct status *status);
bool rule_check(const struct rule *rule, const double *options, struct status *status);

/* Returns the set of moments that these options use. */
uint32_t rule_moments(const struct rule *rule, const double *options);

/* rule_prepare() works out the step that follows `past`, and rule_advance() the history that the
 * step leaves. */
void rule_prepare(const struct rule *rule, const double *options, struct rule_history past,
                  struct rule_step *prepared);
struct rule_history rule_advance(const struct rule *rule, const double *options,
                                 struct rule_history past);
