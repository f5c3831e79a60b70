/* Stepwell's own kernels, unchanged, for the simulated grid. */
#include "tests/standin/cuda_language.h"

#include "kernels/cuda/kernels.cu"
#include "kernels/cuda/stages.cu"

STANDIN_KERNEL(combine)
STANDIN_KERNEL(measure)
STANDIN_KERNEL(update)
STANDIN_KERNEL(checksum)
static_assert(KERNEL_COUNT == 4, "name the new kernel here");

STANDIN_KERNEL(run_elementwise)
STANDIN_KERNEL(reduce)
static_assert(STAGE_KERNEL_COUNT == 2, "name the new kernel here");
