/* torch.optim.Adadelta. */
#pragma once

#include "kernels/rules/element.h"

enum adadelta_option {
    ADADELTA_LR,
    ADADELTA_RHO,
    ADADELTA_EPS,
    ADADELTA_WEIGHT_DECAY,
    ADADELTA_MAXIMIZE,
    ADADELTA_OPTIONS,
};

enum adadelta_moment {
    ADADELTA_SQUARE,
    ADADELTA_DELTA_SQUARE,
};

enum adadelta_constant {
    ADADELTA_OLD_SHARE,
    ADADELTA_NEW_SHARE,
    ADADELTA_FLOOR,
    ADADELTA_STEP_SIZE,
};

KERNEL_INLINE void adadelta_element(const struct rule_step *step, uint32_t set, float gradient,
                                    struct element *element)
{
    (void)set;
    const float *constants = step->constants;
    float *moments = element->moments;
    float old_share = constants[ADADELTA_OLD_SHARE];
    float new_share = constants[ADADELTA_NEW_SHARE];
    float square = mean_square(moments[ADADELTA_SQUARE], old_share, gradient, new_share);
    float delta_rms = sqrtf(moments[ADADELTA_DELTA_SQUARE] + constants[ADADELTA_FLOOR]);
    float delta = product(quotient(delta_rms, sqrtf(square + constants[ADADELTA_FLOOR])), gradient);
    moments[ADADELTA_SQUARE] = square;
    moments[ADADELTA_DELTA_SQUARE] =
        mean_square(moments[ADADELTA_DELTA_SQUARE], old_share, delta, new_share);
    element->weight -= product(constants[ADADELTA_STEP_SIZE], delta);
}

static inline void adadelta_prepare(const double *options, struct rule_history past,
                                    struct rule_step *prepared)
{
    (void)past;
    prepare_direction(prepared, options[ADADELTA_MAXIMIZE]);
    prepare_decay(prepared, options[ADADELTA_WEIGHT_DECAY]);

    float *constants = prepared->constants;
    constants[ADADELTA_OLD_SHARE] = (float)options[ADADELTA_RHO];
    constants[ADADELTA_NEW_SHARE] = (float)(1 - options[ADADELTA_RHO]);
    constants[ADADELTA_FLOOR] = (float)options[ADADELTA_EPS];
    constants[ADADELTA_STEP_SIZE] = (float)options[ADADELTA_LR];
}

static const struct rule_option adadelta_options[ADADELTA_OPTIONS] = {
    [ADADELTA_LR] = {"lr", 1, RULE_NOT_NEGATIVE},
    [ADADELTA_RHO] = {"rho", 0.9, RULE_UP_TO_ONE},
    [ADADELTA_EPS] = {"eps", 1e-6, RULE_NOT_NEGATIVE},
    [ADADELTA_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [ADADELTA_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct rule adadelta_rule = {
    .name = "adadelta",
    .option_count = ADADELTA_OPTIONS,
    .options = adadelta_options,
    .moments = {"square_avg", "acc_delta"},
    .prepare = adadelta_prepare,
};
