#include "kernels/cuda/plan.h"

#include <assert.h>

#include "common/base/integers.h"
#include "common/base/limits.h"
#include "kernels/arithmetic.h"

enum {
    /* This is within a grid's limit, and leaves room to number the chunks in 32 bits. */
    MAX_TILES = 1 << 29,
    /* A task is cut at a multiple of this, which keeps every type's vectors aligned. */
    CUT_ELEMENTS = 16,
    /* The room to keep for the segments, the norm, and the newest segment's operand list, source
     * weights, step and flag. */
    TABLE_ITEMS = 6,
    TABLE_BYTES = MAX_SEGMENTS * sizeof(struct segment) + sizeof(struct norm) +
                  sizeof(struct rule_step) + TABLE_ITEMS * ITEM_OVERHEAD_BYTES,
    OPERAND_OVERHEAD_BYTES = sizeof(struct gpu_operand) + sizeof(float) + ITEM_OVERHEAD_BYTES,
};

static_assert(TILE_ELEMENTS % CHUNK_ELEMENTS == 0, "no chunk lies in two tiles");
static_assert(TABLE_BYTES + (MAX_TRAINERS + 2) *
                                (CHUNK_ELEMENTS * sizeof(float) + OPERAND_OVERHEAD_BYTES) <=
                  STAGING_AREA_BYTES,
              "a norm cannot cut a chunk, so one from every source fits in a launch");

static_assert(
    MAX_LAUNCH_RANGES * sizeof(struct tiled_range) + 2 * ITEM_OVERHEAD_BYTES <= STAGING_AREA_BYTES,
    "a launch's ranges fit in a staging area, and so do their checksums, which are smaller");

/* The launch being built. */
struct launch_builder {
    struct planner *planner;
    const struct gpu_call *call;
    struct kernel_launch launch;
    /* Neighbouring tasks mostly share these, and so share the GPU's copies. */
    const struct rule_step *step;
    const struct rule_step *step_on_gpu;
    bool *flag;
    bool *flag_on_gpu;
};

/* What each element of a task takes of the two rings, in bytes. */
struct staged_bytes {
    uint64_t up;
    uint64_t down;
};

/* ---- Operands in host memory */

static enum pinning pinning_of(const struct launch_builder *builder, const struct task *task,
                               const struct operand *operand)
{
    size_t element_bytes = dtype_bytes(operand->dtype);
    enum pinning pinning =
        pins_lock(builder->planner->pins, operand->data, task->count * element_bytes);
    bool misaligned = (uintptr_t)operand->data % element_bytes != 0;
    return pinning == PINNED_THROUGHOUT && misaligned ? PINNED_IN_PART : pinning;
}

static bool is_staged(const struct launch_builder *builder, const struct task *task,
                      const struct operand *operand)
{
    return !operand->on_device && pinning_of(builder, task, operand) != PINNED_THROUGHOUT;
}

/* Streams keep kernels in order, but not the host's copies to and from the rings. So this waits in
 * the rare case that an operand's memory has an earlier result still to come. */
static void await_earlier_writes(const struct launch_builder *builder, const struct task *task,
                                 const struct operand *operand)
{
    struct launch_queue *queue = builder->planner->queue;
    if (pinning_of(builder, task, operand) == PINNED_IN_PART)
        queue_complete(queue, queue->launched, true);
    else
        queue_complete_overlapping(queue, operand->data, task->count * dtype_bytes(operand->dtype));
}

static struct staged_bytes prepare_operands(const struct launch_builder *builder,
                                            const struct task *task)
{
    struct staged_bytes staged = {0};
    for (uint32_t i = 0; i < task->source_count; i++) {
        const struct operand *source = &task->sources[i];
        if (!source->on_device)
            await_earlier_writes(builder, task, source);
        if (is_staged(builder, task, source))
            staged.up += dtype_bytes(source->dtype);
    }
    for (uint32_t i = 0; i < task->sink_count; i++) {
        const struct operand *sink = &task->sinks[i];
        if (is_staged(builder, task, sink))
            staged.down += dtype_bytes(sink->dtype);
        else if (!sink->on_device)
            await_earlier_writes(builder, task, sink);
    }
    return staged;
}

/* ---- Segments */

static uint64_t elements_in_ring(const struct staging_ring *ring, uint64_t overhead, uint64_t each)
{
    if (ring_room(ring) < overhead)
        return 0;
    return each > 0 ? (ring_room(ring) - overhead) / each : UINT64_MAX;
}

