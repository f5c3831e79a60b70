#include "tests/simulator/state.h"

#include <string.h>

enum {
    STEP_BITS = 12,
    CURSOR_BIT = STEP_BITS + 1,
    MUON_GROUP = 1,
    TRAINER_GROUP = 2,
};

const char *const TENSOR_NAMES[TENSORS] = {"first", "second", "third", "rare", "frozen", "buffer"};

/* Where each tensor starts, in a small model and in a large one. */
static const size_t STARTS[2][TENSORS + 1] = {{0, 5, 12, 18, 19, 23, 26},
                                              {0, 1100, 1800, 2400, 2401, 2901, MAX_ELEMENTS}};

static size_t start_of(size_t tensor)
{
    return STARTS[world.scenario.large_model][tensor];
}

size_t tensor_elements(size_t tensor)
{
    return start_of(tensor + 1) - start_of(tensor);
}

const char *tensor_rule_name(size_t tensor)
{
    if (world.scenario.trainer_tensors >> tensor & 1)
        return "trainer";
    return world.scenario.whole_tensors >> tensor & 1 ? "muon" : "sgd";
}

/* With no steps of its iteration, Muon moves along its normalized momentum. Each element then
 * depends on the whole tensor, but on no matrix product, whose last bits only a BLAS knows. */
static bool declare_muon(struct optimizer_spec *spec, struct status *status)
{
    static const struct {
        const char *name;
        double value;
    } options[] = {{"momentum", 0.5}, {"nesterov", 0}, {"weight_decay", 0}, {"ns_steps", 0}};
    if (!optimizer_spec_set_rule(spec, MUON_GROUP, "muon", status))
        return false;
    for (size_t i = 0; i < sizeof options / sizeof *options; i++)
        if (!optimizer_spec_set_option(spec, MUON_GROUP, options[i].name, options[i].value, status))
            return false;
    return true;
}

bool model_declare(struct optimizer_spec *spec, struct status *status)
{
    *spec = (struct optimizer_spec){.rule = rule_find("sgd", status)};
    for (size_t i = 0; i < TENSORS; i++) {
        uint64_t shape[] = {1, tensor_elements(i)};
        Wire__Tensor tensor = WIRE__TENSOR__INIT;
        tensor.name = TENSOR_NAMES[i];
        tensor.dtype = WIRE__DTYPE__DTYPE_FLOAT32;
        tensor.shape = shape;
        tensor.n_shape = 2;
        tensor.buffer = i == BUFFER;
        int32_t group = world.scenario.whole_tensors >> i & 1 ? MUON_GROUP : 0;
        if (world.scenario.trainer_tensors >> i & 1)
            group = TRAINER_GROUP;
        if (!optimizer_spec_add_tensor(spec, &tensor, i < FROZEN ? group : GROUP_NONE, status))
            return false;
    }
    if (world.scenario.trainer_tensors &&
        !optimizer_spec_set_rule(spec, TRAINER_GROUP, "trainer", status))
        return false;
    if (world.scenario.whole_tensors && !declare_muon(spec, status))
        return false;
    return optimizer_spec_set_option(spec, 0, "momentum", world.scenario.momentum ? 0.5 : 0,
                                     status);
}

bool model_set_rate(struct optimizer_spec *spec, double rate, struct status *status)
{
    if (!optimizer_spec_set_option(spec, 0, "lr", rate, status))
        return false;
    return !world.scenario.whole_tensors ||
           optimizer_spec_set_option(spec, MUON_GROUP, "lr", rate, status);
}

float *state_array(const struct model_state *state, size_t tensor, size_t array)
{
    return (float *)state->values + array * start_of(TENSORS) + start_of(tensor);
}

static size_t state_bytes(void)
{
    return offsetof(struct model_state, values) + ARRAYS * start_of(TENSORS) * sizeof(float);
}

void state_clear(struct model_state *state)
{
    memset(state, 0, state_bytes());
}

void state_copy(struct model_state *to, const struct model_state *from)
{
    memcpy(to, from, state_bytes());
}

