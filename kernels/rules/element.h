/* What every rule is written in terms of: one element's state, and a step of it. */
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/rule.h"

struct element {
    float weight;
    float moments[RULE_MAX_MOMENTS];
};

/* Multiplies and divides only by way of arithmetic.h. `moment_count` is the step's, given apart so
 * that a kernel can make it a constant. */
typedef void element_function(const struct rule_step *step, uint32_t moment_count, float gradient,
                              struct element *element);

/* One whole update of one element: all that a device adds is loads and stores. */
KERNEL_INLINE void element_update(element_function *maths, const struct rule_step *step,
                                  uint32_t moment_count, float scale, float sum,
                                  struct element *element)
{
    maths(step, moment_count, product(step->maximize ? -scale : scale, sum), element);
    element->weight = canonical(element->weight);
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        element->moments[i] = canonical(element->moments[i]);
}

/* For preparing a step. The last bit of pow() depends on the host's C library; this does not. */
static inline double whole_power(double base, uint64_t exponent)
{
    double power = 1;
    for (; exponent > 0; exponent /= 2) {
        if (exponent % 2)
            power *= base;
        base *= base;
    }
    return power;
}
