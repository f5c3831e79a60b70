/* What the benchmark's C programs share: their numbers, their clock and their report. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Weights and gradients repeat with this period, so that torch.optim on one period is a reference
 * for any size. The period is prime, so that data misplaced by whole chunks or buckets cannot
 * pass. */
#define PERIOD 1009

#define MAX_STEPS 100000

/* These must equal ADAMW in bench/model.py. */
#define LEARNING_RATE 0x1p-10F
#define WEIGHT_DECAY 0x1p-3F
#define EPSILON 1.0F

/* Returns the number in `text`, or exits unless that is from `least` to `most`. */
uint64_t parse_number(const char *text, uint64_t least, uint64_t most);

/* Reads the monotonic clock, which all processes of a machine share. */
double now_seconds(void);

/* These return memory on huge pages, which the caller frees. They exit if there is none. */
float *make_weights(uint64_t first, uint64_t count);
float *make_gradients(uint32_t rank, uint64_t count);

/* Prints a line of JSON, with each step's end, the first period of the weights, and whether the
 * rest repeat it. Returns when standard input closes, so that memory can be measured meanwhile. */
void report_and_wait(const double *ends, uint64_t steps, const float *weights, uint64_t count);
