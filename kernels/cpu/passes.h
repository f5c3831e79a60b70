/* Combine, measure and update over one task range, and the checksum of some blocks of one byte
 * range. Each instruction set's file includes this once. */
#pragma once

#include <assert.h>

#include "common/base/limits.h"
#include "kernels/checksum_block.h"
#include "kernels/cpu/block.h"
#include "kernels/cpu/lines.h"
#include "kernels/norm_chunk.h"
#include "kernels/rules/all.h"

typedef void block_function(struct block block, void *context);

/* Returns how many elements come before the first sink's next cache line. Only whole lines can be
 * streamed, so those elements go in a short first block. */
static inline size_t elements_before_line(const struct task_range *range)
{
    if (!range->streaming || range->task->sink_count == 0)
        return 0;
    const struct operand *sink = &range->task->sinks[0];
    size_t bytes = dtype_bytes(sink->dtype);
    return -((uintptr_t)sink->data + range->begin * bytes) % CACHE_LINE_BYTES / bytes;
}

/* Calls `run` on each block. It is inlined twice: for whole blocks, with their length known, and
 * for the ends of the range. */
KERNEL_INLINE void for_each_block(const struct task_range *range, block_function *run,
                                  void *context)
{
    const struct task task = *range->task;
    const bool streaming = range->streaming;
    const uint64_t end = range->end;
    uint64_t first = range->begin;
    uint64_t head = elements_before_line(range);
    while (first < end) {
        for (; head == 0 && end - first >= BLOCK_ELEMENTS; first += BLOCK_ELEMENTS)
            run((struct block){&task, first, BLOCK_ELEMENTS, streaming}, context);
        size_t count = (head > 0 && head < end - first ? head : end - first) % BLOCK_ELEMENTS;
        if (count > 0)
            run((struct block){&task, first, count, streaming}, context);
        first += count;
        head = 0;
    }
}

/* ---- Combine */

struct combining {
    bool copies;               /* every sink takes the lone source's bits, so no sum is needed */
    uint32_t least_unsummable; /* 0 if the task has no `nonfinite` flag to set */
    float scale;
    bool nonfinite;
};

KERNEL_INLINE void combine_block(struct block block, void *context)
{
    struct combining *combining = context;
    const struct operand *last = &block.task->sources[block.task->source_count - 1];
    if (combining->least_unsummable)
        combining->nonfinite |= reaches_magnitude(block, last, combining->least_unsummable);
    if (combining->copies) {
        prefetch_source(block, last);
        for (uint32_t i = 0; i < block.task->sink_count; i++)
            write_sink(block, &block.task->sinks[i], block_start(block, last));
    } else {
        alignas(CACHE_LINE_BYTES) float buffer[BLOCK_ELEMENTS];
        write_sinks(block, sum_sources(block, buffer), block.task->source_count == 1 ? last : NULL);
    }
}

static void combine_blocks(const struct task_range *range, struct combining *combining)
{
    /* The compiler can see that no store to a sink changes a local copy. */
    struct combining own = *combining;
    for_each_block(range, combine_block, &own);
    *combining = own;
}

KERNEL_INLINE void scale_block(struct block block, void *context)
{
    struct combining *combining = context;
    const struct task *task = block.task;
    if (combining->least_unsummable)
        combining->nonfinite |= reaches_magnitude(block, &task->sources[task->source_count - 1],
                                                  combining->least_unsummable);
    alignas(CACHE_LINE_BYTES) float buffer[BLOCK_ELEMENTS];
    const unaligned_f32 *sum = sum_sources(block, buffer);
    const float scale = combining->scale;
    INDEPENDENT_ITERATIONS
    for (size_t i = 0; i < block.count; i++)
        buffer[i] = product(scale, sum[i]);
    write_sinks(block, buffer, NULL);
}

/* Scaled and weighted tasks have loops of their own, so that the others pay nothing for them. A
 * weighted sum holds no denormal, so a scale of 1 leaves it as it is. */
static void scale_range(const struct task_range *range)
{
    const struct task *task = range->task;
    struct combining combining = {.scale = task_is_scaled(task) ? task->scale : 1};
    if (task->nonfinite && task->source_count > 0)
        combining.least_unsummable = least_unsummable_bits(
            task->sources[task->source_count - 1].dtype,
            task->sink_count > 0 ? task->sinks[0].dtype : DTYPE_F32, task->headroom_bits);
    for_each_block(range, scale_block, &combining);
    if (combining.nonfinite && task->nonfinite)
        __atomic_store_n(task->nonfinite, true, __ATOMIC_RELAXED);
}

