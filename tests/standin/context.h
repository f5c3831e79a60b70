/* Tracks which GPU each thread is using. Only primary contexts are simulated, so a GPU's number
 * stands for its context. */
#pragma once

#include <stdbool.h>

enum {
    NO_GPU = -1
};

bool gpu_exists(int gpu);

/* Returns the top of this thread's stack of contexts, or NO_GPU. */
int context_gpu(void);
void context_set(int gpu);

/* Empties this thread's stack, and forgets which GPUs have had a context. */
void context_forget(void);
