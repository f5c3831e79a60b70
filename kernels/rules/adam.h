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
    ADAM_ONE_MINUS_BETA1,
    ADAM_SQUARE_SHARE,
    ADAM_ONE_MINUS_BETA2,
    ADAM_ROOT_CORRECTION,
    ADAM_FLOOR,
    ADAM_STEP_SIZE,
};

KERNEL_INLINE void adam_element(const struct rule_step *step, uint32_t set, float gradient,
                                struct element *element)
{
    const float *constants = step->constants;
    float *moments = element->moments;
    float mean = between(moments[ADAM_MEAN], gradient, constants[ADAM_ONE_MINUS_BETA1]);
    float square = mean_square(moments[ADAM_SQUARE], constants[ADAM_SQUARE_SHARE], gradient,
                               constants[ADAM_ONE_MINUS_BETA2]);
    moments[ADAM_MEAN] = mean;
    moments[ADAM_SQUARE] = square;
    if (has_moment(set, ADAM_LARGEST_SQUARE)) {
        square = larger(moments[ADAM_LARGEST_SQUARE], square);
        moments[ADAM_LARGEST_SQUARE] = square;
    }

    float denominator =
        product(sqrtf(square), constants[ADAM_ROOT_CORRECTION]) + constants[ADAM_FLOOR];
    element->weight -= quotient(product(constants[ADAM_STEP_SIZE], mean), denominator);
}

static inline void adam_prepare(const double *options, struct rule_history past,
                                struct rule_step *prepared)
{
    uint64_t step = past.steps + 1;
    double lr = options[ADAM_LR];
    double beta1 = options[ADAM_BETA1];
    double beta2 = options[ADAM_BETA2];
    prepare_direction(prepared, options[ADAM_MAXIMIZE]);
    prepare_either_decay(prepared, options[ADAM_WEIGHT_DECAY], options[ADAM_DECOUPLED_WEIGHT_DECAY],
                         lr);

    float *constants = prepared->constants;
    constants[ADAM_ONE_MINUS_BETA1] = (float)(1 - beta1);
    constants[ADAM_SQUARE_SHARE] = (float)beta2;
    constants[ADAM_ONE_MINUS_BETA2] = (float)(1 - beta2);
    constants[ADAM_ROOT_CORRECTION] = (float)(1 / sqrt(1 - whole_power(beta2, step)));
    constants[ADAM_FLOOR] = (float)options[ADAM_EPS];
    constants[ADAM_STEP_SIZE] = (float)(lr / (1 - whole_power(beta1, step)));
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
    .switches = {RULE_ALWAYS, RULE_ALWAYS, ADAM_AMSGRAD},
    .prepare = adam_prepare,
};
