/* torch.optim.NAdam: Adam with Nesterov's look-ahead, and a momentum that warms up. */
#pragma once

#include "kernels/rules/element.h"

enum nadam_option {
    NADAM_LR,
    NADAM_BETA1,
    NADAM_BETA2,
    NADAM_EPS,
    NADAM_WEIGHT_DECAY,
    NADAM_MOMENTUM_DECAY,
    NADAM_DECOUPLED_WEIGHT_DECAY,
    NADAM_MAXIMIZE,
    NADAM_OPTIONS,
};

enum nadam_moment {
    NADAM_MEAN,
    NADAM_SQUARE,
};

enum nadam_constant {
    NADAM_ONE_MINUS_BETA1,
    NADAM_SQUARE_SHARE,
    NADAM_ONE_MINUS_BETA2,
    NADAM_FLOOR,
    NADAM_ROOT_CORRECTION,
    NADAM_GRADIENT_STEP,
    NADAM_MEAN_STEP,
};

KERNEL_INLINE void nadam_element(const struct rule_step *step, uint32_t set, float gradient,
                                 struct element *element)
{
    (void)set;
    const float *constants = step->constants;
    float *moments = element->moments;
    float mean = between(moments[NADAM_MEAN], gradient, constants[NADAM_ONE_MINUS_BETA1]);
    float square = mean_square(moments[NADAM_SQUARE], constants[NADAM_SQUARE_SHARE], gradient,
                               constants[NADAM_ONE_MINUS_BETA2]);
    moments[NADAM_MEAN] = mean;
    moments[NADAM_SQUARE] = square;

    float denominator =
        product(sqrtf(square), constants[NADAM_ROOT_CORRECTION]) + constants[NADAM_FLOOR];
    float numerator = product(constants[NADAM_GRADIENT_STEP], gradient) +
                      product(constants[NADAM_MEAN_STEP], mean);
    element->weight -= quotient(numerator, denominator);
}

/* Returns 0.96 to a power that is not negative, with the same bits on every host. The whole part of
 * the power is taken by squaring, and the rest by the series for exp(), whose tenth term is too
 * small to count. */
static inline double nadam_decay(double exponent)
{
    const double log_of_base = -0.040821994520255166;
    if (exponent > 1024) /* too small to change a sum with 1 */
        return 0;
    uint64_t whole = (uint64_t)exponent;
    double rest = (exponent - (double)whole) * log_of_base;
    double series = 1;
    for (int term = 9; term > 0; term--)
        series = 1 + series * rest / term;
    return whole_power(0.96, whole) * series;
}

static inline double nadam_mu(const double *options, uint64_t step)
{
    return options[NADAM_BETA1] *
           (1 - nadam_decay((double)step * options[NADAM_MOMENTUM_DECAY]) / 2);
}

/* Returns the product of every step's mu so far, in float32 as torch keeps it. It is flushed by
 * hand, because a host's threads may or may not flush denormals. */
static inline float nadam_mu_product(const double *options, struct rule_history past)
{
    float mu = (float)nadam_mu(options, past.steps + 1);
    double exact = (past.moments ? (double)past.scalars[0] : 1) * (double)mu;
    return exact < (double)FLT_MIN ? 0 : (float)exact;
}

static inline void nadam_next_scalars(const double *options, struct rule_history past,
                                      float *scalars)
{
    scalars[0] = nadam_mu_product(options, past);
}

static inline void nadam_prepare(const double *options, struct rule_history past,
                                 struct rule_step *prepared)
{
    uint64_t step = past.steps + 1;
    double lr = options[NADAM_LR];
    double beta2 = options[NADAM_BETA2];
    double mu = nadam_mu(options, step);
    double next_mu = nadam_mu(options, step + 1);
    double mu_product = (double)nadam_mu_product(options, past);
    prepare_direction(prepared, options[NADAM_MAXIMIZE]);
    prepare_either_decay(prepared, options[NADAM_WEIGHT_DECAY],
                         options[NADAM_DECOUPLED_WEIGHT_DECAY], lr);

    float *constants = prepared->constants;
    constants[NADAM_ONE_MINUS_BETA1] = (float)(1 - options[NADAM_BETA1]);
    constants[NADAM_SQUARE_SHARE] = (float)beta2;
    constants[NADAM_ONE_MINUS_BETA2] = (float)(1 - beta2);
    constants[NADAM_FLOOR] = (float)options[NADAM_EPS];
    constants[NADAM_ROOT_CORRECTION] = (float)(1 / sqrt(1 - whole_power(beta2, step)));
    constants[NADAM_GRADIENT_STEP] = (float)(lr * (1 - mu) / (1 - mu_product));
    constants[NADAM_MEAN_STEP] = (float)(lr * next_mu / (1 - mu_product * next_mu));
}

static const struct rule_option nadam_options[NADAM_OPTIONS] = {
    [NADAM_LR] = {"lr", 2e-3, RULE_NOT_NEGATIVE},
    [NADAM_BETA1] = {"beta1", 0.9, RULE_BELOW_ONE},
    [NADAM_BETA2] = {"beta2", 0.999, RULE_BELOW_ONE},
    [NADAM_EPS] = {"eps", 1e-8, RULE_NOT_NEGATIVE},
    [NADAM_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [NADAM_MOMENTUM_DECAY] = {"momentum_decay", 4e-3, RULE_NOT_NEGATIVE},
    [NADAM_DECOUPLED_WEIGHT_DECAY] = {"decoupled_weight_decay", 0, RULE_FLAG},
    [NADAM_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule nadam_rule = {
    .name = "nadam",
    .option_count = NADAM_OPTIONS,
    .options = nadam_options,
    .moments = {"exp_avg", "exp_avg_sq"},
    .scalar_count = 1,
    .scalars = {{"mu_product", RULE_UP_TO_ONE}},
    .prepare = nadam_prepare,
    .next_scalars = nadam_next_scalars,
};
