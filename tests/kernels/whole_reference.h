/* Muon and Adafactor in float64, as torch.optim documents them. They share no code with kernels/.
 */
#pragma once

#include "kernels/rule.h"

/* A moment has rule_moment_elements() elements. */
struct reference_tensor {
    struct tensor_shape shape;
    uint64_t steps;
    double *weights;
    double *moments[RULE_MAX_MOMENTS];
};

void reference_whole_step(const struct rule *rule, const double *options,
                          struct reference_tensor *tensor, const float *gradient);
