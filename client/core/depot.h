/* What a trainer's routes and its team work on: the model's shares, the caller's memory, and the
 * push or the collection in hand. */
#pragma once

#include "client/core/recipe.h"
#include "common/handover.h"
#include "kernels/batch.h"
#include "kernels/region.h"

struct depot {
    const struct model *model;
    struct wire_dtypes dtypes;
    struct batch *batch;
    struct share *shares; /* by shard */
    uint32_t shard_count;

    /* NULL to use gRPC only. Otherwise as handover_send(). */
    handover_function *hand_over;
    struct region *regions[2]; /* in host memory and on the device; made when first needed */

    /* The caller's memory, by tensor. The network holds `loan` while it refers to any. */
    void **weights;
    const void **gradients;
    void **means; /* where a reduce's answer goes; NULL while weights are collected */
    void *stream;
    struct loan *loan;

    struct stamp stamp;
    const uint8_t *present; /* NULL for all */
    const uint8_t *written; /* the tensors that a collection writes */
    bool assign;
    struct team *team;             /* if the parameters go through it */
    const struct recipe *forecast; /* if the push asks for early weights */
    uint32_t fusion_bytes;
};

static inline bool depot_is_buffer(const struct depot *depot, const struct piece *piece)
{
    return depot->model->tensors[piece->tensor]->buffer;
}

/* A piece of the caller's weights or gradient, which `tensor` points to. */
static inline struct operand depot_piece(const struct depot *depot, const struct piece *piece,
                                         const void *tensor)
{
    enum dtype dtype = (enum dtype)depot->model->tensors[piece->tensor]->dtype;
    return operand_at((struct operand){(void *)tensor, dtype, true}, piece->first);
}
