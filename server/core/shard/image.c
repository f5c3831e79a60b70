#include "server/core/shard/image.h"

#include <stdlib.h>

enum {
    ALIGNMENT_BYTES = 64
};

static void destroy(struct loan *loan)
{
    struct image *image = (struct image *)loan;
    if (image->memory)
        image->release(NULL, image->memory, image->bytes);
    budget_refund(image->budget, image->bytes);
    free(image);
}

/* Places the arrays in `memory`, if that is not NULL, and returns how much they take. */
static uint64_t lay_out(struct image *image, char *memory, const struct store *store,
                        const uint8_t *arrays)
{
    uint64_t used = 0;
    for (uint32_t tensor = 0; tensor < store->model.count; tensor++) {
        for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++) {
            struct operand original = store_array(store, tensor, array);
            bool has = original.data && arrays[tensor] >> array & 1;
            uint64_t bytes = has ? store->slots[tensor].elements * dtype_bytes(original.dtype) : 0;
            image->arrays[tensor][array] = has && memory ? memory + used : NULL;
            used += (bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
        }
    }
    return used;
}

bool image_reuse(struct image *image, const struct store *store, const uint8_t *arrays)
{
    return lay_out(image, NULL, store, arrays) <= image->bytes &&
           lay_out(image, image->memory, store, arrays) > 0;
}

static bool fail_short(struct status *status)
{
    return fail(
        status, status->code,
        "there is no room for a second copy of the job's state: %s; add shards, or give them "
        "more host memory",
        status->message);
}

bool image_back_slice(struct image *image, struct device *host, struct status *status)
{
    return host->ops->back(host, image->memory, image->bytes, &image->backed_bytes, status) ||
           fail_short(status);
}

struct image *image_new(const struct store *store, const uint8_t *arrays, struct device *host,
                        struct status *status)
{
    struct image *image = calloc(1, sizeof *image + store->model.count * sizeof *image->arrays);
    if (!image) {
        status_set_memory(status);
        return NULL;
    }
    atomic_init(&image->loan.holders, 1);
    image->loan.release = destroy;
    image->release = host->ops->release;
    image->budget = store->budget;
    image->bytes = lay_out(image, NULL, store, arrays);
    if (image->bytes == 0)
        return image;
    image->memory = store_allocate(store, host, image->bytes, &image->backed_bytes, status);
    if (!image->memory) {
        fail_short(status);
        free(image);
        return NULL;
    }
    lay_out(image, image->memory, store, arrays);
    return image;
}

void image_drop(struct image *image)
{
    if (image)
        loan_drop(&image->loan);
}

struct operand image_span(const struct image *image, const struct store *store,
                          const struct span *span)
{
    struct operand start = store_array(store, span->tensor, span->array);
    if (image && start.data)
        start = (struct operand){image->arrays[span->tensor][span->array], start.dtype, false};
    return start.data ? operand_at(start, span->position) : start;
}

static void add_span(const struct copying *copying, struct batch *batch, uint64_t count)
{
    struct operand original = image_span(NULL, copying->store, &copying->walk.next);
    struct operand copy = {0};
    if (copying->image)
        copy = image_span(copying->image, copying->store, &copying->walk.next);
    if (!original.data)
        return;
    batch_add(batch, count);
    if (copy.data)
        batch_source(batch, copying->inward ? copy : original);
    batch_sink(batch, copying->inward ? original : copy);
}

bool copying_advance(struct copying *copying, struct batch *batch, struct status *status)
{
    struct device *device = batch->device;
    enum device_progress progress = device->ops->progress(device, copying->mark, false, status);
    if (progress != DEVICE_REACHED)
        return progress == DEVICE_WORKING;
    if (walk_is_over(&copying->walk)) {
        *copying = (struct copying){0};
        return true;
    }
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    while (!walk_is_over(&copying->walk) && !batch_is_ample(batch)) {
        uint64_t count = walk_portion(&copying->walk);
        add_span(copying, batch, count);
        walk_advance(&copying->walk, count);
    }
    copying->mark = batch_end(batch);
    return true;
}

void copying_stop(struct copying *copying)
{
    struct status ignored;
    if (copying_is_busy(copying))
        device_wait(copying->store->device, copying->mark, &ignored);
    *copying = (struct copying){0};
}
