/* Stepwell's own kernels, unchanged, for the simulated grid. */
#include "tests/standin/shim.h"

#include "kernels/cuda/kernels.cu"

STANDIN_KERNEL(combine)
STANDIN_KERNEL(measure)
STANDIN_KERNEL(update)
static_assert(KERNEL_COUNT == 3, "name the new kernel here");
