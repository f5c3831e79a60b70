#include "kernels/cuda/memory.h"

void *memory_allocate(struct launch_queue *queue, uint64_t bytes, struct status *status)
{
    struct gpu *gpu = queue->gpu;
    void *memory = NULL;
    cudaError_t error =
        bytes < IMPOSSIBLE_BYTES ? cudaMalloc(&memory, bytes) : cudaErrorMemoryAllocation;
    if (error == cudaErrorMemoryAllocation) {
        gpu_fail_memory(gpu, bytes, status);
        return NULL;
    }
    if (gpu_expect(gpu, error, "allocating memory") && queue_zero(queue, memory, bytes))
        return memory;
    if (error == cudaSuccess)
        cudaFree(memory);
    gpu_fail_broken(gpu, status);
    return NULL;
}

void memory_release(struct launch_queue *queue, void *memory)
{
    queue_wait_idle(queue);
    gpu_expect(queue->gpu, cudaFree(memory), "releasing memory");
}

/* Returns the end of the allocation that holds `address`, or 0 if this GPU's kernels cannot use
 * it. */
static CUdeviceptr allocation_end(const struct gpu *gpu, CUdeviceptr address)
{
    unsigned int type = 0;
    int ordinal = -1;
    unsigned int managed = 0;
    CUdeviceptr start = 0;
    size_t bytes = 0;
    CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,  CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    };
    void *values[] = {&type, &ordinal, &managed, &start, &bytes};
    unsigned int count = sizeof values / sizeof values[0];
    if (gpu->driver.cuPointerGetAttributes(count, attributes, values, address) != CUDA_SUCCESS)
        return 0;
    return managed || (type == CU_MEMORYTYPE_DEVICE && ordinal == gpu->ordinal) ? start + bytes : 0;
}

bool memory_is_reachable(const struct gpu *gpu, const void *memory, uint64_t bytes)
{
    if (bytes == 0)
        return true;
    CUdeviceptr first = (uintptr_t)memory;
    CUdeviceptr last = first + bytes - 1;
    if (last < first)
        return false;
    for (CUdeviceptr at = first, end; at <= last; at = end) {
        end = allocation_end(gpu, at);
        if (end <= at)
            return false;
    }
    /* PyTorch's expandable segments count as one allocation, of which only parts are mapped. No
     * tensor has a hole in it, so its two ends are enough to ask about. */
    return allocation_end(gpu, last) > last;
}
