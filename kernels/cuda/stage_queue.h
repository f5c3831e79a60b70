/* Queues the stages of a whole-tensor update on the GPU, which must be current.
 *
 * A stage reads and writes only the GPU's memory, so it goes straight onto the queue's stream. A
 * fence follows it, which is what a mark counts. The host never waits for a stage's result. */
#pragma once

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/stage_launch.h"

void stage_queue_kernel(struct launch_queue *queue, enum stage_kernel kernel,
                        struct stage_launch launch);
void stage_queue_product(struct launch_queue *queue, struct cublas *cublas,
                         const struct matrix_product *product);
