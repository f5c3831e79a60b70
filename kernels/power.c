#include "kernels/power.h"

#include <math.h>

enum {
    /* For the arguments below, the terms of each series after these are too small to count. */
    LOG_TERMS = 18,
    EXP_TERMS = 18,
    LEAST_BINARY_EXPONENT = -333,
};

/* With the value as m * 2^e and m in [1, 2), log(m) is 2 * atanh((m - 1) / (m + 1)). */
static double binary_log(double value)
{
    int exponent;
    double mantissa = 2 * frexp(value, &exponent);
    double ratio = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int term = LOG_TERMS - 1; term >= 0; term--)
        series = series * ratio * ratio + 1.0 / (2 * term + 1);
    return exponent - 1 + 2 * ratio * series / M_LN2;
}

double real_power(double base, double exponent)
{
    double binary_exponent = exponent * binary_log(base);
    if (binary_exponent < LEAST_BINARY_EXPONENT)
        return 0;
    double whole = floor(binary_exponent);
    double rest = (binary_exponent - whole) * M_LN2;
    double series = 1;
    for (int term = EXP_TERMS; term > 0; term--)
        series = 1 + series * rest / term;
    return ldexp(series, (int)whole);
}
