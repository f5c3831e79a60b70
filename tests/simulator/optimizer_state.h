/* The simulated state of an optimizer that runs in the trainers. Its tensors' number, types, sizes
 * and bytes all follow from a nonce, so it changes its shape with every step.
 *
 * A state is recognised by its *digest*, which is a sum over its descriptions and its bytes. So a
 * reader adds each piece as it comes, in any order. A state with no tensors has the digest 0. */
#pragma once

#include "client/core/state_tensor.h"
#include "common/model/span_iter.h"

enum {
    MAX_STATE_TENSORS = 3,
    MAX_STATE_ELEMENTS = 2100, /* three chunks, which three shards may share */
};

struct sim_optimizer_state {
    size_t count;
    struct state_tensor tensors[MAX_STATE_TENSORS];
    uint64_t elements[MAX_STATE_TENSORS];
    uint64_t words[MAX_STATE_TENSORS][MAX_STATE_ELEMENTS];
};

/* Makes the state of a nonce. That of the nonce 0 has no tensors. */
void sim_optimizer_state_make(struct sim_optimizer_state *state, uint64_t nonce);

/* Returns how a record describes one of the state's tensors. The result points into the state. */
Wire__Tensor sim_optimizer_state_describe(const struct sim_optimizer_state *state, size_t index);

uint64_t digest_of_nonce(uint64_t nonce);
uint64_t digest_of_list(const struct state_tensor *tensors, size_t count);

/* These return the terms of a tensor's description, and of some of its bytes. */
uint64_t digest_of_description(const Wire__Tensor *tensor);
uint64_t digest_of_payload(const char *name, uint64_t first_byte, const struct payload *payload);
