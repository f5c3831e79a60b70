#include "tests/kernels/whole_reference.h"

#include <math.h>
#include <stdlib.h>

#include "tests/kernels/fixture.h"

struct named_options {
    const struct rule *rule;
    const double *values;
};

static double option(struct named_options options, const char *name)
{
    uint32_t index;
    struct status status;
    assert_true(rule_find_option(options.rule, name, &index, &status));
    return options.values[index];
}

static double *zeros(size_t count)
{
    double *values = calloc(count, sizeof *values);
    assert_non_null(values);
    return values;
}

static double norm_of(const double *values, size_t count)
{
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += values[i] * values[i];
    return sqrt(squares);
}

/* These two return a new matrix. */
static double *transpose(const double *matrix, size_t rows, size_t columns)
{
    double *result = zeros(rows * columns);
    for (size_t i = 0; i < rows; i++) {
        for (size_t j = 0; j < columns; j++)
            result[j * rows + i] = matrix[i * columns + j];
    }
    return result;
}

static double *times(const double *left, const double *right, size_t rows, size_t depth,
                     size_t columns)
{
    double *result = zeros(rows * columns);
    for (size_t i = 0; i < rows; i++) {
        for (size_t k = 0; k < depth; k++) {
            for (size_t j = 0; j < columns; j++)
                result[i * columns + j] += left[i * depth + k] * right[k * columns + j];
        }
    }
    return result;
}

/* X = a X + b (X X') X + c (X X')^2 X, for an X that is no taller than it is wide. */
static void newton_schulz(struct named_options options, double *x, size_t shorter, size_t longer)
{
    double a = option(options, "ns_coefficient1");
    double b = option(options, "ns_coefficient2");
    double c = option(options, "ns_coefficient3");
    for (int step = 0; step < (int)option(options, "ns_steps"); step++) {
        double *turned = transpose(x, shorter, longer);
        double *gram = times(x, turned, shorter, longer, shorter);
        double *cubic = times(gram, x, shorter, shorter, longer);
        double *quintic = times(gram, cubic, shorter, shorter, longer);
        for (size_t i = 0; i < shorter * longer; i++)
            x[i] = a * x[i] + b * cubic[i] + c * quintic[i];
        free(turned);
        free(gram);
        free(cubic);
        free(quintic);
    }
}

static void muon(struct named_options options, struct reference_tensor *tensor,
                 const float *gradient)
{
    size_t height = tensor->shape.sizes[0];
    size_t width = tensor->shape.sizes[1];
    size_t count = height * width;
    double momentum = option(options, "momentum");
    bool nesterov = option(options, "nesterov") != 0;
    double *buffer = tensor->moments[0];
    double *x = zeros(count);
    for (size_t i = 0; i < count; i++) {
        double fresh = (1 - momentum) * (double)gradient[i];
        buffer[i] = momentum * buffer[i] + fresh;
        x[i] = nesterov ? momentum * buffer[i] + fresh : buffer[i];
    }
    double norm = fmax(norm_of(x, count), option(options, "eps"));
    for (size_t i = 0; norm > 0 && i < count; i++)
        x[i] /= norm;
    if (height > width) {
        double *wide = transpose(x, height, width);
        newton_schulz(options, wide, width, height);
        free(x);
        x = transpose(wide, width, height);
        free(wide);
    } else {
        newton_schulz(options, x, height, width);
    }

    double aspect = (double)height / (double)width;
    double adjustments[] = {sqrt(fmax(1, aspect)), 0.2 * sqrt(fmax((double)height, (double)width)),
                            sqrt(aspect)};
    double lr = option(options, "lr");
    double step_size = lr * adjustments[(int)option(options, "adjust_lr_fn")];
    double kept = 1 - lr * option(options, "weight_decay");
    for (size_t i = 0; i < count; i++)
        tensor->weights[i] = kept * tensor->weights[i] - step_size * x[i];
    free(x);
}

/* Updates one matrix's two factors, and writes their estimate of its variance. */
static void factor_variance(double *by_row, size_t rows, double *by_column, size_t columns,
                            const float *gradient, double beta2, double eps1, double *variance)
{
    for (size_t i = 0; i < rows; i++)
        by_row[i] *= beta2;
    for (size_t j = 0; j < columns; j++)
        by_column[j] *= beta2;
    for (size_t i = 0; i < rows; i++) {
        for (size_t j = 0; j < columns; j++) {
            double fresh = (1 - beta2) * pow((double)gradient[i * columns + j], 2);
            by_row[i] += fresh / (double)columns;
            by_column[j] += fresh / (double)rows;
        }
    }
    double mean = 0;
    for (size_t i = 0; i < rows; i++)
        mean += by_row[i] / (double)rows;
    for (size_t i = 0; i < rows; i++) {
        for (size_t j = 0; j < columns; j++)
            variance[i * columns + j] = by_row[i] * by_column[j] / fmax(mean, eps1);
    }
}

static void adafactor(struct named_options options, struct reference_tensor *tensor,
                      const float *gradient)
{
    struct tensor_shape shape = tensor->shape;
    size_t count = tensor_shape_elements(shape);
    double beta2 = 1 - pow((double)tensor->steps, option(options, "beta2_decay"));
    double eps1 = option(options, "eps1");
    double *update = zeros(count);
    if (shape.dimensions >= 2) {
        size_t rows = shape.sizes[shape.dimensions - 2];
        size_t columns = shape.sizes[shape.dimensions - 1];
        for (size_t i = 0; i < count / (rows * columns); i++)
            factor_variance(tensor->moments[0] + i * rows, rows, tensor->moments[1] + i * columns,
                            columns, gradient + i * rows * columns, beta2, eps1,
                            update + i * rows * columns);
    } else {
        double *variance = tensor->moments[2];
        for (size_t i = 0; i < count; i++) {
            variance[i] = beta2 * variance[i] + (1 - beta2) * pow((double)gradient[i], 2);
            update[i] = variance[i];
        }
    }
    double sign = option(options, "maximize") != 0 ? -1 : 1;
    for (size_t i = 0; i < count; i++)
        update[i] = sign * (double)gradient[i] / fmax(sqrt(update[i]), eps1);

    double lr = option(options, "lr");
    double root_count = sqrt((double)count);
    double alpha = fmax(option(options, "eps2"), norm_of(tensor->weights, count) / root_count) *
                   fmin(lr, 1 / sqrt((double)tensor->steps));
    double clip = fmax(1, norm_of(update, count) / root_count / option(options, "d"));
    double kept = 1 - lr * option(options, "weight_decay");
    for (size_t i = 0; i < count; i++)
        tensor->weights[i] = kept * tensor->weights[i] - alpha * update[i] / clip;
    free(update);
}

void reference_whole_step(const struct rule *rule, const double *options,
                          struct reference_tensor *tensor, const float *gradient)
{
    tensor->steps++;
    if (tensor_shape_elements(tensor->shape) == 0)
        return;
    if (strcmp(rule->name, "muon") == 0)
        muon((struct named_options){rule, options}, tensor, gradient);
    else
        adafactor((struct named_options){rule, options}, tensor, gradient);
}
