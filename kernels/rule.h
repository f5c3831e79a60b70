/* The update rules: their names, options and moments. The maths is in rules/. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/status.h"

enum {
    MAX_RULES = 32,
    RULE_MAX_OPTIONS = 12,
    RULE_MAX_MOMENTS = 3,
    RULE_MAX_SCALARS = 2,
    RULE_MAX_CONSTANTS = 12,
    RULE_ALWAYS = 0, /* in `switches`; option 0 is "lr", which turns no moment on */
    /* A CPU makes about this many of a matrix product's multiplications in the time that it takes
     * to update one element by AdamW. That time is the unit of work. */
    CPU_MULTIPLICATIONS_PER_ELEMENT = 48,
};

enum rule_range {
    RULE_FLAG,         /* 0 or 1 */
    RULE_NOT_NEGATIVE, /* and finite in float32 */
    RULE_UP_TO_ONE,    /* [0, 1] */
    RULE_BELOW_ONE,    /* [0, 1) */
    RULE_FINITE,       /* in float32 */
    RULE_NOT_POSITIVE, /* and finite in float32 */
    RULE_AT_LEAST_ONE, /* infinity included */
};

struct rule_option {
    const char *name; /* torch.optim's */
    double initial;   /* torch.optim's default */
    enum rule_range range;
};

/* A number that each tensor carries from step to step. */
struct rule_scalar {
    const char *name; /* torch.optim's */
    enum rule_range range;
};

/* What a tensor's earlier steps have left, besides the elements. A *set* of moments has a bit for
 * each, by its place in the rule's list. */
struct rule_history {
    uint64_t steps;
    uint32_t moments;                /* the set that has been written; the rest are zero */
    float scalars[RULE_MAX_SCALARS]; /* they mean nothing while that set is empty */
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

/* The sizes are borrowed, and may be NULL if there are no dimensions. */
struct tensor_shape {
    const uint64_t *sizes;
    size_t dimensions;
};

struct stages;

/* Private: a whole-tensor rule's own part of the functions below, and of tensor_update.h. */
struct whole_rule {
    bool multiplies; /* it needs the device's matrix products */
    uint64_t (*work)(struct tensor_shape shape);
    void (*list_stages)(struct stages *stages);
    /* The rest may be NULL, for a rule that takes any shape and whose moments all have it. */
    bool (*check_shape)(struct tensor_shape shape, struct status *status);
    uint32_t (*shape_moments)(struct tensor_shape shape);
    uint64_t (*moment_elements)(uint32_t moment, struct tensor_shape shape);
};

/* Hyperparameters are an array of doubles in the order of `options`, whose first is "lr". */
struct rule {
    const char *name; /* torch.optim's class, in small letters */
    uint32_t option_count;
    const struct rule_option *options;
    const char *moments[RULE_MAX_MOMENTS]; /* torch.optim's names; NULL past the last */
    /* By moment: the option that turns it on by not being 0, or RULE_ALWAYS. */
    uint32_t switches[RULE_MAX_MOMENTS];
    uint32_t scalar_count;
    struct rule_scalar scalars[RULE_MAX_SCALARS];

    /* Private: the rule's own part of the functions below. A rule has `prepare` or `whole`. */
    const struct whole_rule *whole;
    bool (*check)(const double *options, struct status *status);
    void (*prepare)(const double *options, struct rule_history past, struct rule_step *prepared);
    void (*next_scalars)(const double *options, struct rule_history past, float *scalars);
};

/* The rule of tensors that an optimizer in the trainers steps. It has no options, no moments and no
 * maths: the shards only take the new weights. */
extern const struct rule trainer_rule;

/* Returns what a sentence calls the rule's optimizer. That is the rule's name, except that the bare
 * word "trainer" would read as the name of an optimizer. */
const char *rule_describe(const struct rule *rule);

/* These find a rule, and one of a rule's options, by name. On failure the error lists the valid
 * names. */
const struct rule *rule_find(const char *name, struct status *status);
bool rule_find_option(const struct rule *rule, const char *name, uint32_t *index,
                      struct status *status);

/* A rule's number is its place in the table of rules, and is below MAX_RULES. Messages name rules
 * by number, so a change to the table is a change of protocol. rule_at() returns NULL if no rule
 * has the number. */
uint8_t rule_number(const struct rule *rule);
const struct rule *rule_at(uint32_t number);

/* Returns NULL if the value is in range, which NaN never is. Otherwise describes the range. */
const char *rule_unmet_range(enum rule_range range, double value);

/* rule_check_option() checks one value's range. rule_check() checks every value, and that the
 * values suit each other. */
bool rule_check_option(const struct rule *rule, uint32_t index, double value,
                       struct status *status);
bool rule_check(const struct rule *rule, const double *options, struct status *status);

/* Returns the set of moments that these options use. A tensor has only those of them that are in
 * rule_shape_moments() too. */
uint32_t rule_moments(const struct rule *rule, const double *options);

/* rule_prepare() works out the step that follows `past`, and rule_advance() the history that the
 * step leaves. */
void rule_prepare(const struct rule *rule, const double *options, struct rule_history past,
                  struct rule_step *prepared);
struct rule_history rule_advance(const struct rule *rule, const double *options,
                                 struct rule_history past);

/* ---- Shapes. Most rules step each element by itself, in the device's `update`. A *whole-tensor*
 * rule needs all of a tensor on one device. It is run by tensor_update.h, not rule_prepare(). */

static inline bool rule_is_whole(const struct rule *rule)
{
    return rule->whole != NULL;
}

/* Returns the number of elements. The caller has checked that it does not overflow. */
uint64_t tensor_shape_elements(struct tensor_shape shape);

/* Checks that the rule can step a tensor of this shape. The error has a remedy, and says "this
 * tensor", so the caller adds the name. The functions below need a shape that has passed. */
bool rule_check_shape(const struct rule *rule, struct tensor_shape shape, struct status *status);

/* Returns the set of moments that a tensor of this shape can have, under any options. */
uint32_t rule_shape_moments(const struct rule *rule, struct tensor_shape shape);

/* Returns a moment's length, which is 0 if the shape does not have that moment. Only for a tensor
 * with no elements can it be more than the tensor's. */
uint64_t rule_moment_elements(const struct rule *rule, uint32_t moment, struct tensor_shape shape);

/* Estimates the time that a CPU takes for one step, in units of one element's AdamW update. The
 * estimates for all of a model's tensors add up to less than 2^60. */
uint64_t rule_work(const struct rule *rule, struct tensor_shape shape);
