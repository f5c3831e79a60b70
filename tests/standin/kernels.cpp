/* Stepwell's own kernels, unchanged, for the simulated grid. */
#include "tests/standin/cuda_language.h"

#include "kernels/cuda/kernels.cu"

STANDIN_KERNEL(combine)
STANDIN_KERNEL(measure)
STANDIN_KERNEL(update)
STANDIN_KERNEL(checksum)
static_assert(KERNEL_COUNT == 4, "name the new kernel here");
