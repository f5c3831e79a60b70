/* torch.optim.Adam, with AMSGrad and either kind of weight decay. */
#pragma once

#include "kernels/rules/element.h"

enum adam_option {
    ADAM_LR,
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPS,
    ADAM_WEIGHT_DECAY,
    ADAM_AMSGRAD,
    ADAM_MAXIMIZE,
    ADAM_DECOUPLED_WEIGHT_DECAY,
    ADAM_OPTIONS,
};

enum adam_moment {
    ADAM_MEAN,
    ADAM_SQUARE,
    ADAM_LARGEST_SQUARE,
};

enum adam_constant {
    ADAM_DECAY,
    ADAM_ONE_MINUS_BETA1,
    ADAM_SQUARE_SHARE,
    ADAM_ONE_MINUS_BETA2,
    ADAM_ROOT_CORRECTION,
    ADAM_FLOOR,
    ADAM_STEP_SIZE,
};

enum adam_flag {
    ADAM_DECAYS_GRADIENT = 1,
    ADAM_DECAYS_WEIGHT = 2,
};

KERNEL_INLINE void adam_element(const struct rule_step *step, uint32_t moment_count, float gradient,
                                struct element *element)
{
    const float *constants = step->constants;
    float *moments = element->moments;
    if (step->flags & ADAM_DECAYS_WEIGHT)
        element->weight = product(constants[ADAM_DECAY], element->weight);
    else if (step->flags & ADAM_DECAYS_GRADIENT)
        gradient += product(constants[ADAM_DECAY], element->weight);

    float mean = between(moments[ADAM_MEAN], gradient, constants[ADAM_ONE_MINUS_BETA1]);
    float square = product(constants[ADAM_SQUARE_SHARE], moments[ADAM_SQUARE]) +
                   product(product(constants[ADAM_ONE_MINUS_BETA2], gradient), gradient);
    moments[ADAM_MEAN] = mean;
    moments[ADAM_SQUARE] = square;
    if (moment_count > ADAM_LARGEST_SQUARE) {
        square = larger(moments[ADAM_LARGEST_SQUARE], square);
        moments[ADAM_LARGEST_SQUARE] = square;
    }

    float spread = product(sqrtf(square), constants[ADAM_ROOT_CORRECTION]) + constants[ADAM_FLOOR];
    element->weight -= quotient(product(constants[ADAM_STEP_SIZE], mean), spread);
}

static inline void adam_prepare(const double *options, uint64_t step, uint32_t moments_held,
                                struct rule_step *prepared)
{
    (void)moments_held;
    double lr = options[ADAM_LR];
    double beta1 = options[ADAM_BETA1];
    double beta2 = options[ADAM_BETA2];
    double decay = options[ADAM_WEIGHT_DECAY];
    bool decoupled = options[ADAM_DECOUPLED_WEIGHT_DECAY] != 0;
    prepared->maximize = options[ADAM_MAXIMIZE] != 0;
    if (decay != 0)
        prepared->flags = decoupled ? ADAM_DECAYS_WEIGHT : ADAM_DECAYS_GRADIENT;

    float *constants = prepared->constants;
    constants[ADAM_DECAY] = (float)(decoupled ? 1 - lr * decay : decay);
    constants[ADAM_ONE_MINUS_BETA1] = (float)(1 - beta1);
    constants[ADAM_SQUARE_SHARE] = (float)beta2;
    constants[ADAM_ONE_MINUS_BETA2] = (float)(1 - beta2);
    constants[ADAM_ROOT_CORRECTION] = (float)(1 / sqrt(1 - whole_power(beta2, step)));
    constants[ADAM_FLOOR] = (float)options[ADAM_EPS];
    constants[ADAM_STEP_SIZE] = (float)(lr / (1 - whole_power(beta1, step)));
}

static inline uint32_t adam_moment_count(const double *options)
{
    return options[ADAM_AMSGRAD] != 0 ? 3 : 2;
}

static const struct rule_option adam_options[ADAM_OPTIONS] = {
    [ADAM_LR] = {"lr", 1e-3, RULE_NOT_NEGATIVE},
    [ADAM_BETA1] = {"beta1", 0.9, RULE_BELOW_ONE},
    [ADAM_BETA2] = {"beta2", 0.999, RULE_BELOW_ONE},
    [ADAM_EPS] = {"eps", 1e-8, RULE_NOT_NEGATIVE},
    [ADAM_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [ADAM_AMSGRAD] = {"amsgrad", 0, RULE_FLAG},
    [ADAM_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
    [ADAM_DECOUPLED_WEIGHT_DECAY] = {"decoupled_weight_decay", 0, RULE_FLAG},
};

static const struct rule adam_rule = {
    .name = "adam",
    .option_count = ADAM_OPTIONS,
    .options = adam_options,
    .moments = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    .moment_count = adam_moment_count,
    .prepare = adam_prepare,
};