void state_view(struct model_state *state, bool all, struct state_view *view)
{
    for (size_t array = 0; array < ARRAYS; array++)
        for (size_t i = 0; i < TENSORS; i++)
            view->lists[array][i] =
                all || state->arrays[i] >> array & 1 ? state_array(state, i, array) : NULL;
    view->state_buffers =
        (struct state_buffers){&state->step, state->steps, view->lists[0], .moment_count = 1,
                               .moments = {{MOMENT, view->lists[1]}}};
}

static bool same_bits(const void *a, const void *b, size_t elements)
{
    return memcmp(a, b, elements * sizeof(float)) == 0;
}

bool state_same_values(const struct model_state *a, const struct model_state *b, unsigned tensors)
{
    for (size_t i = 0; i < TENSORS; i++)
        if (tensors >> i & 1 &&
            !same_bits(state_array(a, i, 0), state_array(b, i, 0), tensor_elements(i)))
            return false;
    return true;
}

unsigned state_assigned(const struct model_state *state)
{
    unsigned tensors = 0;
    for (size_t i = 0; i < TENSORS; i++)
        tensors |= state->arrays[i] & ARRAYS_WEIGHTS ? 1U << i : 0;
    return tensors;
}

bool state_same_weights(const struct model_state *a, const struct model_state *b)
{
    return a->step == b->step && state_assigned(a) == state_assigned(b) &&
           state_same_values(a, b, state_assigned(a));
}

bool state_same(const struct model_state *a, const struct model_state *b)
{
    bool same = state_same_weights(a, b) && (a->optimizer_unread || b->optimizer_unread ||
                                             a->optimizer_digest == b->optimizer_digest);
    same &= a->samples == b->samples;
    for (size_t i = 0; same && i < TENSORS; i++)
        same = a->steps[i] == b->steps[i] && a->arrays[i] == b->arrays[i] &&
               (!(a->arrays[i] & ARRAYS_MOMENTS) ||
                same_bits(state_array(a, i, 1), state_array(b, i, 1), tensor_elements(i)));
    return same;
}

uint64_t nonce_draw(uint64_t step)
{
    return (draw_word() >> 24 | 1) << STEP_BITS | step;
}

uint64_t nonce_draw_state(uint64_t step, bool with_cursor)
{
    uint64_t bit = UINT64_C(1) << CURSOR_BIT;
    return with_cursor ? nonce_draw(step) | bit : nonce_draw(step) & ~bit;
}

bool nonce_has_cursor(uint64_t nonce)
{
    return world.scenario.data_length > 0 && nonce >> CURSOR_BIT & 1;
}

void nonce_fill(uint64_t nonce, size_t tensor, size_t array, float *values)
{
    uint64_t bits = 0;
    for (size_t i = 0, count = tensor_elements(tensor); i < count; i++, bits >>= 4) {
        if (i % 16 == 0)
            bits = mix(nonce + (((i * TENSORS + tensor) * ARRAYS + array) << 48));
        values[i] = (float)(2 * (int)(bits & 15) - 15);
    }
}

void nonce_assign(uint64_t nonce, unsigned tensors, struct model_state *state)
{
    for (size_t i = 0; i < TENSORS; i++) {
        if (!(tensors >> i & 1))
            continue;
        nonce_fill(nonce, i, 0, state_array(state, i, 0));
        state->arrays[i] |= ARRAYS_WEIGHTS;
    }
}

void nonce_assign_optimizer(uint64_t nonce, struct model_state *state)
{
    state->optimizer_nonce = world.scenario.optimizer_state ? nonce : 0;
    state->optimizer_digest = digest_of_nonce(state->optimizer_nonce);
}

void nonce_state(uint64_t nonce, struct model_state *state)
{
    state_clear(state);
    state->step = nonce & ((1U << STEP_BITS) - 1);
    state->steps[0] = nonce;
    /* A restore clears the count of steps of a tensor that Muon steps, if that has no moment. */
    uint64_t with_moments = mix(nonce) | (world.scenario.whole_tensors & 1);
    with_moments &= ~(uint64_t)world.scenario.trainer_tensors;
    nonce_assign_optimizer(nonce, state);
    for (size_t i = 0; i < TENSORS; i++) {
        state->arrays[i] = i < FROZEN && with_moments >> i & 1 ? 3 : 1;
        for (size_t array = 0; array < ARRAYS; array++)
            if (state->arrays[i] >> array & 1)
                nonce_fill(nonce, i, array, state_array(state, i, array));
    }
}
