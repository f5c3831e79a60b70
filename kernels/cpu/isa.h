/* The CPU's passes over memory, built once for each instruction set, and the choice among them. */
#pragma once

#include "kernels/device.h"

enum {
    CACHE_LINE_BYTES = 64
};

/* One thread's part of one task: the elements from `begin`, a chunk's edge, up to `end`. */
struct task_range {
    const struct task *task;
    uint64_t begin;
    uint64_t end;
    bool streaming; /* sinks may be written past the caches; the caller fences afterwards */
};

/* One instruction set's functions. Those that take a task range or a stage expect the
 * floating-point mode of float_mode.h. */
struct isa {
    const char *name;
    void (*combine)(const struct task_range *range);
    void (*measure)(const struct task_range *range, enum norm_kind kind, struct norm *norm);
    void (*update)(const struct task_range *range, float scale);
    /* Returns the sum of the terms of the range's blocks from `first` up to `end`. `keys` holds the
     * keys of a block's words. */
    uint64_t (*checksum)(struct byte_range range, uint64_t first, uint64_t end,
                         const uint64_t *keys);
    void (*elementwise)(const struct elementwise *stage, uint64_t begin, uint64_t end);
    void (*reduce)(const struct reduction *stage, uint64_t begin, uint64_t end);
    void (*fence)(void);
};

extern const struct isa isa_portable;
extern const struct isa isa_avx2;   /* on x86-64 only */
extern const struct isa isa_avx512; /* on x86-64 only */

/* Returns the best instruction set that this processor runs and STEPWELL_CPU_ISA allows, or NULL if
 * that variable is invalid. */
const struct isa *isa_choose(struct status *status);
