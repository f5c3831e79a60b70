/* What the benchmark's C programs share: their numbers, their clock and their report. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Weights and gradients repeat, so that torch.optim on one period is a reference for any size. It
 * is prime, so that nothing that is misplaced by whole chunks or buckets can pass. */
#define PERIOD 1009

#define MAX_STEPS 100000

/* As bench/workload.py has them. */
#define LEARNING_RATE 0x1p-10F
#define WEIGHT_DECAY 0x1p-3F
#define EPSILON 1.0F

/* Exits unless the text is a number from `least` to `most`. */
uint64_t parse_number(const char *text, uint64_t least, uint64_t most);

/* On the monotonic clock, which all processes of a machine share. */
double now_seconds(void);

/* These return memory on huge pages, for the caller to free, or exit. */
float *make_weights(uint64_t first, uint64_t count);
float *make_gradients(uint32_t rank, uint64_t count);

/* Prints a line of JSON, with each step's end, the first period of the weights, and whether the
 * rest repeat it. Returns when standard input closes, so that memory can be measured meanwhile. */
void report_and_wait(const double *ends, uint64_t steps, const float *weights, uint64_t count);
