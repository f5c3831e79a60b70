/* Reads a task's sources and writes its sinks, a block at a time.
 *
 * A pass takes each block through all its stages before it starts the next. What one stage passes
 * to the next stays in the L1 cache, so memory sees one fused loop, while each stage is a loop
 * simple enough to vectorise, whatever the operands' number and types. */
#pragma once

#include <stdalign.h>

#include "kernels/convert.h"
#include "kernels/cpu/isa.h"

enum {
    /* A block is short, so that all of a pass's arrays have reads in flight at once. */
    BLOCK_ELEMENTS = 128,
    /* How far ahead sources are prefetched. They lie on 4 KiB pages, at each of which the
     * hardware's prefetcher starts afresh. Weights and moments are on huge pages, and prefetching
     * them only costs time. */
    PREFETCH_BYTES = 2048,
};

/* Spares the next loop a test, at run time, of whether its arrays overlap. */
#ifdef __clang__
#define INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

/* Elements at any address, in memory of any declared type. */
typedef float unaligned_f32 __attribute__((aligned(1), may_alias));
typedef uint64_t unaligned_u64 __attribute__((aligned(1), may_alias));
typedef uint32_t unaligned_u32 __attribute__((aligned(1), may_alias));
typedef uint16_t unaligned_u16 __attribute__((aligned(1), may_alias));

struct block {
    const struct task *task;
    uint64_t first;
    size_t count; /* once inlined, a constant except at the ends of a task range */
    bool streaming;
};

/* Writes one aligned cache line without reading it first. Each instruction set defines its own. */
static inline void stream_line(char *to, const char *from);

KERNEL_INLINE char *block_start(struct block block, const struct operand *operand)
{
    return (char *)operand->data + block.first * dtype_bytes(operand->dtype);
}

/* Prefetches a later part of a source. This may reach past its end, which cannot fault, and the
 * next task's source often starts there. */
KERNEL_INLINE void prefetch_source(struct block block, const struct operand *source)
{
    uintptr_t ahead = (uintptr_t)block_start(block, source) + PREFETCH_BYTES;
    size_t bytes = block.count * dtype_bytes(source->dtype);
    for (size_t line = 0; line < bytes; line += CACHE_LINE_BYTES)
        __builtin_prefetch((const void *)(ahead + line));
}

/* As memcpy(), but hides the length from the compiler. If GCC knows a block's length, it uses a
 * string instruction that is slow to start. */
KERNEL_INLINE void copy_bytes(void *to, const void *from, size_t bytes)
{
    __asm__("" : "+r"(bytes));
    memcpy(to, from, bytes);
}

/* Returns the source's values as float32: where they lie if they have that type, and otherwise in
 * `buffer`. */
KERNEL_INLINE const unaligned_f32 *widen(struct block block, const struct operand *source,
                                         float *restrict buffer)
{
    const void *start = block_start(block, source);
    const unaligned_u16 *bits = start;
    prefetch_source(block, source);
    if (source->dtype == DTYPE_F32)
        return start;
    if (source->dtype == DTYPE_BF16) {
        for (size_t i = 0; i < block.count; i++)
            buffer[i] = bf16_widen(bits[i]);
    } else {
        for (size_t i = 0; i < block.count; i++)
            buffer[i] = f16_widen(bits[i]);
    }
    return buffer;
}

KERNEL_INLINE const unaligned_f32 *sum_weighted_sources(struct block block, float *buffer)
{
    const struct task *task = block.task;
    for (uint32_t source = 0; source < task->source_count; source++) {
        alignas(CACHE_LINE_BYTES) float widened[BLOCK_ELEMENTS];
        const unaligned_f32 *values = widen(block, &task->sources[source], widened);
        const float weight = task->source_weights[source];
        /* Adding the first product to zero would lose the sign of its zeros. */
        if (source == 0) {
            INDEPENDENT_ITERATIONS
            for (size_t i = 0; i < block.count; i++)
                buffer[i] = product(weight, values[i]);
        } else {
            INDEPENDENT_ITERATIONS
            for (size_t i = 0; i < block.count; i++)
                buffer[i] += product(weight, values[i]);
        }
    }
    return buffer;
}

