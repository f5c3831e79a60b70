/* What the host tells the kernels of stages.cu. This file is both C and CUDA.
 *
 * A stage is small enough to be its kernel's parameter, so a launch needs no copy to the GPU. Any
 * number of blocks will do. */
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/stage.h"

enum stage_kernel {
    STAGE_KERNEL_ELEMENTWISE,
    STAGE_KERNEL_REDUCE,
    STAGE_KERNEL_COUNT,
};

struct stage_launch {
    uint64_t begin;
    uint64_t end;
    struct elementwise elementwise; /* each kernel reads its own of these two */
    struct reduction reduction;
};

#ifdef __cplusplus
extern "C" {
#endif

/* Returns a kernel's address, for cudaLaunchKernel() with blocks of BLOCK_THREADS. */
const void *cuda_stage_kernel_address(enum stage_kernel kernel);

#ifdef __cplusplus
}
#endif
