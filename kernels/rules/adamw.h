/* torch.optim.AdamW: Adam with other defaults for weight decay. */
#pragma once

#include "kernels/rules/adam.h"

#define adamw_element adam_element

static const struct rule_option adamw_options[ADAM_OPTIONS] = {
    [ADAM_LR] = {"lr", 1e-3, RULE_NOT_NEGATIVE},
    [ADAM_BETA1] = {"beta1", 0.9, RULE_BELOW_ONE},
    [ADAM_BETA2] = {"beta2", 0.999, RULE_BELOW_ONE},
    [ADAM_EPS] = {"eps", 1e-8, RULE_NOT_NEGATIVE},
    [ADAM_WEIGHT_DECAY] = {"weight_decay", 1e-2, RULE_NOT_NEGATIVE},
    [ADAM_AMSGRAD] = {"amsgrad", 0, RULE_FLAG},
    [ADAM_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
    [ADAM_DECOUPLED_WEIGHT_DECAY] = {"decoupled_weight_decay", 1, RULE_FLAG},
};

static const struct rule adamw_rule = {
    .name = "adamw",
    .option_count = ADAM_OPTIONS,
    .options = adamw_options,
    .moments = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    .switches = {RULE_ALWAYS, RULE_ALWAYS, ADAM_AMSGRAD},
    .prepare = adam_prepare,
};
