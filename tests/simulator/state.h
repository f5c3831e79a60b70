/* The simulated model, and one state of it. Every value that enters a job is a function of a
 * nonce, which is drawn afresh for each gradient and for each state that is loaded. */
#pragma once

#include "client/core/optimizer_spec.h"
#include "client/core/state_buffers.h"
#include "tests/simulator/optimizer_state.h"
#include "tests/simulator/world.h"

#define MOMENT "momentum_buffer"

/* In place of the index of one of the reference's states. */
#define NO_STATE SIZE_MAX

enum {
    TENSORS = 6,
    RARE = 3,   /* the index of the last trained tensor, which often has no gradient */
    FROZEN = 4, /* of a frozen tensor, whose gradient only a reduce reads */
    BUFFER = 5, /* of a buffer */
    ARRAYS = 2, /* a tensor's array 0 is its weights, and array 1 is its moment */
    MAX_ELEMENTS = 2904,
};

/* A set of tensors has one bit for each. */
enum {
    TRAINED_TENSORS = (1 << FROZEN) - 1,
    ALL_TENSORS = (1 << TENSORS) - 1,
};

struct model_state {
    uint64_t step;
    uint64_t steps[TENSORS];
    uint8_t arrays[TENSORS];  /* a bit for each array that the tensor has */
    uint64_t optimizer_nonce; /* known only in a state that was made, and not read */
    uint64_t optimizer_digest;
    bool optimizer_unread; /* the state was read by a call that leaves the optimizer state out */
    uint64_t samples;      /* that have gone into its steps, as in samples.h */
    float values[ARRAYS * MAX_ELEMENTS];
};

/* The lists of pointers into a state that the library's calls take. */
struct state_view {
    void *lists[ARRAYS][TENSORS];
    struct state_buffers state_buffers;
};

extern const char *const TENSOR_NAMES[TENSORS];

/* These two describe the model of the current scenario. */
size_t tensor_elements(size_t tensor);
bool model_declare(struct optimizer_spec *spec, struct status *status);

/* Returns the name of a tensor's rule. */
const char *tensor_rule_name(size_t tensor);

/* Sets the learning rate of every group. */
bool model_set_rate(struct optimizer_spec *spec, double rate, struct status *status);

float *state_array(const struct model_state *state, size_t tensor, size_t array);
void state_clear(struct model_state *state);
void state_copy(struct model_state *to, const struct model_state *from);

/* Points `view` at the arrays that the state has or, with `all`, at every array. */
void state_view(struct model_state *state, bool all, struct state_view *view);

/* Compares the weights of a set of tensors, and nothing else. */
bool state_same_values(const struct model_state *a, const struct model_state *b, unsigned tensors);

/* Returns the set of tensors whose weights the state has. */
unsigned state_assigned(const struct model_state *state);

/* Both compare the step too, and leave out the arrays that neither has. */
bool state_same_weights(const struct model_state *a, const struct model_state *b);
bool state_same(const struct model_state *a, const struct model_state *b);

/* Returns a fresh nonce. A state that is made from it has this step count. */
uint64_t nonce_draw(uint64_t step);

/* As nonce_draw(), for a state to load, which may bring a cursor of its own. */
uint64_t nonce_draw_state(uint64_t step, bool with_cursor);
bool nonce_has_cursor(uint64_t nonce);

/* Fills one array with the nonce's values, which are small integers. */
void nonce_fill(uint64_t nonce, size_t tensor, size_t array, float *values);

/* Gives a set of tensors the weights of this nonce. */
void nonce_assign(uint64_t nonce, unsigned tensors, struct model_state *state);

/* Gives a state the optimizer state of this nonce, if the scenario has any. */
void nonce_assign_optimizer(uint64_t nonce, struct model_state *state);

/* Makes a whole state to load. Its first tensor's count of steps is the nonce, which lets the
 * reference tell from the lead's Load which state that is. */
void nonce_state(uint64_t nonce, struct model_state *state);
