/* What the host tells a kernel. This file is both C and CUDA, and its pointers are the GPU's.
 *
 * A launch is a list of segments, each a task or a part of one. Segments are cut into tiles, which
 * are numbered as if laid end to end, so one grid covers tasks of any number and length. */
#pragma once

#include "common/dtype.h"
#include "kernels/norm.h"
#include "kernels/rule.h"

enum {
    BLOCK_THREADS = 256,
    TILE_ELEMENTS = 4096,
    /* Neighbours that a thread moves in one access: 16 bytes of float32. */
    QUAD_ELEMENTS = 4,
    /* Enough to fill any GPU. Each block ends with atomics on one norm, so more only queue. */
    MAX_MEASURE_BLOCKS = 1024,
};

enum kernel {
    KERNEL_COMBINE, /* a block for each tile */
    KERNEL_MEASURE, /* any number of blocks */
    KERNEL_UPDATE,  /* a block for each tile */
    KERNEL_COUNT,
};

/* An operand, aligned to its elements. */
struct strand {
    char *data;
    enum dtype dtype;
    uint32_t element_bytes;
};

struct segment {
    uint32_t first_tile;
    uint32_t source_count;
    uint32_t sink_count;
    uint16_t sink_types; /* a bit for each enum dtype among them */
    bool aligned;        /* every array starts at a quad's edge */
    bool opaque;         /* there is no sum: the sinks get a lone source's bytes, or zeros */
    uint64_t count;
    const struct strand *strands; /* the sources, then the sinks */

    bool *nonfinite;
    const struct rule_step *step;
    float *weights;
    float *moments[RULE_MAX_MOMENTS];
};

/* Every kernel's one parameter. */
struct launch {
    const struct segment *segments; /* none is empty */
    uint32_t segment_count;
    uint32_t tile_count;
    float scale;
    enum norm_kind norm_kind;
    struct norm *norm;
};

#ifdef __cplusplus
extern "C" {
#endif

/* For cudaLaunchKernel(), with blocks of BLOCK_THREADS. */
const void *cuda_kernel_address(enum kernel kernel);

#ifdef __cplusplus
}
#endif
