/* Runs blocking code as several coroutines, one at a time, in an order that follows from a seed.
 * Each coroutine has a thread, which is blocked except while that coroutine is the one running. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_COROUTINES = 4
};

/* Calls `body` in a coroutine for each index below `count`, and returns once all those calls have.
 */
void coroutines_run(uint64_t seed, size_t count, void (*body)(size_t index));

/* Lets another coroutine run. The caller sleeps for the next `ticks` yields, unless no other
 * coroutine is awake. Outside coroutines_run() this does nothing. */
void coroutines_yield(uint32_t ticks);

/* Returns a number from 0 to `bound` - 1. */
uint32_t coroutines_draw(uint32_t bound);