static void clear_sinks(const struct task_range *range)
{
    for (uint32_t i = 0; i < range->task->sink_count; i++) {
        const struct operand *sink = &range->task->sinks[i];
        size_t bytes = dtype_bytes(sink->dtype);
        memset((char *)sink->data + range->begin * bytes, 0, (range->end - range->begin) * bytes);
    }
}

static void combine_range(const struct task_range *range)
{
    const struct task *task = range->task;
    if (task_is_scaled(task) || task->source_weights) {
        scale_range(range);
        return;
    }
    if (task->source_count == 0) {
        clear_sinks(range);
        return;
    }
    enum dtype from = task->sources[task->source_count - 1].dtype;
    enum dtype to = task->sink_count > 0 ? task->sinks[0].dtype : DTYPE_F32;
    struct combining combining = {.copies = task->source_count == 1};
    for (uint32_t i = 0; i < task->sink_count; i++)
        combining.copies &= task->sinks[i].dtype == from;
    if (task->nonfinite && dtype_is_trainable(from))
        combining.least_unsummable = least_unsummable_bits(from, to, task->headroom_bits);

    /* A payload's slices end anywhere, so a copy may have some way to go to a line's start. */
    struct task_range head = *range;
    struct task_range rest = *range;
    rest.begin += elements_before_line(range);
    if (combining.copies && task->sink_count == 1 && rest.begin < rest.end &&
        can_go_by_lines(&rest)) {
        head.end = rest.begin;
        rest.begin = copy_lines(&rest, &combining.nonfinite);
        combine_blocks(&rest, &combining);
    }
    combine_blocks(&head, &combining);
    if (combining.nonfinite && task->nonfinite)
        __atomic_store_n(task->nonfinite, true, __ATOMIC_RELAXED);
}

/* ---- Measure */

KERNEL_INLINE void gather_block(struct block block, void *chunk)
{
    float *place = (float *)chunk + block.first % CHUNK_ELEMENTS;
    const unaligned_f32 *sum = sum_sources(block, place);
    if (sum != place)
        copy_bytes(place, sum, block.count * sizeof *place);
}

KERNEL_INLINE double join_by_halves(double *values, size_t count, enum norm_kind kind)
{
    for (size_t half = count / 2; half > 0; half /= 2) {
        for (size_t i = 0; i < half; i++)
            values[i] = norm_join(values[i], values[i + half], kind);
    }
    return values[0];
}

/* Reduces a chunk in the order that norm_chunk.h lays down. */
KERNEL_INLINE double reduce_chunk(const float *chunk, enum norm_kind kind)
{
    enum {
        ROW_ELEMENTS = NORM_LANES * NORM_COLUMNS
    };
    double columns[ROW_ELEMENTS];
    for (size_t i = 0; i < ROW_ELEMENTS; i++) {
        columns[i] = norm_term(chunk[i], kind);
        for (size_t row = 1; row < NORM_ROWS; row++)
            columns[i] =
                norm_join(columns[i], norm_term(chunk[row * ROW_ELEMENTS + i], kind), kind);
    }
    double lanes[NORM_LANES];
    for (size_t lane = 0; lane < NORM_LANES; lane++)
        lanes[lane] = join_by_halves(&columns[lane * NORM_COLUMNS], NORM_COLUMNS, kind);
    return join_by_halves(lanes, NORM_LANES, kind);
}

static void measure_range(const struct task_range *range, enum norm_kind kind, struct norm *norm)
{
    alignas(CACHE_LINE_BYTES) float chunk[CHUNK_ELEMENTS];
    for (uint64_t begin = range->begin; begin < range->end; begin += CHUNK_ELEMENTS) {
        size_t count = range->end - begin < CHUNK_ELEMENTS ? range->end - begin : CHUNK_ELEMENTS;
        for_each_block(&(struct task_range){range->task, begin, begin + count, false}, gather_block,
                       chunk);
        memset(chunk + count, 0, (CHUNK_ELEMENTS - count) * sizeof *chunk);
        /* Spelt out so that each kind gets loops of its own. */
        double result;
        if (kind == NORM_1)
            result = reduce_chunk(chunk, NORM_1);
        else if (kind == NORM_2)
            result = reduce_chunk(chunk, NORM_2);
        else
            result = reduce_chunk(chunk, NORM_INFINITY);
        norm_enter(norm, norm_entry_of(result, kind));
    }
}

