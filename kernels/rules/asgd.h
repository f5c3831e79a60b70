/* torch.optim.ASGD: SGD with a falling step size, which also keeps an average of the weights. Each
 * step uses the `eta` and `mu` that the step before it left, so a new lr takes effect a step late.
 */
#pragma once

#include "kernels/power.h"
#include "kernels/rules/element.h"

enum asgd_option {
    ASGD_LR,
    ASGD_LAMBD,
    ASGD_ALPHA,
    ASGD_T0,
    ASGD_WEIGHT_DECAY,
    ASGD_MAXIMIZE,
    ASGD_OPTIONS,
};

enum asgd_moment {
    ASGD_AVERAGE,
};

enum asgd_scalar {
    ASGD_ETA,
    ASGD_MU,
    ASGD_SCALARS,
};

enum asgd_constant {
    ASGD_WEIGHT_SHARE,
    ASGD_STEP_SIZE,
    ASGD_AVERAGE_STEP,
};

enum asgd_flag {
    ASGD_AVERAGES = RULE_OWN_FLAG, /* otherwise the average is a copy of the weight */
};

KERNEL_INLINE void asgd_element(const struct rule_step *step, uint32_t set, float gradient,
                                struct element *element)
{
    (void)set;
    const float *constants = step->constants;
    float weight = product(constants[ASGD_WEIGHT_SHARE], element->weight) -
                   product(constants[ASGD_STEP_SIZE], gradient);
    float average = element->moments[ASGD_AVERAGE];
    average += product(weight - average, constants[ASGD_AVERAGE_STEP]);
    element->weight = weight;
    element->moments[ASGD_AVERAGE] = choose(step->flags & ASGD_AVERAGES, average, weight);
}

static inline void asgd_prepare(const double *options, struct rule_history past,
                                struct rule_step *prepared)
{
    float eta = past.moments ? past.scalars[ASGD_ETA] : (float)options[ASGD_LR];
    float mu = past.moments ? past.scalars[ASGD_MU] : 1;
    prepare_direction(prepared, options[ASGD_MAXIMIZE]);
    prepare_decay(prepared, options[ASGD_WEIGHT_DECAY]);
    if (mu != 1)
        prepared->flags |= ASGD_AVERAGES;

    float *constants = prepared->constants;
    constants[ASGD_WEIGHT_SHARE] = (float)(1 - options[ASGD_LAMBD] * (double)eta);
    constants[ASGD_STEP_SIZE] = eta;
    constants[ASGD_AVERAGE_STEP] = mu;
}

static inline void asgd_next_scalars(const double *options, struct rule_history past,
                                     float *scalars)
{
    double step = (double)(past.steps + 1);
    double lr = options[ASGD_LR];
    double eta = lr * real_power(1 + options[ASGD_LAMBD] * lr * step, -options[ASGD_ALPHA]);
    scalars[ASGD_ETA] = f64_narrow(eta);
    scalars[ASGD_MU] = f64_narrow(1 / fmax(1, step - options[ASGD_T0]));
}

static const struct rule_option asgd_options[ASGD_OPTIONS] = {
    [ASGD_LR] = {"lr", 1e-2, RULE_NOT_NEGATIVE},
    [ASGD_LAMBD] = {"lambd", 1e-4, RULE_NOT_NEGATIVE},
    [ASGD_ALPHA] = {"alpha", 0.75, RULE_NOT_NEGATIVE},
    [ASGD_T0] = {"t0", 1e6, RULE_FINITE},
    [ASGD_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [ASGD_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule asgd_rule = {
    .name = "asgd",
    .option_count = ASGD_OPTIONS,
    .options = asgd_options,
    .moments = {"ax"},
    .scalar_count = ASGD_SCALARS,
    .scalars = {{"eta", RULE_NOT_NEGATIVE}, {"mu", RULE_UP_TO_ONE}},
    .prepare = asgd_prepare,
    .next_scalars = asgd_next_scalars,
};
