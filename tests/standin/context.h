/* Which GPU each thread is using. Only primary contexts are simulated, so a GPU stands for one. */
#pragma once

#include <stdbool.h>

enum {
    NO_GPU = -1
};

bool gpu_exists(int gpu);

/* The top of this thread's stack, or NO_GPU. */
int context_gpu(void);
void context_set(int gpu);

/* Empties this thread's stack, and the count of contexts. */
void context_forget(void);
