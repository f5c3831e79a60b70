/* Fast paths for the two passes of a large model's usual step: a copy of float32, and AdamW on
 * float32.
 *
 * Memory bandwidth bounds both. These keep memory busier than the stages of block.h can, by asking
 * for one cache line of each array in turn. Beware that a streaming store can stall an access that
 * soon follows it at the same offset in another page, and make a pass five times as slow. So
 * measure any change at every offset. */
#pragma once

#include "kernels/cpu/block.h"

/* The widest vector, where GCC is the compiler. Without these types, GCC unrolls a loop as short as
 * a cache line into scalar code. */
typedef float vector_f32 __attribute__((vector_size(__BIGGEST_ALIGNMENT__), aligned(1), may_alias));
typedef uint32_t vector_u32
    __attribute__((vector_size(__BIGGEST_ALIGNMENT__), aligned(1), may_alias));

enum {
    LINE_VECTORS = CACHE_LINE_BYTES / sizeof(vector_f32),
    LINE_ELEMENTS = CACHE_LINE_BYTES / sizeof(float),
    AHEAD_BYTES = 384,
    /* One sequence of reads cannot fill a core's queue of cache misses, so a copy cuts its range
     * into this many stripes and reads from each in turn. */
    STRIPES = 4,
    TURN_ELEMENTS = 2 * LINE_ELEMENTS,
    /* A stripe is an odd number of these long, so each starts in a different quarter of a page. */
    QUARTER_ELEMENTS = 1024 / sizeof(float),
    /* An update streams its weights out in bursts of this many, and so seldom meets the stall that
     * is described above. */
    BURST_ELEMENTS = 16 * LINE_ELEMENTS,
};

KERNEL_INLINE void fetch_ahead(const void *line)
{
    __builtin_prefetch((const void *)((uintptr_t)line + AHEAD_BYTES));
}

static bool can_go_by_lines(const struct task_range *range)
{
    const struct task *task = range->task;
    bool plain = range->streaming && task->source_count > 0;
    for (uint32_t i = 0; i < task->source_count; i++)
        plain &= task->sources[i].dtype == DTYPE_F32;
    for (uint32_t i = 0; i < task->sink_count; i++)
        plain &=
            task->sinks[i].dtype == DTYPE_F32 &&
            ((uintptr_t)task->sinks[i].data + range->begin * sizeof(float)) % CACHE_LINE_BYTES == 0;
    return plain;
}

/* Copies from one source to one sink. Returns the element at which it stopped, a little short of
 * the range's end. */
static uint64_t copy_lines(const struct task_range *range, bool *nonfinite)
{
    const unaligned_u32 *from = (const unaligned_u32 *)range->task->sources[0].data + range->begin;
    unaligned_u32 *to = (unaligned_u32 *)range->task->sinks[0].data + range->begin;
    uint64_t quarters = (range->end - range->begin) / STRIPES / QUARTER_ELEMENTS;
    uint64_t stripe = quarters > 0 ? ((quarters - 1) | 1) * QUARTER_ELEMENTS : 0;
    const uint32_t least = least_unsummable_bits(DTYPE_F32, DTYPE_F32, range->task->headroom_bits);
    vector_u32 differences = {0}; /* as in reaches_magnitude() */
    for (uint64_t along = 0; along < stripe; along += TURN_ELEMENTS) {
        for (uint64_t turn = along; turn < STRIPES * stripe; turn += stripe) {
            for (uint64_t line = turn; line < turn + TURN_ELEMENTS; line += LINE_ELEMENTS) {
                fetch_ahead(from + line);
                const vector_u32 *bits = (const vector_u32 *)(from + line);
                for (size_t i = 0; i < LINE_VECTORS; i++)
                    differences |= least - 1 - (bits[i] & F32_MAGNITUDE);
                stream_line((char *)(to + line), (const char *)(from + line));
            }
        }
    }
    for (size_t i = 0; i < LINE_ELEMENTS / LINE_VECTORS; i++)
        *nonfinite |= differences[i] >> 31;
    return range->begin + STRIPES * stripe;
}

KERNEL_INLINE const vector_f32 *source_line(const struct operand *source, uint64_t first)
{
    const unaligned_f32 *line = (const unaligned_f32 *)source->data + first;
    fetch_ahead(line);
    return (const vector_f32 *)line;
}

KERNEL_INLINE void sum_line(const struct task *task, uint64_t first, vector_f32 *sum)
{
    const vector_f32 *line = source_line(&task->sources[0], first);
    for (size_t i = 0; i < LINE_VECTORS; i++)
        sum[i] = line[i];
    for (uint32_t source = 1; source < task->source_count; source++) {
        line = source_line(&task->sources[source], first);
        for (size_t i = 0; i < LINE_VECTORS; i++)
            sum[i] += line[i];
    }
}

KERNEL_INLINE vector_f32 weigh(float weight, vector_f32 values)
{
#ifdef __AVX2__
    /* Here product() is a plain multiplication. */
    return weight * values;
#else
    for (size_t i = 0; i < LINE_ELEMENTS / LINE_VECTORS; i++)
        values[i] = product(weight, values[i]);
    return values;
#endif
}

KERNEL_INLINE void sum_weighted_line(const struct task *task, uint64_t first, vector_f32 *sum)
{
    const vector_f32 *line = source_line(&task->sources[0], first);
    for (size_t i = 0; i < LINE_VECTORS; i++)
        sum[i] = weigh(task->source_weights[0], line[i]);
    for (uint32_t source = 1; source < task->source_count; source++) {
        line = source_line(&task->sources[source], first);
        for (size_t i = 0; i < LINE_VECTORS; i++)
            sum[i] += weigh(task->source_weights[source], line[i]);
    }
}

KERNEL_INLINE void write_burst(const struct task *task, uint64_t first)
{
    for (uint32_t i = 0; i < task->sink_count; i++) {
        unaligned_f32 *sink = task->sinks[i].data;
        for (uint64_t line = first; line < first + BURST_ELEMENTS; line += LINE_ELEMENTS)
            stream_line((char *)(sink + line), (const char *)(task->weights + line));
    }
}
