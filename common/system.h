/* The clock and chance, which cores are handed rather than fetch, so that tests can fake them; and
 * advice on memory. */
#pragma once

#include <stdint.h>

/* Monotonic. */
uint64_t system_now_ms(void);

/* Unpredictable and never 0. The context is unused: this fits `struct entropy`. */
uint64_t system_random(void *context);

/* Says that the contents of some private memory no longer matter. The kernel takes its pages back
 * if it has need of them; until then they can be written again without a fault. */
void system_offer_memory(void *memory, uint64_t bytes);

struct entropy {
    uint64_t (*next)(void *context);
    void *context;
};
