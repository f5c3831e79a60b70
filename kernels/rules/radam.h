/* torch.optim.RAdam: plain momentum until the variance can be trusted, and then a damped Adam. */
#pragma once

#include "kernels/rules/element.h"

enum radam_option {
    RADAM_LR,
    RADAM_BETA1,
    RADAM_BETA2,
    RADAM_EPS,
    RADAM_WEIGHT_DECAY,
    RADAM_DECOUPLED_WEIGHT_DECAY,
    RADAM_MAXIMIZE,
    RADAM_OPTIONS,
};

enum radam_moment {
    RADAM_MEAN,
    RADAM_SQUARE,
};

enum radam_constant {
    RADAM_ONE_MINUS_BETA1,
    RADAM_SQUARE_SHARE,
    RADAM_ONE_MINUS_BETA2,
    RADAM_FLOOR,
    RADAM_STEP_SIZE,
};

enum radam_flag {
    RADAM_ADAPTS = RULE_OWN_FLAG,
};

KERNEL_INLINE void radam_element(const struct rule_step *step, uint32_t set, float gradient,
                                 struct element *element)
{
    (void)set;
    const float *constants = step->constants;
    float *moments = element->moments;
    float mean = between(moments[RADAM_MEAN], gradient, constants[RADAM_ONE_MINUS_BETA1]);
    float square = mean_square(moments[RADAM_SQUARE], constants[RADAM_SQUARE_SHARE], gradient,
                               constants[RADAM_ONE_MINUS_BETA2]);
    moments[RADAM_MEAN] = mean;
    moments[RADAM_SQUARE] = square;

    float denominator =
        choose(step->flags & RADAM_ADAPTS, sqrtf(square) + constants[RADAM_FLOOR], 1);
    element->weight -= quotient(product(constants[RADAM_STEP_SIZE], mean), denominator);
}

static inline void radam_prepare(const double *options, struct rule_history past,
                                 struct rule_step *prepared)
{
    uint64_t step = past.steps + 1;
    double lr = options[RADAM_LR];
    double beta2 = options[RADAM_BETA2];
    double step_size = lr / (1 - whole_power(options[RADAM_BETA1], step));
    double beta2_power = whole_power(beta2, step);
    /* The effective length of the moving average of squares: in the limit, and at this step. */
    double rho_infinity = 2 / (1 - beta2) - 1;
    double rho = rho_infinity - 2 * (double)step * beta2_power / (1 - beta2_power);
    if (rho > 5) {
        double rectifier =
            (rho - 4) * (rho - 2) * rho_infinity / ((rho_infinity - 4) * (rho_infinity - 2) * rho);
        step_size *= sqrt(rectifier * (1 - beta2_power));
        prepared->flags |= RADAM_ADAPTS;
    }
    prepare_direction(prepared, options[RADAM_MAXIMIZE]);
    prepare_either_decay(prepared, options[RADAM_WEIGHT_DECAY],
                         options[RADAM_DECOUPLED_WEIGHT_DECAY], lr);

    float *constants = prepared->constants;
    constants[RADAM_ONE_MINUS_BETA1] = (float)(1 - options[RADAM_BETA1]);
    constants[RADAM_SQUARE_SHARE] = (float)beta2;
    constants[RADAM_ONE_MINUS_BETA2] = (float)(1 - beta2);
    constants[RADAM_FLOOR] = (float)options[RADAM_EPS];
    constants[RADAM_STEP_SIZE] = (float)step_size;
}

static const struct rule_option radam_options[RADAM_OPTIONS] = {
    [RADAM_LR] = {"lr", 1e-3, RULE_NOT_NEGATIVE},
    [RADAM_BETA1] = {"beta1", 0.9, RULE_BELOW_ONE},
    [RADAM_BETA2] = {"beta2", 0.999, RULE_BELOW_ONE},
    [RADAM_EPS] = {"eps", 1e-8, RULE_NOT_NEGATIVE},
    [RADAM_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [RADAM_DECOUPLED_WEIGHT_DECAY] = {"decoupled_weight_decay", 0, RULE_FLAG},
    [RADAM_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule radam_rule = {
    .name = "radam",
    .option_count = RADAM_OPTIONS,
    .options = radam_options,
    .moments = {"exp_avg", "exp_avg_sq"},
    .prepare = radam_prepare,
};
