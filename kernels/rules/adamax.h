/* torch.optim.Adamax: Adam with a fading maximum in place of the mean square. */
#pragma once

#include "kernels/rules/element.h"

enum adamax_option {
    ADAMAX_LR,
    ADAMAX_BETA1,
    ADAMAX_BETA2,
    ADAMAX_EPS,
    ADAMAX_WEIGHT_DECAY,
    ADAMAX_MAXIMIZE,
    ADAMAX_OPTIONS,
};

enum adamax_moment {
    ADAMAX_MEAN,
    ADAMAX_PEAK,
};

enum adamax_constant {
    ADAMAX_ONE_MINUS_BETA1,
    ADAMAX_PEAK_SHARE,
    ADAMAX_FLOOR,
    ADAMAX_STEP_SIZE,
};

KERNEL_INLINE void adamax_element(const struct rule_step *step, uint32_t set, float gradient,
                                  struct element *element)
{
    (void)set;
    const float *constants = step->constants;
    float *moments = element->moments;
    float mean = between(moments[ADAMAX_MEAN], gradient, constants[ADAMAX_ONE_MINUS_BETA1]);
    float peak = larger(product(constants[ADAMAX_PEAK_SHARE], moments[ADAMAX_PEAK]),
                        fabsf(gradient) + constants[ADAMAX_FLOOR]);
    moments[ADAMAX_MEAN] = mean;
    moments[ADAMAX_PEAK] = peak;
    element->weight -= quotient(product(constants[ADAMAX_STEP_SIZE], mean), peak);
}

static inline void adamax_prepare(const double *options, struct rule_history past,
                                  struct rule_step *prepared)
{
    double correction = 1 - whole_power(options[ADAMAX_BETA1], past.steps + 1);
    prepare_direction(prepared, options[ADAMAX_MAXIMIZE]);
    prepare_decay(prepared, options[ADAMAX_WEIGHT_DECAY]);

    float *constants = prepared->constants;
    constants[ADAMAX_ONE_MINUS_BETA1] = (float)(1 - options[ADAMAX_BETA1]);
    constants[ADAMAX_PEAK_SHARE] = (float)options[ADAMAX_BETA2];
    constants[ADAMAX_FLOOR] = (float)options[ADAMAX_EPS];
    constants[ADAMAX_STEP_SIZE] = (float)(options[ADAMAX_LR] / correction);
}

static const struct rule_option adamax_options[ADAMAX_OPTIONS] = {
    [ADAMAX_LR] = {"lr", 2e-3, RULE_NOT_NEGATIVE},
    [ADAMAX_BETA1] = {"beta1", 0.9, RULE_BELOW_ONE},
    [ADAMAX_BETA2] = {"beta2", 0.999, RULE_BELOW_ONE},
    [ADAMAX_EPS] = {"eps", 1e-8, RULE_NOT_NEGATIVE},
    [ADAMAX_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [ADAMAX_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule adamax_rule = {
    .name = "adamax",
    .option_count = ADAMAX_OPTIONS,
    .options = adamax_options,
    .moments = {"exp_avg", "exp_inf"},
    .prepare = adamax_prepare,
};
