#pragma once

#include <stdint.h>

/* Bytes at any alignment. `data` may be NULL if `bytes` is 0. */
struct byte_range {
    const void *data;
    uint64_t bytes;
};
