#include "bench/native/support.h"

#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <sys/mman.h>

#define HUGE_PAGE_BYTES (UINT64_C(1) << 21)

uint64_t parse_number(const char *text, uint64_t least, uint64_t most)
{
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 10);
    if (errno != 0 || end == text || *end != '\0' || number < least || number > most)
        errx(2, "\"%s\" is not a number from %" PRIu64 " to %" PRIu64, text, least, most);
    return number;
}

double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Returns a sawtooth from -1 to 1, which bench/native_trial.py also makes. */
static float *make_sawtooth(uint64_t phase, uint64_t count)
{
    uint64_t bytes = (count * sizeof(float) / HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES;
    float *values = aligned_alloc(HUGE_PAGE_BYTES, bytes);
    if (!values)
        err(1, "cannot allocate %" PRIu64 " bytes", bytes);
    madvise(values, bytes, MADV_HUGEPAGE);
    for (uint64_t i = 0; i < count; i++)
        values[i] = i < PERIOD ? (float)((phase + i) % PERIOD) / 512 - 1 : values[i - PERIOD];
    return values;
}

float *make_weights(uint64_t first, uint64_t count)
{
    return make_sawtooth(first, count);
}

float *make_gradients(uint32_t rank, uint64_t count)
{
    return make_sawtooth(7 * ((uint64_t)rank + 1), count);
}

void report_and_wait(const double *ends, uint64_t steps, const float *weights, uint64_t count)
{
    bool repeats = true;
    for (uint64_t i = PERIOD; i < count; i++)
        repeats &= weights[i] == weights[i - PERIOD];
    printf("{\"repeats\": %s, \"ends\": [", repeats ? "true" : "false");
    for (uint64_t i = 0; i < steps; i++)
        printf("%s%.9f", i > 0 ? ", " : "", ends[i]);
    printf("], \"weights\": [");
    for (uint64_t i = 0; i < PERIOD; i++)
        printf("%s\"%.9g\"", i > 0 ? ", " : "", (double)weights[i]); /* JSON has no NaN */
    printf("]}\n");
    fflush(stdout);
    getchar();
}