/* ---- Update */

typedef void rule_kernel(const struct task *task, uint64_t first, size_t count, float scale,
                         const unaligned_f32 *sum);

KERNEL_INLINE void step_elements(element_function *maths, uint32_t set, uint32_t flags,
                                 const struct task *task, uint64_t first, size_t count, float scale,
                                 const unaligned_f32 *sum)
{
    /* These are copied, so that the compiler can see that no store to the arrays changes them. */
    struct rule_step step = *task->step;
    step.flags = flags;
    float *weights = task->weights + first;
    float *moments[RULE_MAX_MOMENTS];
    for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
        moments[moment] = has_moment(set, moment) ? task->moments[moment] + first : NULL;

    INDEPENDENT_ITERATIONS
    for (size_t i = 0; i < count; i++) {
        struct element element = {.weight = weights[i]};
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++) {
            if (has_moment(set, moment))
                element.moments[moment] = moments[moment][i];
        }
        element_update(maths, &step, set, scale, sum[i], &element);
        weights[i] = element.weight;
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++) {
            if (has_moment(set, moment))
                moments[moment][i] = element.moments[moment];
        }
    }
}

/* Each rule gets one loop for each set of moments that it can have. */
#define STEP_WITH(set, name, fixed, all)                             \
    if (ROW_ALLOWS(set, fixed, all) && task->step->moments == (set)) \
    step_elements(name##_element, set, task->step->flags, task, first, count, scale, sum)

#define DEFINE_KERNEL(name, fixed, all)                                                           \
    static void name##_kernel(const struct task *task, uint64_t first, size_t count, float scale, \
                              const unaligned_f32 *sum)                                           \
    {                                                                                             \
        STEP_WITH(0, name, fixed, all);                                                           \
        STEP_WITH(1, name, fixed, all);                                                           \
        STEP_WITH(2, name, fixed, all);                                                           \
        STEP_WITH(3, name, fixed, all);                                                           \
        STEP_WITH(4, name, fixed, all);                                                           \
        STEP_WITH(5, name, fixed, all);                                                           \
        STEP_WITH(6, name, fixed, all);                                                           \
        STEP_WITH(7, name, fixed, all);                                                           \
    }
static_assert(RULE_MAX_MOMENTS == 3, "DEFINE_KERNEL has a line for each set of moments");
FOR_EACH_RULE(DEFINE_KERNEL)

#define KERNEL_ADDRESS(name, fixed, all) name##_kernel,
static rule_kernel *const rule_kernels[] = {FOR_EACH_RULE(KERNEL_ADDRESS)};

/* The cost of testing flags shows when the arrays are in a cache, so the commonest step gets a loop
 * in which the flags are constants. */
enum {
    USUAL_MOMENTS = 1 << ADAM_MEAN | 1 << ADAM_SQUARE,
    USUAL_FLAGS = RULE_DECAYS_WEIGHT,
};

static void usual_adamw_kernel(const struct task *task, uint64_t first, size_t count, float scale,
                               const unaligned_f32 *sum)
{
    /* Testing this outside the loop tells the compiler which end between() starts from. */
    if (task->step->constants[ADAM_ONE_MINUS_BETA1] < 0.5F)
        step_elements(adam_element, USUAL_MOMENTS, USUAL_FLAGS, task, first, count, scale, sum);
    else
        adamw_kernel(task, first, count, scale, sum);
}

KERNEL_INLINE rule_kernel *kernel_for(const struct rule_step *step)
{
    rule_kernel *kernel = rule_kernels[step->kernel];
    bool usual =
        kernel == adamw_kernel && step->moments == USUAL_MOMENTS && step->flags == USUAL_FLAGS;
    return usual ? usual_adamw_kernel : kernel;
}

KERNEL_INLINE void update_block(struct block block, void *scale)
{
    const struct task *task = block.task;
    alignas(CACHE_LINE_BYTES) float buffer[BLOCK_ELEMENTS];
    const unaligned_f32 *sum = sum_sources(block, buffer);
    kernel_for(task->step)(task, block.first, block.count, *(float *)scale, sum);
    struct operand weights = {.data = task->weights, .dtype = DTYPE_F32};
    write_sinks(block, task->weights + block.first, &weights);
}

