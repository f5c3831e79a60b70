/* One tensor of an optimizer state in a caller's memory. It has the layout of
 * stepwell_state_tensor, so that lists pass between the caller and the core as they are. */
#pragma once

#include <stdint.h>

#include "common/base/dtype.h"

struct state_tensor {
    const char *name;
    const uint64_t *shape;
    size_t dimensions;
    enum dtype dtype; /* DTYPE_NONE means float32 */
    bool on_device;
    void *data;
};
