/* What every rule is written in terms of: one element's state, and a step of it. */
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/rule.h"

struct element {
    float weight;
    float moments[RULE_MAX_MOMENTS];
};

/* A rule's maths for one element. It gets the gradient and the weight with `maximize` and weight
 * decay already applied. It must multiply and divide only by way of arithmetic.h, and test a flag
 * only by way of choose(). `set` is the step's set of moments, passed separately so that a kernel
 * can make it a constant. */
typedef void element_function(const struct rule_step *step, uint32_t set, float gradient,
                              struct element *element);

KERNEL_INLINE bool has_moment(uint32_t set, uint32_t moment)
{
    return set >> moment & 1;
}

/* A running mean of squares, rounded as torch's mul_() and then addcmul_() round it. */
KERNEL_INLINE float mean_square(float old, float old_share, float value, float value_share)
{
    return product(old_share, old) + product(product(value_share, value), value);
}

/* One whole update of one element: all that a device adds is loads and stores. */
KERNEL_INLINE void element_update(element_function *maths, const struct rule_step *step,
                                  uint32_t set, float scale, float sum, struct element *element)
{
    float gradient = product(choose(step->flags & RULE_MAXIMIZES, -scale, scale), sum);
    float decayed = product(step->decay, element->weight);
    gradient = choose(step->flags & RULE_DECAYS_GRADIENT, gradient + decayed, gradient);
    element->weight = choose(step->flags & RULE_DECAYS_WEIGHT, decayed, element->weight);
    maths(step, set, gradient, element);
    element->weight = canonical(element->weight);
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        element->moments[i] = canonical(element->moments[i]);
}

/* ---- For preparing a step, on the host */

static inline void prepare_direction(struct rule_step *prepared, double maximize)
{
    if (maximize != 0)
        prepared->flags |= RULE_MAXIMIZES;
}

static inline void prepare_decay(struct rule_step *prepared, double weight_decay)
{
    if (weight_decay != 0)
        prepared->flags |= RULE_DECAYS_GRADIENT;
    prepared->decay = (float)weight_decay;
}

static inline void prepare_either_decay(struct rule_step *prepared, double weight_decay,
                                        double decoupled, double lr)
{
    if (decoupled == 0 || weight_decay == 0) {
        prepare_decay(prepared, weight_decay);
        return;
    }
    prepared->flags |= RULE_DECAYS_WEIGHT;
    prepared->decay = (float)(1 - lr * weight_decay);
}

/* Raises `base` to a whole power by squaring. Unlike pow(), this gives the same last bit with every
 * C library. */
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
