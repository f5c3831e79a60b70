/* GPU memory that other processes can map. The driver counts references to it, so it stays valid
 * for each process whichever dies first. The GPU must be current for these functions, but need not
 * be for shm_release(). */
#pragma once

#include "common/shm/shm.h"
#include "kernels/cuda/queue.h"

struct shm *shared_memory_create(struct launch_queue *queue, uint64_t bytes, struct status *status);
struct shm *shared_memory_adopt(struct launch_queue *queue, int descriptor, uint64_t bytes,
                                struct status *status);
