/* The GPU's memory that other processes can map. The driver counts references to it, so it stays
 * valid for each of them whichever dies first. The GPU must be current, except to free one. */
#pragma once

#include "common/shm/shm.h"
#include "kernels/cuda/queue.h"

struct shm *shared_memory_create(struct queue *queue, uint64_t bytes, struct status *status);
struct shm *shared_memory_adopt(struct queue *queue, int descriptor, uint64_t bytes,
                                struct status *status);
