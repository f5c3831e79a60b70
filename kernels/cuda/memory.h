/* Allocates and checks GPU memory that only this process sees. The GPU must be current. Allocating
 * and releasing can stall the whole GPU, so they are meant for set-up. */
#pragma once

#include "kernels/cuda/queue.h"

/* No GPU has this much, and a size below it cannot overflow when it is rounded up. */
#define IMPOSSIBLE_BYTES (UINT64_C(1) << 48)

void *memory_allocate(struct launch_queue *queue, uint64_t bytes, struct status *status);
void memory_release(struct launch_queue *queue, void *memory);

bool memory_is_reachable(const struct gpu *gpu, const void *memory, uint64_t bytes);
