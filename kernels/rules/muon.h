/* The elementwise stages of torch.optim.Muon, which muon.c puts in order. */
#pragma once

#include "kernels/convert.h"
#include "kernels/rule.h"
#include "kernels/stage.h"

extern const struct rule muon_rule;

struct muon_step {
    float *weights;
    float *buffer;
    float *direction;      /* the gradient at first */
    const double *squares; /* the sum of the direction's */
    double *scale;
    void *matrix; /* the iteration's: bfloat16 if `narrow`, and otherwise float32 */
    double least_norm;
    float momentum;
    float one_minus_momentum;
    float decay;
    float step_size;
    bool nesterov;
    bool narrow;
};

KERNEL_INLINE void muon_momentum(const struct muon_step *step, struct position at)
{
    float gradient = step->direction[at.index];
    float buffer = between(step->buffer[at.index], gradient, step->one_minus_momentum);
    step->buffer[at.index] = canonical(buffer);
    float ahead = between(gradient, buffer, step->momentum);
    step->direction[at.index] = choose(step->nesterov, ahead, buffer);
}

/* Dividing by the Frobenius norm leaves no singular value above 1, which the iteration needs. The
 * norm is in float64, so that it is finite for any finite direction. */
KERNEL_INLINE void muon_find_scale(const struct muon_step *step, struct position at)
{
    (void)at;
    double norm = sqrt(*step->squares);
    *step->scale = 1 / (norm < step->least_norm ? step->least_norm : norm);
}

KERNEL_INLINE void muon_normalize(const struct muon_step *step, struct position at)
{
    float value = f64_narrow(f32_widen(step->direction[at.index]) * *step->scale);
    if (step->narrow)
        ((uint16_t *)step->matrix)[at.index] = bf16_narrow(value);
    else
        ((float *)step->matrix)[at.index] = value;
}

KERNEL_INLINE void muon_apply(const struct muon_step *step, struct position at)
{
    float update = step->narrow ? bf16_widen(((const uint16_t *)step->matrix)[at.index])
                                : ((const float *)step->matrix)[at.index];
    float decayed = product(step->decay, step->weights[at.index]);
    step->weights[at.index] = canonical(decayed - product(step->step_size, update));
}
