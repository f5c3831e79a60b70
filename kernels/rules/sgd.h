/* torch.optim.SGD: momentum, dampening and Nesterov's look-ahead. */
#pragma once

#include "kernels/rules/element.h"

enum sgd_option {
    SGD_LR,
    SGD_MOMENTUM,
    SGD_DAMPENING,
    SGD_WEIGHT_DECAY,
    SGD_NESTEROV,
    SGD_MAXIMIZE,
    SGD_OPTIONS,
};

enum sgd_constant {
    SGD_DECAY,
    SGD_BUFFER_SHARE,
    SGD_GRADIENT_SHARE,
    SGD_STEP_SIZE,
};

enum sgd_flag {
    SGD_DECAYS = 1,
    SGD_LOOKS_AHEAD = 2,
};

KERNEL_INLINE void sgd_element(const struct rule_step *step, uint32_t moment_count, float gradient,
                               struct element *element)
{
    const float *constants = step->constants;
    if (step->flags & SGD_DECAYS)
        gradient += product(constants[SGD_DECAY], element->weight);
    if (moment_count > 0) {
        float buffer = product(constants[SGD_BUFFER_SHARE], element->moments[0]) +
                       product(constants[SGD_GRADIENT_SHARE], gradient);
        element->moments[0] = buffer;
        if (step->flags & SGD_LOOKS_AHEAD)
            gradient += product(constants[SGD_BUFFER_SHARE], buffer);
        else
            gradient = buffer;
    }
    element->weight -= product(constants[SGD_STEP_SIZE], gradient);
}

static inline void sgd_prepare(const double *options, uint64_t step, uint32_t moments_held,
                               struct rule_step *prepared)
{
    (void)step;
    /* torch starts the buffer as the gradient itself, undamped, on whichever step first uses it. */
    double dampening = moments_held > 0 ? options[SGD_DAMPENING] : 0;
    prepared->maximize = options[SGD_MAXIMIZE] != 0;
    if (options[SGD_WEIGHT_DECAY] != 0)
        prepared->flags |= SGD_DECAYS;
    if (options[SGD_NESTEROV] != 0)
        prepared->flags |= SGD_LOOKS_AHEAD;
    prepared->constants[SGD_DECAY] = (float)options[SGD_WEIGHT_DECAY];
    prepared->constants[SGD_BUFFER_SHARE] = (float)options[SGD_MOMENTUM];
    prepared->constants[SGD_GRADIENT_SHARE] = (float)(1 - dampening);
    prepared->constants[SGD_STEP_SIZE] = (float)options[SGD_LR];
}

static inline bool sgd_check(const double *options, struct status *status)
{
    if (options[SGD_NESTEROV] != 0 && (options[SGD_MOMENTUM] == 0 || options[SGD_DAMPENING] != 0))
        return fail(status, CODE_INVALID,
                    "sgd's nesterov is set with momentum %g and dampening %g; give it a momentum "
                    "above 0 and a dampening of 0, or turn it off",
                    options[SGD_MOMENTUM], options[SGD_DAMPENING]);
    return true;
}

static inline uint32_t sgd_moment_count(const double *options)
{
    return options[SGD_MOMENTUM] != 0 ? 1 : 0;
}

static const struct rule_option sgd_options[SGD_OPTIONS] = {
    [SGD_LR] = {"lr", 1e-3, RULE_NOT_NEGATIVE},
    [SGD_MOMENTUM] = {"momentum", 0, RULE_NOT_NEGATIVE},
    [SGD_DAMPENING] = {"dampening", 0, RULE_UP_TO_ONE},
    [SGD_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [SGD_NESTEROV] = {"nesterov", 0, RULE_FLAG},
    [SGD_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule sgd_rule = {
    .name = "sgd",
    .option_count = SGD_OPTIONS,
    .options = sgd_options,
    .moments = {"momentum_buffer"},
    .check = sgd_check,
    .moment_count = sgd_moment_count,
    .prepare = sgd_prepare,
};
