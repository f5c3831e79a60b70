/* What a trainer's routes and its team work on: the model's shares, the caller's memory, and the
 * push or the collection in hand. */
#pragma once

#include "client/core/optimizer_spec.h"
#include "common/model/payload_io.h"
#include "common/model/region.h"
#include "common/shm/fd_passing.h"

struct exchange {
    const struct model *model;
    struct wire_dtypes dtypes;
    struct batch *batch;
    struct shard_layout *layouts; /* by shard */
    uint32_t shard_count;

    /* NULL to use gRPC only. Otherwise as fd_passing_send(). */
    fd_passing_function *pass_fd;
    struct region *regions[2]; /* in host memory and on the device; made when first needed */

    /* The caller's memory, by tensor. The network holds `refcount` while it refers to any. */
    void **weights;
    const void **gradients;
    void **means; /* where a reduce's answer goes; NULL while weights are collected */
    void *stream;
    struct refcount *refcount;

    struct round_id round_id;
    const uint8_t *present; /* NULL for all */
    const uint8_t *written; /* the tensors that a collection writes */
    bool assign;
    struct team *team;                          /* if the parameters go through it */
    const struct optimizer_spec *expected_plan; /* if the push asks for early weights */
    uint32_t fusion_bytes;
};

static inline bool exchange_is_buffer(const struct exchange *exchange,
                                      const struct tensor_range *range)
{
    return exchange->model->tensors[range->tensor]->buffer;
}

/* A piece of the caller's weights or gradient, which `tensor` points to. */
static inline struct operand exchange_range(const struct exchange *exchange,
                                            const struct tensor_range *range, const void *tensor)
{
    enum dtype dtype = (enum dtype)exchange->model->tensors[range->tensor]->dtype;
    return operand_at((struct operand){(void *)tensor, dtype, true}, range->first);
}