/* Returns how many of the `left` elements of a task the launch can still take. */
static uint64_t elements_that_fit(const struct launch_builder *builder, const struct task *task,
                                  struct staged_bytes staged, uint64_t left)
{
    if (builder->launch.segment_count == MAX_SEGMENTS)
        return 0;
    const struct launch_queue *queue = builder->planner->queue;
    uint64_t operands = (uint64_t)task->source_count + task->sink_count;
    uint64_t overhead = TABLE_BYTES + operands * OPERAND_OVERHEAD_BYTES;
    uint64_t most = (uint64_t)(MAX_TILES - builder->launch.tile_count) * TILE_ELEMENTS;
    most = least(most, elements_in_ring(&queue->up, overhead, staged.up));
    most = least(most, elements_in_ring(&queue->down, overhead, staged.down));
    if (most >= left)
        return left;
    return most - most % (builder->call->kernel == KERNEL_MEASURE ? CHUNK_ELEMENTS : CUT_ELEMENTS);
}

static bool starts_a_quad(const void *data, size_t element_bytes)
{
    return ((uintptr_t)data & (QUAD_ELEMENTS * element_bytes - 1)) == 0;
}

static void add_operands(struct launch_builder *builder, const struct task *task, uint64_t first,
                         struct segment *segment)
{
    struct launch_queue *queue = builder->planner->queue;
    uint32_t count = task->source_count + task->sink_count;
    void *operands;
    segment->operands = queue_reserve(queue, count * sizeof(struct gpu_operand), &operands);
    for (uint32_t i = 0; i < count; i++) {
        bool is_source = i < task->source_count;
        const struct operand *operand =
            is_source ? &task->sources[i] : &task->sinks[i - task->source_count];
        size_t element_bytes = dtype_bytes(operand->dtype);
        char *data = (char *)operand->data + first * element_bytes;
        if (is_staged(builder, task, operand))
            data = is_source ? queue_upload(queue, data, segment->count * element_bytes)
                             : queue_download(queue, data, segment->count * element_bytes);
        ((struct gpu_operand *)operands)[i] =
            (struct gpu_operand){data, operand->dtype, (uint32_t)element_bytes};
        segment->aligned &= starts_a_quad(data, element_bytes);
        if (!is_source)
            segment->sink_types |= (uint16_t)(1U << operand->dtype);
    }
}

static void add_combine_fields(struct launch_builder *builder, const struct task *task,
                               struct segment *segment)
{
    bool has_values = task->source_count > 0 && dtype_is_trainable(task->sources[0].dtype);
    segment->scaled = task_is_scaled(task) || task->source_weights;
    segment->scale = task_is_scaled(task) ? task->scale : 1;
    segment->headroom_bits = (uint8_t)task->headroom_bits;
    segment->opaque = !has_values && !segment->scaled;
    if (!has_values || !task->nonfinite)
        return;
    if (builder->flag != task->nonfinite) {
        builder->flag = task->nonfinite;
        builder->flag_on_gpu = queue_flag(builder->planner->queue, task->nonfinite);
    }
    segment->nonfinite = builder->flag_on_gpu;
}

static void add_update_fields(struct launch_builder *builder, const struct task *task,
                              uint64_t first, struct segment *segment)
{
    if (!builder->step || builder->step != task->step) {
        builder->step = task->step;
        builder->step_on_gpu =
            queue_upload(builder->planner->queue, task->step, sizeof *task->step);
    }
    segment->step = builder->step_on_gpu;
    segment->weights = task->weights + first;
    segment->aligned &= starts_a_quad(segment->weights, sizeof(float));
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++) {
        if (!(task->step->moments >> i & 1))
            continue;
        segment->moments[i] = task->moments[i] + first;
        segment->aligned &= starts_a_quad(segment->moments[i], sizeof(float));
    }
}

static void add_segment(struct launch_builder *builder, const struct task *task, uint64_t first,
                        uint64_t count)
{
    struct segment *segment = &builder->planner->segments[builder->launch.segment_count++];
    *segment = (struct segment){
        .first_tile = builder->launch.tile_count,
        .source_count = task->source_count,
        .sink_count = task->sink_count,
        .aligned = true,
        .count = count,
    };
    builder->launch.tile_count += (uint32_t)((count + TILE_ELEMENTS - 1) / TILE_ELEMENTS);
    add_operands(builder, task, first, segment);
    if (task->source_weights && task->source_count > 0)
        segment->source_weights = queue_upload(builder->planner->queue, task->source_weights,
                                               task->source_count * sizeof(float));
    if (builder->call->kernel == KERNEL_COMBINE)
        add_combine_fields(builder, task, segment);
    else if (builder->call->kernel == KERNEL_UPDATE)
        add_update_fields(builder, task, first, segment);
}

/* ---- Launches */

static void submit_launch(struct launch_builder *builder)
{
    struct planner *planner = builder->planner;
    const struct gpu_call *call = builder->call;
    struct kernel_launch launch = builder->launch;
    launch.segments = queue_upload(planner->queue, planner->segments,
                                   launch.segment_count * sizeof *launch.segments);
    launch.scale = call->scale;
    uint32_t blocks = launch.tile_count;
    if (call->kernel == KERNEL_MEASURE) {
        launch.norm_kind = call->norm_kind;
        launch.norm = queue_norm(planner->queue, call->norm, call->norm_kind);
        blocks = (uint32_t)least(blocks, MAX_MEASURE_BLOCKS);
    }
    queue_launch(planner->queue, call->kernel, blocks, launch);
    *builder = (struct launch_builder){.planner = planner, .call = call};
}

