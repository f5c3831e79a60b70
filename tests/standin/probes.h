/* Small kernels, right and wrong, with which to test the stand-in. This file is both C and CUDA. */
#pragma once

#include <stdint.h>

enum {
    PROBE_THREADS = 64
};

enum probe {
    PROBE_COPY,          /* a word for each thread */
    PROBE_COPY_VECTORS,  /* four words for each thread */
    PROBE_HALVE,         /* a float for each thread */
    PROBE_SUM,           /* adds a word from each thread to one */
    PROBE_SUM_UNFENCED,  /* the same, with a barrier missing */
    PROBE_SHUFFLE_ALONE, /* half a warp shuffles while the rest wait at a barrier */
};

struct probe_parameter {
    enum probe probe;
    uint32_t *to;
    const uint32_t *from;
};

#ifdef __cplusplus
extern "C"
#endif
    const void *
    probe_address(void);
