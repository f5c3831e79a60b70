#include "tests/kernels/reference.h"

#include <math.h>
#include <string.h>

#include "tests/kernels/fixture.h"

static double option(const struct reference *reference, const char *name)
{
    for (uint32_t i = 0; i < reference->rule->option_count; i++) {
        if (strcmp(reference->rule->options[i].name, name) == 0)
            return reference->options[i];
    }
    return 0;
}

static double moving_average(double old, double decay_rate, double value)
{
    return decay_rate * old + (1 - decay_rate) * value;
}

static double correction(const struct reference *reference, const char *beta)
{
    return 1 - pow(option(reference, beta), (double)reference->step);
}

/* Each rule returns what is subtracted from the weight at a learning rate of 1. */

static double sgd(const struct reference *reference, double gradient, double *moments)
{
    double momentum = option(reference, "momentum");
    if (momentum == 0)
        return gradient;
    double damped = (1 - option(reference, "dampening")) * gradient;
    moments[0] = reference->step == 1 ? gradient : momentum * moments[0] + damped;
    return option(reference, "nesterov") != 0 ? gradient + momentum * moments[0] : moments[0];
}

static void adam_moments(const struct reference *reference, double gradient, double *moments)
{
    moments[0] = moving_average(moments[0], option(reference, "beta1"), gradient);
    moments[1] = moving_average(moments[1], option(reference, "beta2"), gradient * gradient);
}

static double adam_denominator(const struct reference *reference, double square)
{
    return sqrt(square / correction(reference, "beta2")) + option(reference, "eps");
}

static double adam(const struct reference *reference, double gradient, double *moments)
{
    adam_moments(reference, gradient, moments);
    double square = moments[1];
    if (option(reference, "amsgrad") != 0)
        square = moments[2] = fmax(moments[2], moments[1]);
    return moments[0] / correction(reference, "beta1") / adam_denominator(reference, square);
}

static double adamax(const struct reference *reference, double gradient, double *moments)
{
    moments[0] = moving_average(moments[0], option(reference, "beta1"), gradient);
    moments[1] =
        fmax(option(reference, "beta2") * moments[1], fabs(gradient) + option(reference, "eps"));
    return moments[0] / correction(reference, "beta1") / moments[1];
}

static double mu(const struct reference *reference, uint64_t step)
{
    return option(reference, "beta1") *
           (1 - pow(0.96, (double)step * option(reference, "momentum_decay")) / 2);
}

static double nadam(const struct reference *reference, double gradient, double *moments)
{
    adam_moments(reference, gradient, moments);
    double product = 1;
    for (uint64_t step = 1; step <= reference->step; step++)
        product *= mu(reference, step);
    double next = mu(reference, reference->step + 1);
    double mean = next * moments[0] / (1 - product * next) +
                  (1 - mu(reference, reference->step)) * gradient / (1 - product);
    return mean / adam_denominator(reference, moments[1]);
}

static double radam(const struct reference *reference, double gradient, double *moments)
{
    adam_moments(reference, gradient, moments);
    double mean = moments[0] / correction(reference, "beta1");
    double corrected = correction(reference, "beta2");
    double rho_limit = 2 / (1 - option(reference, "beta2")) - 1;
    double rho = rho_limit - 2 * (double)reference->step * (1 - corrected) / corrected;
    if (rho <= 5)
        return mean;
    double rectifier =
        sqrt((rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho));
    return mean * rectifier * sqrt(corrected) / (sqrt(moments[1]) + option(reference, "eps"));
}

static double rmsprop(const struct reference *reference, double gradient, double *moments)
{
    double variance = moments[0] =
        moving_average(moments[0], option(reference, "alpha"), gradient * gradient);
    if (option(reference, "centered") != 0) {
        moments[2] = moving_average(moments[2], option(reference, "alpha"), gradient);
        variance -= moments[2] * moments[2];
    }
    double scaled = gradient / (sqrt(variance) + option(reference, "eps"));
    if (option(reference, "momentum") == 0)
        return scaled;
    return moments[1] = option(reference, "momentum") * moments[1] + scaled;
}

static double adagrad(const struct reference *reference, double gradient, double *moments)
{
    if (reference->step == 1)
        moments[0] = option(reference, "initial_accumulator_value");
    moments[0] += gradient * gradient;
    double lr_divisor = 1 + (double)(reference->step - 1) * option(reference, "lr_decay");
    return gradient / (sqrt(moments[0]) + option(reference, "eps")) / lr_divisor;
}

static double adadelta(const struct reference *reference, double gradient, double *moments)
{
    double eps = option(reference, "eps");
    moments[0] = moving_average(moments[0], option(reference, "rho"), gradient * gradient);
    double delta = sqrt((moments[1] + eps) / (moments[0] + eps)) * gradient;
    moments[1] = moving_average(moments[1], option(reference, "rho"), delta * delta);
    return delta;
}

static double rprop(const struct reference *reference, double gradient, double *moments)
{
    double size = reference->step == 1 ? option(reference, "lr") : moments[1];
    if (gradient * moments[0] > 0)
        size *= option(reference, "eta2");
    if (gradient * moments[0] < 0) {
        size *= option(reference, "eta1");
        gradient = 0;
    }
    moments[0] = gradient;
    moments[1] = fmin(fmax(size, option(reference, "step_size1")), option(reference, "step_size2"));
    return gradient == 0 ? 0 : copysign(moments[1], gradient) / option(reference, "lr");
}

/* ASGD averages the new weight, so it is given the whole state. */
static void asgd_step(const struct reference *reference, double gradient, double *state)
{
    double lr = option(reference, "lr");
    double lambd = option(reference, "lambd");
    double earlier = (double)(reference->step - 1);
    double eta = lr / pow(1 + lambd * lr * earlier, option(reference, "alpha"));
    state[0] -= eta * (lambd * state[0] + gradient);
    state[1] += (state[0] - state[1]) / fmax(1, earlier - option(reference, "t0"));
}

static const struct {
    const char *name;
    double (*step)(const struct reference *reference, double gradient, double *moments);
} rules[] = {
    {"sgd", sgd},           {"adam", adam},   {"adamw", adam},      {"adamax", adamax},
    {"nadam", nadam},       {"radam", radam}, {"rmsprop", rmsprop}, {"adagrad", adagrad},
    {"adadelta", adadelta}, {"rprop", rprop},
};

void reference_step(const struct reference *reference, double gradient, double *state)
{
    double lr = option(reference, "lr");
    double decay = option(reference, "weight_decay") * state[0];
    gradient = option(reference, "maximize") != 0 ? -gradient : gradient;
    if (option(reference, "decoupled_weight_decay") != 0)
        state[0] -= lr * decay;
    else
        gradient += decay;
    if (strcmp(reference->rule->name, "asgd") == 0)
        asgd_step(reference, gradient, state);
    for (size_t i = 0; i < COUNT_OF(rules); i++) {
        if (strcmp(rules[i].name, reference->rule->name) == 0)
            state[0] -= lr * rules[i].step(reference, gradient, state + 1);
    }
}
