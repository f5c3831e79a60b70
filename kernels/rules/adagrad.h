/* torch.optim.Adagrad. Its sum takes its initial value on the step that first writes it. */
#pragma once

#include "kernels/rules/element.h"

enum adagrad_option {
    ADAGRAD_LR,
    ADAGRAD_LR_DECAY,
    ADAGRAD_WEIGHT_DECAY,
    ADAGRAD_INITIAL_ACCUMULATOR_VALUE,
    ADAGRAD_EPS,
    ADAGRAD_MAXIMIZE,
    ADAGRAD_OPTIONS,
};

enum adagrad_moment {
    ADAGRAD_SUM,
};

enum adagrad_constant {
    ADAGRAD_START,
    ADAGRAD_FLOOR,
    ADAGRAD_STEP_SIZE,
};

KERNEL_INLINE void adagrad_element(const struct rule_step *step, uint32_t set, float gradient,
                                   struct element *element)
{
    (void)set;
    const float *constants = step->constants;
    float *moments = element->moments;
    float sum = moments[ADAGRAD_SUM] + constants[ADAGRAD_START] + product(gradient, gradient);
    moments[ADAGRAD_SUM] = sum;
    float denominator = sqrtf(sum) + constants[ADAGRAD_FLOOR];
    element->weight -= quotient(product(constants[ADAGRAD_STEP_SIZE], gradient), denominator);
}

static inline void adagrad_prepare(const double *options, struct rule_history past,
                                   struct rule_step *prepared)
{
    double slowing = 1 + (double)past.steps * options[ADAGRAD_LR_DECAY];
    prepare_direction(prepared, options[ADAGRAD_MAXIMIZE]);
    prepare_decay(prepared, options[ADAGRAD_WEIGHT_DECAY]);

    float *constants = prepared->constants;
    constants[ADAGRAD_START] = past.moments ? 0 : (float)options[ADAGRAD_INITIAL_ACCUMULATOR_VALUE];
    constants[ADAGRAD_FLOOR] = (float)options[ADAGRAD_EPS];
    constants[ADAGRAD_STEP_SIZE] = (float)(options[ADAGRAD_LR] / slowing);
}

static const struct rule_option adagrad_options[ADAGRAD_OPTIONS] = {
    [ADAGRAD_LR] = {"lr", 1e-2, RULE_NOT_NEGATIVE},
    [ADAGRAD_LR_DECAY] = {"lr_decay", 0, RULE_NOT_NEGATIVE},
    [ADAGRAD_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [ADAGRAD_INITIAL_ACCUMULATOR_VALUE] = {"initial_accumulator_value", 0, RULE_NOT_NEGATIVE},
    [ADAGRAD_EPS] = {"eps", 1e-10, RULE_NOT_NEGATIVE},
    [ADAGRAD_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule adagrad_rule = {
    .name = "adagrad",
    .option_count = ADAGRAD_OPTIONS,
    .options = adagrad_options,
    .moments = {"sum"},
    .prepare = adagrad_prepare,
};
