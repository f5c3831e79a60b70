/* Checks every load and store of the running kernel against the address space. This file is both C
 * and C++. */
#pragma once

#include "tests/standin/grid.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    ACCESS_CACHE_BITS = 8
};

/* What this launch has been allowed so far, by page: to read, then to write. */
extern struct window access_cache[2][1 << ACCESS_CACHE_BITS];

/* Around each launch. With `spoil`, a bit of its last store outside the block is flipped. */
void access_begin(const void *parameter, size_t parameter_bytes, bool spoil);
void access_end(void);

/* Returns only if the access is allowed, and may then put a window on it in `cached`. */
void access_look_up(const void *address, size_t bytes, bool write, struct window *cached);

static inline bool window_holds(struct window window, const void *address, size_t bytes)
{
    uintptr_t offset = (uintptr_t)address - window.start;
    return offset < window.bytes && bytes <= window.bytes - offset;
}

#ifdef __cplusplus
}
#endif
