/* The host's processors as a device. Its work is finished by the time a call returns. */
#pragma once

#include "kernels/device.h"

/* Opens the device. `threads` includes the caller's own, so with 1 no thread is started. */
struct device *cpu_open(uint32_t threads, struct status *status);