/* Adds a task, and submits the launch whenever it is full. Returns false if the GPU is broken. */
static bool add_task(struct launch_builder *builder, const struct task *task)
{
    struct launch_queue *queue = builder->planner->queue;
    struct staged_bytes staged = prepare_operands(builder, task);
    for (uint64_t first = 0; first < task->count;) {
        bool empty = builder->launch.segment_count == 0;
        if (empty && !queue_begin(queue))
            return false;
        uint64_t count = elements_that_fit(builder, task, staged, task->count - first);
        if (count > 0) {
            add_segment(builder, task, first, count);
            first += count;
        } else if (!empty) {
            submit_launch(builder);
        } else {
            gpu_break(queue->gpu, "planning a launch", "a task has too many operands");
            return false;
        }
    }
    return true;
}

/* ---- Merging tasks
 *
 * A core makes a task of each bucket, so a tensor comes as many tasks that lie end to end. As one
 * segment they cost the host one entry, and each of the kernel's blocks a shorter search. */

static bool operands_continue(const struct operand *operands, const struct operand *next,
                              uint32_t count, uint64_t elements)
{
    for (uint32_t i = 0; i < count; i++) {
        if (!operands[i].on_device || !next[i].on_device || operands[i].dtype != next[i].dtype ||
            (char *)operands[i].data + elements * dtype_bytes(next[i].dtype) != next[i].data)
            return false;
    }
    return true;
}

static bool have_same_source_weights(const struct task *task, const struct task *next)
{
    if (!task->source_weights || !next->source_weights)
        return task->source_weights == next->source_weights;
    for (uint32_t i = 0; i < task->source_count; i++) {
        if (float_bits(task->source_weights[i]) != float_bits(next->source_weights[i]))
            return false;
    }
    return true;
}

static bool state_continues(const struct task *task, const struct task *next)
{
    if (task->step != next->step || task->weights + task->count != next->weights)
        return false;
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++) {
        if (task->step->moments >> i & 1 && task->moments[i] + task->count != next->moments[i])
            return false;
    }
    return true;
}

/* Returns whether `next` does to the elements that follow those of `task` just what `task` does. */
static bool task_continues(enum kernel kernel, const struct task *task, const struct task *next)
{
    if (task->count == 0 || task->count % CHUNK_ELEMENTS != 0 || next->count == 0)
        return false;
    if (task->source_count != next->source_count || !have_same_source_weights(task, next) ||
        !operands_continue(task->sources, next->sources, task->source_count, task->count))
        return false;
    if (kernel == KERNEL_MEASURE)
        return true;
    if (task->sink_count != next->sink_count ||
        !operands_continue(task->sinks, next->sinks, task->sink_count, task->count))
        return false;
    if (kernel == KERNEL_UPDATE)
        return state_continues(task, next);
    return task->nonfinite == next->nonfinite && task->headroom_bits == next->headroom_bits &&
           float_bits(task->scale) == float_bits(next->scale);
}

void plan_call(struct planner *planner, const struct gpu_call *call)
{
    struct launch_builder builder = {.planner = planner, .call = call};
    for (size_t i = 0; i < call->task_count;) {
        struct task task = call->tasks[i++];
        while (i < call->task_count && task_continues(call->kernel, &task, &call->tasks[i]))
            task.count += call->tasks[i++].count;
        if (call->kernel == KERNEL_MEASURE)
            task.sink_count = 0;
        if (task.count > 0 && !add_task(&builder, &task))
            return;
    }
    if (builder.launch.segment_count > 0)
        submit_launch(&builder);
}

void plan_checksums(struct launch_queue *queue, const struct byte_range *ranges, size_t count,
                    uint64_t *checksums)
{
    for (size_t first = 0; first < count; first += MAX_LAUNCH_RANGES) {
        if (!queue_begin(queue))
            return;
        struct range_list list = {.count = (uint32_t)least(count - first, MAX_LAUNCH_RANGES)};
        void *table;
        list.ranges = queue_reserve(queue, list.count * sizeof *list.ranges, &table);
        for (uint32_t i = 0; i < list.count; i++) {
            struct byte_range range = ranges[first + i];
            ((struct tiled_range *)table)[i] =
                (struct tiled_range){range.data, range.bytes, list.tile_count};
            list.tile_count += (range.bytes + RANGE_TILE_BYTES - 1) / RANGE_TILE_BYTES;
        }
        list.checksums = queue_sums(queue, checksums + first, list.count);
        /* A grid needs one block even if every range is empty. */
        uint32_t blocks = (uint32_t)least(list.tile_count / BLOCK_WARPS + 1, MAX_TILES);
        queue_launch(queue, KERNEL_CHECKSUM, blocks, (struct kernel_launch){.list = list});
    }
}
