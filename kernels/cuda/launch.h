/* What the host tells a kernel. This file is both C and CUDA, and its pointers are the GPU's.
 *
 * A launch is a list of segments, each a task or a part of one. Segments are cut into tiles, which
 * are numbered as if laid end to end, so one grid covers tasks of any number and length. The
 * checksum kernel gets a list of ranges instead, which are cut and numbered likewise. */
#pragma once

#include "common/base/dtype.h"
#include "kernels/norm.h"
#include "kernels/rule.h"

enum {
    BLOCK_THREADS = 256,
    TILE_ELEMENTS = 4096,
    /* Neighbours that a thread moves in one access: 16 bytes of float32. */
    QUAD_ELEMENTS = 4,
    /* This is enough to fill any GPU. Each block ends with atomics on one norm, so more blocks
     * would only wait for each other. */
    MAX_MEASURE_BLOCKS = 1024,
    /* A warp takes this much of a range, so that one search and one atomic serve many loads. */
    RANGE_TILE_BYTES = 32 << 10,
    BLOCK_WARPS = BLOCK_THREADS / 32,
};

enum kernel {
    KERNEL_COMBINE,  /* a block for each tile */
    KERNEL_MEASURE,  /* any number of blocks */
    KERNEL_UPDATE,   /* a block for each tile */
    KERNEL_CHECKSUM, /* any number of blocks */
    KERNEL_COUNT,
};

/* An operand, aligned to its elements. */
struct gpu_operand {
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
    const struct gpu_operand *operands; /* the sources, then the sinks */
    const float *source_weights;        /* NULL unless the sum is weighted */

    bool *nonfinite;
    uint8_t headroom_bits;
    bool scaled; /* combine multiplies the sum by `scale`, which is 1 if it is only weighted */
    float scale;
    const struct rule_step *step;
    float *weights;
    float *moments[RULE_MAX_MOMENTS];
};

/* An empty range has no tile, and so has the same `first_tile` as the next. */
struct tiled_range {
    const unsigned char *data;
    uint64_t bytes;
    uint64_t first_tile;
};

struct range_list {
    const struct tiled_range *ranges;
    uint32_t count;
    uint64_t tile_count;
    uint64_t *checksums; /* zeroed, since the kernel adds to them */
};

/* Every kernel's one parameter. */
struct kernel_launch {
    const struct segment *segments; /* none is empty */
    uint32_t segment_count;
    uint32_t tile_count;
    float scale;
    enum norm_kind norm_kind;
    struct norm *norm;
    struct range_list list; /* all that the checksum kernel reads */
};

#ifdef __cplusplus
extern "C" {
#endif

/* Returns a kernel's address, for cudaLaunchKernel() with blocks of BLOCK_THREADS. */
const void *cuda_kernel_address(enum kernel kernel);

#ifdef __cplusplus
}
#endif