KERNEL_INLINE void step_line(const struct task *task, uint64_t first, float scale)
{
    alignas(CACHE_LINE_BYTES) vector_f32 sum[LINE_VECTORS];
    if (task->source_weights)
        sum_weighted_line(task, first, sum);
    else
        sum_line(task, first, sum);
    fetch_ahead(task->weights + first);
    fetch_ahead(task->moments[ADAM_MEAN] + first);
    fetch_ahead(task->moments[ADAM_SQUARE] + first);
    step_elements(adam_element, USUAL_MOMENTS, USUAL_FLAGS, task, first, LINE_ELEMENTS, scale,
                  (const unaligned_f32 *)sum);
}

/* Does the work of usual_adamw_kernel() a cache line at a time. Returns the element at which it
 * stopped, as copy_lines() does. */
static uint64_t update_lines(const struct task_range *range, float scale)
{
    const struct rule_step step = *range->task->step;
    struct task task = *range->task;
    task.step = &step;
    uint64_t first = range->begin;
    if (!(step.constants[ADAM_ONE_MINUS_BETA1] < 0.5F))
        return first;
    for (const uint64_t end = range->end; end - first >= BURST_ELEMENTS; first += BURST_ELEMENTS) {
        for (uint64_t line = first; line < first + BURST_ELEMENTS; line += LINE_ELEMENTS)
            step_line(&task, line, scale);
        write_burst(&task, first);
    }
    return first;
}

static void update_range(const struct task_range *range, float scale)
{
    struct task_range rest = *range;
    if (kernel_for(range->task->step) == usual_adamw_kernel && can_go_by_lines(range))
        rest.begin = update_lines(range, scale);
    for_each_block(&rest, update_block, &scale);
}

/* ---- Checksum */

enum {
    /* The hardware's prefetcher stops at the end of each page, so the loop asks for the next
     * page. */
    CHECKSUM_AHEAD_BYTES = 4096,
    /* Asking for a whole block at once would stall the arithmetic behind the requests. */
    CHECKSUM_STEP_WORDS = 64,
};

/* The prefetches may reach past the range. That cannot fault, and the next range often lies
 * there. */
KERNEL_INLINE uint64_t sum_word_terms(const unsigned char *data, size_t words, const uint64_t *keys)
{
    for (size_t line = 0; line < words * CHECKSUM_WORD_BYTES; line += CACHE_LINE_BYTES)
        __builtin_prefetch((const void *)((uintptr_t)data + CHECKSUM_AHEAD_BYTES + line));
    uint64_t sum = 0;
    for (size_t i = 0; i < words; i++)
        sum += checksum_word_term(((const unaligned_u64 *)data)[i], keys[i]);
    return sum;
}

static uint64_t checksum_blocks(struct byte_range range, uint64_t first, uint64_t end,
                                const uint64_t *keys)
{
    uint64_t checksum = 0;
    for (uint64_t at = first * CHECKSUM_BLOCK_BYTES; at < end * CHECKSUM_BLOCK_BYTES;
         at += CHECKSUM_BLOCK_BYTES) {
        const unsigned char *block = (const unsigned char *)range.data + at;
        uint64_t left = range.bytes - at;
        if (left >= CHECKSUM_BLOCK_BYTES) {
            uint64_t sum = 0;
            for (size_t word = 0; word < CHECKSUM_BLOCK_WORDS; word += CHECKSUM_STEP_WORDS)
                sum += sum_word_terms(block + word * CHECKSUM_WORD_BYTES, CHECKSUM_STEP_WORDS,
                                      keys + word);
            checksum += checksum_block_term(sum, at + CHECKSUM_BLOCK_BYTES);
            continue;
        }
        size_t words = left / CHECKSUM_WORD_BYTES;
        size_t odd_bytes = left % CHECKSUM_WORD_BYTES;
        uint64_t sum = sum_word_terms(block, words, keys);
        if (odd_bytes > 0)
            sum += checksum_word_term(checksum_padded_word(block + left - odd_bytes, odd_bytes),
                                      keys[words]);
        checksum += checksum_block_term(sum, range.bytes);
    }
    return checksum;
}
