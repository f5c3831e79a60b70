/* Runs a kernel's own code, compiled for the host, over a simulated grid. This file is both C and
 * C++. One grid runs at a time, and one of its threads at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <vector_types.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    WARP_LANES = 32,
    MOST_BLOCK_THREADS = 1024,
};

struct window {
    uintptr_t start;
    size_t bytes;
};

struct grid_kernel {
    const char *name;
    const void *address;
    void (*call)(const void *parameter);
    size_t parameter_bytes;
    unsigned most_threads;
    struct window image; /* its library, which holds its constants and its shared memory */
    char *shared_start;
    char *shared_end;
    struct grid_kernel *next; /* launch.c's */
};

struct grid {
    const struct grid_kernel *kernel;
    const void *parameter;
    uint3 blocks;
    uint3 threads;

    /* Of the thread that is running. */
    uint3 block;
    uint3 thread;
    unsigned lane;
    struct window stack;
};

extern struct grid grid;

/* Makes a kernel known to cudaLaunchKernel(), for good. */
void grid_register(struct grid_kernel *kernel);

void grid_run(const struct grid_kernel *kernel, const void *parameter, dim3 blocks, dim3 threads);

/* These two are for a kernel's threads. The second returns the value that lane `source` gave. */
void grid_barrier(void);
uint64_t grid_exchange(unsigned mask, uint64_t value, unsigned source);

#ifdef __cplusplus
}
#endif
