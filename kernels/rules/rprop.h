/* torch.optim.Rprop. Each element has a step size of its own, which grows while the gradient keeps
 * its sign and shrinks when the sign flips. It starts at lr on the step that first writes it, and
 * lr is not used again. */
#pragma once

#include "kernels/rules/element.h"

enum rprop_option {
    RPROP_LR,
    RPROP_ETA1,
    RPROP_ETA2,
    RPROP_STEP_SIZE1,
    RPROP_STEP_SIZE2,
    RPROP_MAXIMIZE,
    RPROP_OPTIONS,
};

enum rprop_moment {
    RPROP_PREVIOUS,
    RPROP_STEP_SIZE,
};

enum rprop_constant {
    RPROP_START,
    RPROP_SHRINK,
    RPROP_GROW,
    RPROP_LEAST,
    RPROP_MOST,
};

KERNEL_INLINE void rprop_element(const struct rule_step *step, uint32_t set, float gradient,
                                 struct element *element)
{
    (void)set;
    const float *constants = step->constants;
    float *moments = element->moments;
    /* Only this product's sign counts, and torch has one down to the last denormal. The factor of
     * 2^24 moves the point at which it is flushed down to there. */
    float agreement = product(product(gradient, 16777216.0F), moments[RPROP_PREVIOUS]);
    bool flipped = agreement < 0;
    float factor = choose(agreement > 0, constants[RPROP_GROW], 1.0F);
    factor = choose(flipped, constants[RPROP_SHRINK], factor);

    float size = product(moments[RPROP_STEP_SIZE] + constants[RPROP_START], factor);
    size = choose(size < constants[RPROP_LEAST], constants[RPROP_LEAST], size);
    size = choose(size > constants[RPROP_MOST], constants[RPROP_MOST], size);
    float kept = choose(flipped, 0.0F, gradient);
    moments[RPROP_STEP_SIZE] = size;
    moments[RPROP_PREVIOUS] = kept;

    float sign = choose(kept > 0, 1.0F, choose(kept < 0, -1.0F, 0.0F));
    element->weight -= product(sign, size);
}

static inline void rprop_prepare(const double *options, struct rule_history past,
                                 struct rule_step *prepared)
{
    prepare_direction(prepared, options[RPROP_MAXIMIZE]);

    float *constants = prepared->constants;
    constants[RPROP_START] = past.moments ? 0 : (float)options[RPROP_LR];
    constants[RPROP_SHRINK] = (float)options[RPROP_ETA1];
    constants[RPROP_GROW] = (float)options[RPROP_ETA2];
    /* The limits are stored with no arithmetic that would flush them. */
    constants[RPROP_LEAST] = f64_narrow(options[RPROP_STEP_SIZE1]);
    constants[RPROP_MOST] = f64_narrow(options[RPROP_STEP_SIZE2]);
}

static inline bool rprop_check(const double *options, struct status *status)
{
    if (options[RPROP_ETA1] == 0 || options[RPROP_ETA2] <= 1)
        return fail(status, CODE_INVALID,
                    "rprop's eta1 is %g and its eta2 is %g; make the first more than 0, and the "
                    "second more than 1",
                    options[RPROP_ETA1], options[RPROP_ETA2]);
    if (options[RPROP_STEP_SIZE1] > options[RPROP_STEP_SIZE2])
        return fail(status, CODE_INVALID,
                    "rprop's step_size1 is %g and its step_size2 is %g; give the smaller first",
                    options[RPROP_STEP_SIZE1], options[RPROP_STEP_SIZE2]);
    return true;
}

static const struct rule_option rprop_options[RPROP_OPTIONS] = {
    [RPROP_LR] = {"lr", 1e-2, RULE_NOT_NEGATIVE},
    [RPROP_ETA1] = {"eta1", 0.5, RULE_BELOW_ONE},
    [RPROP_ETA2] = {"eta2", 1.2, RULE_NOT_NEGATIVE},
    [RPROP_STEP_SIZE1] = {"step_size1", 1e-6, RULE_NOT_NEGATIVE},
    [RPROP_STEP_SIZE2] = {"step_size2", 50, RULE_NOT_NEGATIVE},
    [RPROP_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule rprop_rule = {
    .name = "rprop",
    .option_count = RPROP_OPTIONS,
    .options = rprop_options,
    .moments = {"prev", "step_size"},
    .check = rprop_check,
    .prepare = rprop_prepare,
};
