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
    MAX_BLOCK_THREADS = 1024,
};

/* A range of addresses. */
struct address_extent {
    uintptr_t start;
    size_t bytes;
};

struct grid_kernel {
    const char *name;
    const void *address;
    void (*call)(const void *parameter);
    size_t parameter_bytes;
    unsigned max_threads;
    /* The kernel's library, which holds its constants and its shared memory. */
    struct address_extent image;
    char *shared_start;
    char *shared_end;
    struct grid_kernel *next; /* in launch.c's list of kernels */
};

struct grid {
    const struct grid_kernel *kernel;
    const void *parameter;
    uint3 blocks;
    uint3 threads;

    /* These describe the thread that is running. */
    uint3 block;
    uint3 thread;
    unsigned lane;
    struct address_extent stack;
};

extern struct grid grid;

/* Makes a kernel known to cudaLaunchKernel(). The struct must last until the process ends. */
void grid_register(struct grid_kernel *kernel);

void grid_run(const struct grid_kernel *kernel, const void *parameter, dim3 blocks, dim3 threads);

/* A kernel's threads call these two. grid_shuffle() returns the value that lane `source` gave. */
void grid_barrier(void);
uint64_t grid_shuffle(unsigned mask, uint64_t value, unsigned source);

#ifdef __cplusplus
}
#endif
