/* Checks a caller's pointer before a device is given it, since a bad one would break the device. */
#pragma once

#include "common/model/model.h"
#include "kernels/device.h"

/* Checks that a device can reach a caller's tensor. A NULL pointer passes. `what` names the memory
 * in the error, such as "weights". */
bool tensor_check_pointer(const Wire__Tensor *tensor, struct device *device, const char *what,
                          const void *pointer, struct status *status);
