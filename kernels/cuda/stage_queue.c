#include "kernels/cuda/stage_queue.h"

#include "common/base/integers.h"

enum {
    /* A thread takes this many positions, so that finding its place is a small part of its work. */
    POSITIONS_PER_THREAD = 4,
    MAX_BLOCKS = 1 << 20,
};

/* Returns false if the GPU is broken. */
static bool begin_stage(struct launch_queue *queue)
{
    /* A fence makes a stream that the queue has switched to wait for the earlier launches. */
    if (queue->switched)
        queue_fence(queue);
    return !gpu_is_broken(queue->gpu);
}

static void end_stage(struct launch_queue *queue)
{
    queue_fence(queue);
    /* With no event to wait on later, this is the last chance to wait for the stage. */
    if (gpu_is_broken(queue->gpu))
        cudaStreamSynchronize(queue->stream);
}

void stage_queue_kernel(struct launch_queue *queue, enum stage_kernel kernel,
                        struct stage_launch launch)
{
    if (!begin_stage(queue))
        return;
    uint64_t block_items = BLOCK_THREADS;
    if (kernel == STAGE_KERNEL_ELEMENTWISE)
        block_items *= POSITIONS_PER_THREAD;
    uint64_t blocks = divide_up(launch.end - launch.begin, block_items);
    dim3 grid = {(uint32_t)least(blocks, MAX_BLOCKS), 1, 1};
    cudaError_t error =
        cudaLaunchKernel(cuda_stage_kernel_address(kernel), grid, (dim3){BLOCK_THREADS, 1, 1},
                         (void *[]){&launch}, 0, queue->stream);
    gpu_expect(queue->gpu, error, "launching a kernel");
    end_stage(queue);
}

void stage_queue_product(struct launch_queue *queue, struct cublas *cublas,
                         const struct matrix_product *product)
{
    if (!begin_stage(queue))
        return;
    cublas_multiply(cublas, queue, product);
    end_stage(queue);
}
