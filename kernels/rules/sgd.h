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

enum sgd_moment {
    SGD_BUFFER,
};

enum sgd_constant {
    SGD_BUFFER_SHARE,
    SGD_GRADIENT_SHARE,
    SGD_STEP_SIZE,
};

enum sgd_flag {
    SGD_LOOKS_AHEAD = RULE_OWN_FLAG,
};

KERNEL_INLINE void sgd_element(const struct rule_step *step, uint32_t set, float gradient,
                               struct element *element)
{
    const float *constants = step->constants;
    if (has_moment(set, SGD_BUFFER)) {
        float buffer = product(constants[SGD_BUFFER_SHARE], element->moments[SGD_BUFFER]) +
                       product(constants[SGD_GRADIENT_SHARE], gradient);
        element->moments[SGD_BUFFER] = buffer;
        float ahead = gradient + product(constants[SGD_BUFFER_SHARE], buffer);
        gradient = choose(step->flags & SGD_LOOKS_AHEAD, ahead, buffer);
    }
    element->weight -= product(constants[SGD_STEP_SIZE], gradient);
}

static inline void sgd_prepare(const double *options, struct rule_history past,
                               struct rule_step *prepared)
{
    /* torch starts the buffer as the gradient itself, undamped, on whichever step first uses it. */
    double dampening = past.moments ? options[SGD_DAMPENING] : 0;
    prepare_direction(prepared, options[SGD_MAXIMIZE]);
    prepare_decay(prepared, options[SGD_WEIGHT_DECAY]);
    if (options[SGD_NESTEROV] != 0)
        prepared->flags |= SGD_LOOKS_AHEAD;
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
    .switches = {SGD_MOMENTUM},
    .check = sgd_check,
    .prepare = sgd_prepare,
};
