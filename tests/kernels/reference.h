/* torch.optim's documented algorithms, in doubles. They share no maths with kernels/rules. */
#pragma once

#include "kernels/rule.h"

struct reference {
    const struct rule *rule; /* only for its name and those of its options */
    const double *options;   /* the same on every step */
    uint64_t step;           /* from 1 */
};

/* Steps one element. `state` is its weight, and then its moments. */
void reference_step(const struct reference *reference, double gradient, double *state);
