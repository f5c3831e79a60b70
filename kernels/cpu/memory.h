/* Allocates the CPU device's arrays. Large ones lie on huge pages, and all are backed by real
 * memory before they are relied on. */
#pragma once

#include <stdint.h>

#include "common/base/status.h"
#include "kernels/cpu/thread_pool.h"

struct cpu_memory {
    const char *root;         /* for host_limits.h */
    struct thread_pool *pool; /* borrowed, to touch pages */
    uint64_t unchecked_bytes; /* in small arrays, since the host was last asked what is free */
    uint32_t large_count;
};

/* As `allocate`, `map`, `back` and `release` in device.h. */
void *cpu_memory_allocate(struct cpu_memory *memory, uint64_t bytes, struct status *status);
void *cpu_memory_map(struct cpu_memory *memory, uint64_t bytes, struct status *status);
bool cpu_memory_back(struct cpu_memory *memory, void *array, uint64_t bytes, uint64_t *backed_bytes,
                     struct status *status);
void cpu_memory_release(void *array, uint64_t bytes);
