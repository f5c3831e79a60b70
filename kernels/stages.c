/* Queues the stages of a whole-tensor update, as far as a slice has room for them. */
#include "kernels/stages.h"

#include "common/base/integers.h"

enum {
    /* A reduction adds at most this many terms into each sum, so that a GPU has many sums to work
     * on at once. A longer sum takes several reductions. These two numbers fix the order of the
     * additions, so changing them changes the last bits of results. */
    MAX_TERMS = 64,
    PARTIAL_SUM_MULTIPLE = 16,

    /* Queueing a stage takes some time however small it is, so a slice holds at most this many. */
    MAX_SLICE_STAGES = 256,
    /* Starting a row of a grid, or a group of a reduction, costs as much as this many elements. */
    ROW_ELEMENTS = 8,
};

/* Offsets count from the workspace's first aligned address. */
static void *workspace_at(const struct stages *stages, uint64_t offset)
{
    char *workspace = stages->update->workspace;
    if (!workspace)
        return NULL;
    return workspace + -(uintptr_t)workspace % MATRIX_ALIGNMENT + offset;
}

void *stages_reuse_gradient(const struct stages *stages)
{
    return workspace_at(stages, 0);
}

void *stages_take(struct stages *stages, uint64_t count, uint64_t element_bytes)
{
    uint64_t offset = round_up(stages->workspace_bytes, MATRIX_ALIGNMENT);
    stages->workspace_bytes = offset + count * element_bytes;
    return workspace_at(stages, offset);
}

/* Counts a stage, and returns whether some of it is to be queued now. */
static bool list_stage(struct stages *stages)
{
    const struct tensor_update *update = stages->update;
    uint64_t number = stages->listed++;
    if (!stages->queued_elements || number != update->stage)
        return false;
    return *stages->queued_elements < update->device->slice_elements;
}

static void finish_stage(struct stages *stages)
{
    struct tensor_update *update = stages->update;
    update->stage++;
    update->position = 0;
    *stages->queued_elements += update->device->slice_elements / MAX_SLICE_STAGES;
}

/* Moves the update past as many of a stage's `count` items as fit the slice, each of which costs
 * `item_elements`. Returns the end of those items. */
static uint64_t take_items(struct stages *stages, uint64_t count, uint64_t item_elements)
{
    struct tensor_update *update = stages->update;
    uint64_t room = update->device->slice_elements - *stages->queued_elements;
    uint64_t end = least(update->position + divide_up(room, item_elements), count);
    *stages->queued_elements += (end - update->position) * item_elements;
    update->position = end;
    if (end == count)
        finish_stage(stages);
    return end;
}

void stages_elementwise_bytes(struct stages *stages, enum elementwise_kind kind,
                              const void *arguments, size_t bytes, uint64_t rows, uint64_t columns)
{
    if (!list_stage(stages))
        return;
    struct elementwise stage = {.kind = kind, .columns = columns};
    memcpy(stage.arguments, arguments, bytes);
    struct device *device = stages->update->device;
    uint64_t begin = stages->update->position;
    uint64_t end = take_items(stages, rows * columns, 1 + ROW_ELEMENTS / columns);
    device->ops->elementwise(device, &stage, begin, end);
}

static void reduce(struct stages *stages, const struct reduction *stage, uint64_t groups)
{
    if (!list_stage(stages))
        return;
    struct device *device = stages->update->device;
    uint64_t begin = stages->update->position;
    uint64_t sum_elements = divide_up(stage->length + ROW_ELEMENTS, stage->lanes);
    uint64_t end = take_items(stages, groups * stage->lanes, sum_elements);
    device->ops->reduce(device, stage, begin, end);
}

const double *stages_sum(struct stages *stages, enum reduction_terms terms, const float *elements,
                         uint64_t outer, uint64_t length, uint64_t inner)
{
    struct reduction stage = {.terms = terms, .elements = elements};
    do {
        uint64_t parts = divide_up(length, MAX_TERMS);
        if (parts > 1)
            parts = round_up(parts, PARTIAL_SUM_MULTIPLE);
        stage.length = length * inner;
        stage.lanes = parts * inner;
        stage.sums = stages_take(stages, outer * stage.lanes, sizeof(double));
        reduce(stages, &stage, outer);
        stage.terms = REDUCE_DOUBLES;
        stage.elements = stage.sums;
        length = parts;
    } while (length > 1);
    return stage.sums;
}

void stages_multiply(struct stages *stages, struct matrix_product product)
{
    if (!list_stage(stages))
        return;
    struct tensor_update *update = stages->update;
    struct device *device = update->device;
    while (*stages->queued_elements < device->slice_elements) {
        if (device->ops->multiply(device, &product, &update->position, stages->queued_elements)) {
            finish_stage(stages);
            return;
        }
    }
}
