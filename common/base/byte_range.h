/* A read-only range of memory, at any alignment. */
#pragma once

#include <stdint.h>

struct byte_range {
    const void *data; /* may be NULL if `bytes` is 0 */
    uint64_t bytes;
};
