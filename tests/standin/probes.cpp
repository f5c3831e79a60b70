/* The kernels that probes.h describes. */
#include "tests/standin/probes.h"

#include "tests/standin/cuda_language.h"

static __device__ void sum(uint32_t *total, uint32_t value, bool fenced)
{
    __shared__ uint32_t warp_sums[PROBE_THREADS / 32];
    for (unsigned half = 16; half > 0; half /= 2)
        value += __shfl_down_sync(~0U, value, half);
    if (threadIdx.x % 32 == 0)
        warp_sums[threadIdx.x / 32] = value;
    if (fenced)
        __syncthreads();
    if (threadIdx.x % 32 == 0)
        atomicAdd(total, warp_sums[1 - threadIdx.x / 32]);
}

static __global__ void __launch_bounds__(PROBE_THREADS) probes(const probe_parameter job)
{
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    switch (job.probe) {
    case PROBE_COPY:
        job.to[i] = job.from[i];
        break;
    case PROBE_COPY_VECTORS:
        ((uint4 *)job.to)[i] = ((const uint4 *)job.from)[i];
        break;
    case PROBE_HALVE:
        ((float *)job.to)[i] = ((const float *)job.from)[i] / 2;
        break;
    case PROBE_SUM:
    case PROBE_SUM_UNFENCED:
        sum(job.to, job.from[i], job.probe == PROBE_SUM);
        break;
    case PROBE_SHUFFLE_ALONE:
        if (i % 2)
            __shfl_sync(~0U, i, 0);
        __syncthreads();
        break;
    }
}

STANDIN_KERNEL(probes)

const void *probe_address(void)
{
    return (const void *)probes;
}
