#include "client/core/optimizer_copy.h"

#include <stdlib.h>

#include "common/base/text.h"

enum {
    ALIGNMENT_BYTES = 64
};

static uint64_t slot_bytes(const Wire__Tensor *tensor)
{
    uint64_t bytes = tensor->elements * dtype_bytes((enum dtype)tensor->dtype);
    return (bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
}

static void free_copy(struct shm *memory)
{
    struct optimizer_copy *copy = (struct optimizer_copy *)memory;
    free(memory->base);
    message_free(copy->state);
    free(copy);
}

struct optimizer_copy *optimizer_copy_new(const Wire__OptimizerState *state, struct status *status)
{
    struct optimizer_copy *copy =
        calloc(1, sizeof *copy + state->n_tensors * sizeof *copy->tensors);
    if (!copy) {
        status_set_memory(status);
        return NULL;
    }
    uint64_t bytes = ALIGNMENT_BYTES; /* so that even an empty tensor has an address */
    for (size_t i = 0; i < state->n_tensors; i++)
        bytes += slot_bytes(state->tensors[i]);
    copy->memory.free = free_copy;
    copy->memory.base = aligned_alloc(ALIGNMENT_BYTES, bytes);
    copy->state = message_clone(&state->base);
    if (!copy->memory.base || !copy->state) {
        free_copy(&copy->memory);
        status_set(status, CODE_EXHAUSTED,
                   "there is no memory for the job's optimizer state, of %s; free some",
                   text_bytes(bytes).text);
        return NULL;
    }

    char *data = copy->memory.base;
    for (; copy->count < state->n_tensors; copy->count++) {
        const Wire__Tensor *tensor = message_optimizer_state(copy->state)->tensors[copy->count];
        copy->tensors[copy->count] = (struct state_tensor){.name = tensor->name,
                                                           .shape = tensor->shape,
                                                           .dimensions = tensor->n_shape,
                                                           .dtype = (enum dtype)tensor->dtype,
                                                           .data = data};
        data += slot_bytes(tensor);
    }
    return copy;
}
