/* Runs blocking code as several actors, one at a time, in an order that follows from a seed. Each
 * has a thread, and runs only while it has the turn. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_ACTORS = 4
};

/* Calls `act` with each number below `count`, and returns once all those calls have. */
void turns_run(uint64_t seed, size_t count, void (*act)(size_t actor));

/* Lets the others run. With `count`, the actor has none until that many have passed, or it is the
 * last. */
void turns_yield(uint32_t count);

/* From 0 to `bound` - 1. */
uint32_t turns_draw(uint32_t bound);
