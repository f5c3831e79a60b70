/* Takes the CUDA device's place in a build that has none. */
#include "kernels/cuda/cuda_device.h"

uint32_t cuda_gpu_count(struct status *status)
{
    status_set(status, CODE_NOT_FOUND,
               "this build of Stepwell has no CUDA, so it cannot use a GPU; build it again with "
               "nvcc on the PATH and -DSTEPWELL_CUDA=ON, or use the CPU");
    return 0;
}

struct device *cuda_open(uint32_t ordinal, struct status *status)
{
    (void)ordinal;
    cuda_gpu_count(status);
    return NULL;
}
