/* torch.optim.RMSprop, which may be centered and may have momentum. */
#pragma once

#include "kernels/rules/element.h"

enum rmsprop_option {
    RMSPROP_LR,
    RMSPROP_ALPHA,
    RMSPROP_EPS,
    RMSPROP_WEIGHT_DECAY,
    RMSPROP_MOMENTUM,
    RMSPROP_CENTERED,
    RMSPROP_MAXIMIZE,
    RMSPROP_OPTIONS,
};

enum rmsprop_moment {
    RMSPROP_SQUARE,
    RMSPROP_BUFFER,
    RMSPROP_MEAN,
};

enum rmsprop_constant {
    RMSPROP_SQUARE_SHARE,
    RMSPROP_ONE_MINUS_ALPHA,
    RMSPROP_FLOOR,
    RMSPROP_BUFFER_SHARE,
    RMSPROP_STEP_SIZE,
};

KERNEL_INLINE void rmsprop_element(const struct rule_step *step, uint32_t set, float gradient,
                                   struct element *element)
{
    const float *constants = step->constants;
    float *moments = element->moments;
    float share = constants[RMSPROP_ONE_MINUS_ALPHA];
    float variance =
        mean_square(moments[RMSPROP_SQUARE], constants[RMSPROP_SQUARE_SHARE], gradient, share);
    moments[RMSPROP_SQUARE] = variance;
    if (has_moment(set, RMSPROP_MEAN)) {
        float mean = between(moments[RMSPROP_MEAN], gradient, share);
        moments[RMSPROP_MEAN] = mean;
        /* Rounding can leave the difference below zero, as can flushing a tiny square. torch takes
         * the root all the same, and the weight is NaN from then on. */
        variance = larger(variance - product(mean, mean), 0);
    }

    float direction = quotient(gradient, sqrtf(variance) + constants[RMSPROP_FLOOR]);
    if (has_moment(set, RMSPROP_BUFFER)) {
        direction += product(constants[RMSPROP_BUFFER_SHARE], moments[RMSPROP_BUFFER]);
        moments[RMSPROP_BUFFER] = direction;
    }
    element->weight -= product(constants[RMSPROP_STEP_SIZE], direction);
}

static inline void rmsprop_prepare(const double *options, struct rule_history past,
                                   struct rule_step *prepared)
{
    (void)past;
    prepare_direction(prepared, options[RMSPROP_MAXIMIZE]);
    prepare_decay(prepared, options[RMSPROP_WEIGHT_DECAY]);

    float *constants = prepared->constants;
    constants[RMSPROP_SQUARE_SHARE] = (float)options[RMSPROP_ALPHA];
    constants[RMSPROP_ONE_MINUS_ALPHA] = (float)(1 - options[RMSPROP_ALPHA]);
    constants[RMSPROP_FLOOR] = (float)options[RMSPROP_EPS];
    constants[RMSPROP_BUFFER_SHARE] = (float)options[RMSPROP_MOMENTUM];
    constants[RMSPROP_STEP_SIZE] = (float)options[RMSPROP_LR];
}

static const struct rule_option rmsprop_options[RMSPROP_OPTIONS] = {
    [RMSPROP_LR] = {"lr", 1e-2, RULE_NOT_NEGATIVE},
    [RMSPROP_ALPHA] = {"alpha", 0.99, RULE_UP_TO_ONE},
    [RMSPROP_EPS] = {"eps", 1e-8, RULE_NOT_NEGATIVE},
    [RMSPROP_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [RMSPROP_MOMENTUM] = {"momentum", 0, RULE_NOT_NEGATIVE},
    [RMSPROP_CENTERED] = {"centered", 0, RULE_FLAG},
    [RMSPROP_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule rmsprop_rule = {
    .name = "rmsprop",
    .option_count = RMSPROP_OPTIONS,
    .options = rmsprop_options,
    .moments = {"square_avg", "momentum_buffer", "grad_avg"},
    .switches = {RULE_ALWAYS, RMSPROP_MOMENTUM, RMSPROP_CENTERED},
    .prepare = rmsprop_prepare,
};