/* Returns the task's sum, which is in `buffer` unless it is a lone float32 source with no weight.
 */
KERNEL_INLINE const unaligned_f32 *sum_sources(struct block block, float *buffer)
{
    const struct task *task = block.task;
    if (task->source_count == 0)
        return memset(buffer, 0, block.count * sizeof *buffer);
    if (task->source_weights)
        return sum_weighted_sources(block, buffer);
    const unaligned_f32 *sum = widen(block, &task->sources[0], buffer);
    for (uint32_t source = 1; source < task->source_count; source++) {
        alignas(CACHE_LINE_BYTES) float widened[BLOCK_ELEMENTS];
        const unaligned_f32 *addend = widen(block, &task->sources[source], widened);
        INDEPENDENT_ITERATIONS
        for (size_t i = 0; i < block.count; i++)
            buffer[i] = sum[i] + addend[i];
        sum = buffer;
    }
    return sum;
}

KERNEL_INLINE bool reaches_magnitude(struct block block, const struct operand *source,
                                     uint32_t least)
{
    /* The difference is negative, and so sets the top bit, for just those that reach it. */
    const void *start = block_start(block, source);
    if (source->dtype == DTYPE_F32) {
        uint32_t differences = 0;
        for (size_t i = 0; i < block.count; i++)
            differences |= least - 1 - (((const unaligned_u32 *)start)[i] & F32_MAGNITUDE);
        return differences >> 31;
    }
    uint16_t differences = 0;
    for (size_t i = 0; i < block.count; i++)
        differences |= (uint16_t)(least - 1 - (((const unaligned_u16 *)start)[i] & 0x7fffU));
    return differences >> 15;
}

KERNEL_INLINE void narrow(struct block block, const unaligned_f32 *values, enum dtype dtype,
                          void *restrict buffer)
{
    if (dtype == DTYPE_F32) {
        for (size_t i = 0; i < block.count; i++)
            ((unaligned_f32 *)buffer)[i] = canonical(values[i]);
    } else if (dtype == DTYPE_BF16) {
        for (size_t i = 0; i < block.count; i++)
            ((unaligned_u16 *)buffer)[i] = bf16_narrow(values[i]);
    } else {
        for (size_t i = 0; i < block.count; i++)
            ((unaligned_u16 *)buffer)[i] = f16_narrow(values[i]);
    }
}

/* `from` holds the block in the sink's type. */
KERNEL_INLINE void write_sink(struct block block, const struct operand *sink, const char *from)
{
    const struct task *task = block.task;
    char *to = block_start(block, sink);
    size_t bytes = block.count * dtype_bytes(sink->dtype);
    /* Lines that were just read are in the cache, where an ordinary store is the faster. */
    bool in_place = false;
    for (uint32_t i = 0; i < task->source_count && !in_place; i++)
        in_place = sink->data == task->sources[i].data;
    if (block.streaming && !in_place && ((uintptr_t)to | bytes) % CACHE_LINE_BYTES == 0) {
        for (size_t line = 0; line < bytes; line += CACHE_LINE_BYTES)
            stream_line(to + line, from + line);
    } else if (to != from) {
        copy_bytes(to, from, bytes);
    }
}

/* Sinks of the type of `verbatim` get its bits. The others get `values`, rounded. */
KERNEL_INLINE void write_sinks(struct block block, const unaligned_f32 *values,
                               const struct operand *verbatim)
{
    alignas(CACHE_LINE_BYTES) char rounded[BLOCK_ELEMENTS * sizeof(float)];
    enum dtype rounded_to = DTYPE_NONE;
    for (uint32_t i = 0; i < block.task->sink_count; i++) {
        const struct operand *sink = &block.task->sinks[i];
        if (verbatim && sink->dtype == verbatim->dtype) {
            write_sink(block, sink, block_start(block, verbatim));
            continue;
        }
        if (sink->dtype != rounded_to)
            narrow(block, values, sink->dtype, rounded);
        rounded_to = sink->dtype;
        write_sink(block, sink, rounded);
    }
}
