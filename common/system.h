/* The two things that cores are handed rather than fetch, so that tests can fake them. */
#pragma once

#include <stdint.h>

/* Monotonic. */
uint64_t system_now_ms(void);

/* Unpredictable and never 0. The context is unused: this fits `struct entropy`. */
uint64_t system_random(void *context);

struct entropy {
    uint64_t (*next)(void *context);
    void *context;
};
