/* The elementwise stages of torch.optim.Adafactor, which adafactor.c puts in order. */
#pragma once

#include "kernels/rule.h"
#include "kernels/stage.h"

extern const struct rule adafactor_rule;

/* One of the two factors of a matrix's variance: a running mean of squares by row, or by column. */
struct adafactor_factor {
    float *means;
    const double *squares; /* this step's sums of them */
    double terms;          /* in each of those sums */
    float one_minus_beta2;
};

KERNEL_INLINE void adafactor_average(const struct adafactor_factor *factor, struct position at)
{
    float mean = f64_narrow(factor->squares[at.index] / factor->terms);
    factor->means[at.index] =
        canonical(between(factor->means[at.index], mean, factor->one_minus_beta2));
}

/* A tensor of two or more dimensions is a batch of matrices of `rows` by `columns`. */
struct adafactor_step {
    float *weights;
    float *direction; /* the gradient at first */
    float *variance;
    const float *row_means;
    const float *column_means;
    const double *row_totals; /* by matrix: the sum of its `row_means` */
    float *row_shares;
    const double *weight_squares;
    const double *direction_squares;
    float *step_size;
    uint64_t rows;
    uint64_t columns;
    double count; /* of the tensor's elements */
    double eps1;
    double eps2;
    double threshold;
    double relative_step; /* negative to maximize */
    float least_variance;
    float one_minus_beta2;
    float decay;
};

/* The grid is matrices by rows. Dividing here, and not after the product of the two factors as
 * torch does, keeps that product from overflowing. */
KERNEL_INLINE void adafactor_row_share(const struct adafactor_step *step, struct position at)
{
    double mean = step->row_totals[at.row] / (double)step->rows;
    double share = f32_widen(step->row_means[at.index]) / (mean < step->eps1 ? step->eps1 : mean);
    step->row_shares[at.index] = f64_narrow(share);
}

KERNEL_INLINE void adafactor_divide(const struct adafactor_step *step, uint64_t index,
                                    float variance)
{
    step->direction[index] =
        quotient(step->direction[index], sqrtf(larger(variance, step->least_variance)));
}

/* The grid is the rows of all the matrices by their columns. */
KERNEL_INLINE void adafactor_factored(const struct adafactor_step *step, struct position at)
{
    float column_mean = step->column_means[at.row / step->rows * step->columns + at.column];
    adafactor_divide(step, at.index, product(step->row_shares[at.row], column_mean));
}

KERNEL_INLINE void adafactor_unfactored(const struct adafactor_step *step, struct position at)
{
    float gradient = step->direction[at.index];
    float variance =
        between(step->variance[at.index], product(gradient, gradient), step->one_minus_beta2);
    step->variance[at.index] = canonical(variance);
    adafactor_divide(step, at.index, variance);
}

/* A step is in proportion to the weights' root mean square, and is scaled down if the direction's
 * is above the threshold. */
KERNEL_INLINE void adafactor_find_size(const struct adafactor_step *step, struct position at)
{
    (void)at;
    double weight_size = sqrt(*step->weight_squares / step->count);
    double excess = sqrt(*step->direction_squares / step->count) / step->threshold;
    double size = step->relative_step * (weight_size > step->eps2 ? weight_size : step->eps2);
    *step->step_size = f64_narrow(excess > 1 ? size / excess : size);
}

KERNEL_INLINE void adafactor_apply(const struct adafactor_step *step, struct position at)
{
    float decayed = product(step->decay, step->weights[at.index]);
    step->weights[at.index] =
        canonical(decayed - product(*step->step_size, step->direction[at.index]));
}
