/* Kernel launches, which are checked against the hardware's limits during the call, and run when
 * the stream reaches them. */
#include <stdalign.h>
#include <string.h>

#include "tests/standin/access.h"
#include "tests/standin/address_space.h"
#include "tests/standin/call.h"
#include "tests/standin/context.h"
#include "tests/standin/stream.h"

struct queued_launch {
    struct work work;
    const struct grid_kernel *kernel;
    dim3 blocks;
    dim3 threads;
    alignas(max_align_t) char parameter[];
};

static struct grid_kernel *kernels;

void grid_register(struct grid_kernel *kernel)
{
    kernel->next = kernels;
    kernels = kernel;
}

static const struct grid_kernel *kernel_at(const void *address)
{
    for (const struct grid_kernel *kernel = kernels; kernel; kernel = kernel->next)
        if (kernel->address == address)
            return kernel;
    misuse("%p is not a kernel, or no STANDIN_KERNEL() names it", address);
}

static bool run_launch(struct work *work)
{
    const struct queued_launch *launch = (struct queued_launch *)work;
    const struct grid_kernel *kernel = launch->kernel;
    access_begin(launch->parameter, kernel->parameter_bytes,
                 strcmp(kernel->name, settings.wrong_bit) == 0);
    grid_run(kernel, launch->parameter, launch->blocks, launch->threads);
    access_end();
    return true;
}

static bool within(dim3 size, dim3 most)
{
    return size.x && size.y && size.z && size.x <= most.x && size.y <= most.y && size.z <= most.z;
}

static int add_launch(const struct grid_kernel *kernel, dim3 grid_size, dim3 block_size,
                      const void *parameter, size_t shared_bytes, cudaStream_t stream)
{
    if (shared_bytes)
        misuse("dynamic shared memory is not simulated");
    if (!within(grid_size, (dim3){INT32_MAX, UINT16_MAX, UINT16_MAX}) ||
        !within(block_size, (dim3){MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, 64}) ||
        block_size.x * block_size.y * block_size.z > kernel->max_threads)
        return cudaErrorInvalidConfiguration;
    if (stream_gpu(stream) != context_gpu())
        return cudaErrorInvalidResourceHandle;
    struct queued_launch *launch = calloc_or_abort(sizeof *launch + kernel->parameter_bytes);
    *launch = (struct queued_launch){{.run = run_launch}, kernel, grid_size, block_size};
    memcpy(launch->parameter, parameter, kernel->parameter_bytes);
    stream_add(stream, &launch->work);
    counters.launches++;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *func, dim3 gridDim, dim3 blockDim, void **args,
                             size_t sharedMem, cudaStream_t stream)
{
    RUNTIME_CALL(
        NEEDS_CONTEXT, cudaErrorLaunchFailure,
        add_launch(kernel_at(func), gridDim, blockDim, args[0], sharedMem, stream_of(stream)));
}

static int describe(struct cudaFuncAttributes *attributes, const struct grid_kernel *kernel)
{
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = (int)kernel->max_threads};
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorNoKernelImageForDevice, describe(attr, kernel_at(func)));
}
