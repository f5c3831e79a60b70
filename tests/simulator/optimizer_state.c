#include "tests/simulator/optimizer_state.h"

#include "tests/simulator/world.h"

void sim_optimizer_state_make(struct sim_optimizer_state *state, uint64_t nonce)
{
    static const char *const names[] = {"a", "b", "c", "d"};
    static const enum dtype dtypes[] = {DTYPE_U8, DTYPE_F16, DTYPE_F32, DTYPE_I64};
    state->count = mix(nonce) % (MAX_STATE_TENSORS + 1);
    for (size_t i = 0; i < state->count; i++) {
        uint64_t bits = mix(nonce + i + 1);
        enum dtype dtype = dtypes[bits % 4];
        state->elements[i] = (bits >> 8) % (world.scenario.large_model ? MAX_STATE_ELEMENTS : 6);
        state->tensors[i] = (struct state_tensor){.name = names[(nonce / 4096 + i) % 4],
                                                  .shape = &state->elements[i],
                                                  .dimensions = 1,
                                                  .dtype = dtype,
                                                  .data = state->words[i]};
        for (size_t k = 0; 8 * k < state->elements[i] * dtype_bytes(dtype); k++)
            state->words[i][k] = mix(bits + k);
    }
}

static Wire__Tensor describe(const struct state_tensor *given)
{
    Wire__Tensor tensor = WIRE__TENSOR__INIT;
    tensor.name = given->name;
    tensor.dtype = (Wire__Dtype)given->dtype;
    tensor.shape = (uint64_t *)given->shape;
    tensor.n_shape = 1;
    tensor.elements = given->shape[0];
    tensor.buffer = tensor.optimizer = true;
    return tensor;
}

Wire__Tensor sim_optimizer_state_describe(const struct sim_optimizer_state *state, size_t index)
{
    return describe(&state->tensors[index]);
}

uint64_t digest_of_description(const Wire__Tensor *tensor)
{
    return mix(mix((uint64_t)tensor->name[0] << 8 | tensor->dtype) + tensor->elements);
}

uint64_t digest_of_payload(const char *name, uint64_t first_byte, const struct payload *payload)
{
    uint64_t digest = 0;
    uint64_t position = (uint64_t)name[0] << 32 | first_byte;
    for (const struct iovec *part = payload->parts; part < payload->parts + payload->count; part++)
        for (size_t i = 0; i < part->iov_len; i++)
            digest += mix(position++ << 8 | ((const uint8_t *)part->iov_base)[i]);
    return digest;
}

uint64_t digest_of_list(const struct state_tensor *tensors, size_t count)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < count; i++) {
        Wire__Tensor tensor = describe(&tensors[i]);
        struct iovec part = {tensors[i].data,
                             tensor.elements * dtype_bytes((enum dtype)tensor.dtype)};
        digest +=
            digest_of_description(&tensor) +
            digest_of_payload(tensor.name, 0, &(struct payload){&part, 1, part.iov_len, NULL});
    }
    return digest;
}

uint64_t digest_of_nonce(uint64_t nonce)
{
    static struct sim_optimizer_state state;
    sim_optimizer_state_make(&state, nonce);
    return digest_of_list(state.tensors, state.count);
}
