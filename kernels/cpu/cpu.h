/* The host's processors as a device. Its work is finished when a call returns. */
#pragma once

#include "kernels/device.h"

/* `threads` counts the caller's own, so 1 starts none. */
struct device *cpu_open(uint32_t threads, struct status *status);
