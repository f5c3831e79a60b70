/* A GPU as a device. Each program links one of two definitions: cuda_device.c or absent.c. */
#pragma once

#include "kernels/device.h"

/* Returns how many GPUs there are, without creating a context. If it returns 0, `status` says why.
 * The code is CODE_NOT_FOUND if there is simply no GPU, driver or CUDA build, and another if a
 * driver is there but cannot be used. */
uint32_t cuda_gpu_count(struct status *status);

struct device *cuda_open(uint32_t ordinal, struct status *status);
