/* The simulated model, and one state of it. Every value that enters a job is a function of a
 * nonce, which is drawn afresh for each gradient and for each state that is offered. */
#pragma once

#include "client/core/optimizer_spec.h"
#include "client/core/state_buffers.h"
#include "tests/simulator/world.h"

#define MOMENT "momentum_buffer"

enum {
    TENSORS = 6,
    RARE = 3,   /* the last trained tensor, which often has no gradient */
    FROZEN = 4, /* only a reduce reads its gradient */
    BUFFER = 5,
    ARRAYS = 2,
    MAX_ELEMENTS = 2904,
};

/* Sets of tensors have a bit for each. */
enum {
    TRAINED_TENSORS = (1 << FROZEN) - 1,
    ALL_TENSORS = (1 << TENSORS) - 1,
};

struct state {
    uint64_t step;
    uint64_t steps[TENSORS];
    uint8_t arrays[TENSORS];
    float values[ARRAYS * MAX_ELEMENTS];
};

/* Lists that point into a state. */
struct view {
    void *lists[ARRAYS][TENSORS];
    struct state_buffers state_buffers;
};

extern const char *const TENSOR_NAMES[TENSORS];

/* Of the world's setting. */
size_t tensor_elements(size_t tensor);
bool model_declare(struct optimizer_spec *spec, struct status *status);

float *state_array(const struct state *state, size_t tensor, size_t array);
void state_clear(struct state *state);
void state_copy(struct state *to, const struct state *from);

/* With `all`, of every array; otherwise of those that it has. */
void state_view(struct state *state, bool all, struct view *view);

/* Compares the weights of a set of tensors, and nothing else. */
bool state_same_values(const struct state *a, const struct state *b, unsigned tensors);

/* The set of tensors whose weights it has. */
unsigned state_assigned(const struct state *state);

/* Both compare the step too, and leave out the arrays that neither has. */
bool state_same_weights(const struct state *a, const struct state *b);
bool state_same(const struct state *a, const struct state *b);

/* A nonce that has not been used, and that says which step a state made from it has. */
uint64_t nonce_draw(uint64_t step);

/* Small integers. */
void nonce_fill(uint64_t nonce, size_t tensor, size_t array, float *values);

/* Gives a set of tensors the weights of this nonce. */
void nonce_assign(uint64_t nonce, unsigned tensors, struct state *state);

/* A whole state to load. Its first tensor's count of steps is the nonce. */
void nonce_state(uint64_t nonce, struct state *state);
