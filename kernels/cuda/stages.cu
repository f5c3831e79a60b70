/* Elementwise stages and reductions on a GPU. The maths is the CPU's own. Neighbouring threads take
 * neighbouring positions or sums, and none needs another's result. */
#include "kernels/cuda/stage_launch.h"

#include "kernels/rules/whole.h"

namespace
{

__device__ __forceinline__ uint64_t first_item(const stage_launch &launch)
{
    return launch.begin + uint64_t{blockIdx.x} * BLOCK_THREADS + threadIdx.x;
}

__device__ __forceinline__ uint64_t grid_threads()
{
    return uint64_t{gridDim.x} * BLOCK_THREADS;
}

template <typename Arguments, void FUNCTION(const Arguments *, position)>
__device__ __forceinline__ void call_at_positions(const stage_launch &launch)
{
    Arguments arguments;
    memcpy(&arguments, launch.elementwise.arguments, sizeof arguments);
    const uint64_t columns = launch.elementwise.columns;
#pragma unroll 1
    for (uint64_t index = first_item(launch); index < launch.end; index += grid_threads())
        FUNCTION(&arguments, position{index / columns, index % columns, index});
}

__global__ void __launch_bounds__(BLOCK_THREADS) run_elementwise(const stage_launch launch)
{
#define CALL_IF_CHOSEN(kind, function, tag)       \
    case kind:                                    \
        call_at_positions<tag, function>(launch); \
        break;
    switch (launch.elementwise.kind) {
        FOR_EACH_ELEMENTWISE(CALL_IF_CHOSEN)
    }
}

template <reduction_terms TERMS>
__device__ __forceinline__ double sum_lane(const reduction &stage, uint64_t number)
{
    const uint64_t group = number / stage.lanes;
    const uint64_t group_end = (group + 1) * stage.length;
    double sum = 0;
    uint64_t at = group * stage.length + number % stage.lanes;
    /* Loading several terms before adding any keeps them in flight together. */
    constexpr int BATCH = 8;
    for (; at + (BATCH - 1) * stage.lanes < group_end; at += BATCH * stage.lanes) {
        double terms[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            terms[i] = reduction_term(TERMS, stage.elements, at + i * stage.lanes);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            sum += terms[i];
    }
#pragma unroll 1
    for (; at < group_end; at += stage.lanes)
        sum += reduction_term(TERMS, stage.elements, at);
    return sum;
}

__global__ void __launch_bounds__(BLOCK_THREADS) reduce(const stage_launch launch)
{
    const reduction stage = launch.reduction;
    for (uint64_t number = first_item(launch); number < launch.end; number += grid_threads()) {
        if (stage.terms == REDUCE_SQUARES)
            stage.sums[number] = sum_lane<REDUCE_SQUARES>(stage, number);
        else if (stage.terms == REDUCE_FLOATS)
            stage.sums[number] = sum_lane<REDUCE_FLOATS>(stage, number);
        else
            stage.sums[number] = sum_lane<REDUCE_DOUBLES>(stage, number);
    }
}

} // namespace

const void *cuda_stage_kernel_address(enum stage_kernel kernel)
{
    void (*const kernels[STAGE_KERNEL_COUNT])(stage_launch) = {run_elementwise, reduce};
    return (const void *)kernels[kernel];
}
