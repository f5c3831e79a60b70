/* The clock and chance, which cores are handed rather than fetch, so that tests can fake them; and
 * threads, and advice on memory. */
#pragma once

#include <pthread.h>
#include <stdint.h>

#include "common/base/status.h"

/* Monotonic. */
uint64_t system_now_ms(void);

/* Unpredictable and never 0. The context is unused: this fits `struct entropy`. */
uint64_t system_random(void *context);

/* Such as "node-7, pid 4242", in valid UTF-8. Returned by value, for use inside a call. */
struct process_name {
    char text[128];
};
struct process_name system_process_name(void);

/* The thread blocks every signal, since a program's signals are for its own threads. */
bool system_start_thread(pthread_t *thread, void *(*run)(void *), void *context,
                         struct status *status);

/* Says that the contents of some private memory no longer matter. The kernel takes its pages back
 * if it has need of them; until then they can be written again without a fault. */
void system_offer_memory(void *memory, uint64_t bytes);

/* For a program's main(). A newer gRPC reads sockets on a pool of threads, and glibc would give
 * each a heap that keeps a window's worth of freed memory. */
void system_use_one_heap(void);

struct entropy {
    uint64_t (*next)(void *context);
    void *context;
};
