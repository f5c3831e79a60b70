#include "common/model/optimizer_state.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/limits.h"
#include "common/model/map.h"

/* Checks the state's tensors as if they were added to `whole`, which borrows them and has room for
 * them. That keeps their names apart from the model's, and a record of both within its limits. */
static bool check_after_model(struct model *whole, const Wire__OptimizerState *state,
                              struct status *status)
{
    for (size_t i = 0; i < state->n_tensors; i++) {
        Wire__Tensor *tensor = state->tensors[i];
        uint64_t elements;
        if (!model_check_next(whole, tensor, &elements, status))
            return false;
        if (!tensor->optimizer || tensor->elements != elements)
            return fail(status, CODE_INVALID,
                        "tensor '%s' must be marked `optimizer`, and count its shape's elements",
                        tensor->name);
        whole->tensors[whole->count++] = tensor;
        whole->elements += elements;
    }
    return model_check(whole, status);
}

bool optimizer_state_check(const Wire__OptimizerState *state, const struct model *model,
                           struct status *status)
{
    if (!state || state->n_tensors == 0)
        return true;
    struct model whole = *model;
    whole.tensors = calloc(model->count + state->n_tensors, sizeof(void *));
    if (!whole.tensors)
        return fail_memory(status);
    memcpy(whole.tensors, model->tensors, model->count * sizeof(void *));
    bool ok = check_after_model(&whole, state, status);
    free(whole.tensors);
    if (!ok)
        return fail(status, status->code, "with the optimizer state, %s", status->message);
    return true;
}

/* ---- How a state is divided among the shards */

static Wire__Map *make_map(const Wire__OptimizerState *state, uint32_t shards)
{
    static const uint8_t no_tensors[MAX_TENSORS / 8];
    struct model model = {.tensors = state->tensors, .count = state->n_tensors};
    return map_make(&model, no_tensors, NULL, shards);
}

bool optimizer_layout_make(struct optimizer_layout *layout, const Wire__OptimizerState *state,
                           uint32_t shards, struct status *status)
{
    *layout =
        (struct optimizer_layout){state, make_map(state, shards), malloc(state->n_tensors + 1)};
    if (!layout->map || !layout->arrays)
        return fail_memory(status);
    memset(layout->arrays, ARRAYS_WEIGHTS, state->n_tensors);
    return true;
}

void optimizer_layout_free(struct optimizer_layout *layout)
{
    free(layout->map);
    free(layout->arrays);
    *layout = (struct optimizer_layout){0};
}

struct span_iter optimizer_layout_iter(const struct optimizer_layout *layout, uint32_t shard)
{
    return (struct span_iter){.tensors = layout->state->tensors,
                              .tensor_count = layout->state->n_tensors,
                              .arrays = layout->arrays,
                              .map = layout->map,
                              .one_shard = true,
                              .shard = shard};
}

/* ---- Records */

size_t record_model_count(const Wire__Record *record)
{
    size_t count = record->n_tensors;
    while (count > 0 && record->tensors[count - 1]->optimizer)
        count--;
    return count;
}

Wire__OptimizerState record_optimizer_state(const Wire__Record *record)
{
    size_t first = record_model_count(record);
    Wire__OptimizerState state = WIRE__OPTIMIZER_STATE__INIT;
    state.n_tensors = record->n_tensors - first;
    state.tensors = state.n_tensors ? record->tensors + first : NULL;
    return state;
}

Wire__Record record_without_optimizer_state(const Wire__Record *record, Wire__Map *map)
{
    Wire__Record part = *record;
    size_t count = record_model_count(record);
    if (count == record->n_tensors)
        return part;
    part.n_tensors = part.n_steps = part.arrays.len = part.rules.len = count;
    part.n_scalars = record->n_scalars / record->n_tensors * count;
    if (!record->map)
        return part;
    *map = *record->map;
    part.map = map;
    for (size_t i = record->n_tensors; i-- > count;)
        for (uint64_t left = record->tensors[i]->elements; left > 0;)
            left -= map->runs[--map->n_runs]->elements;
    return part;
}

/* Returns a list of `bytes` from `first` and then `more_bytes` from `more`, or zeros if that is
 * NULL. Returns NULL if out of memory. */
static void *join_lists(const void *first, size_t bytes, const void *more, size_t more_bytes)
{
    char *list = calloc(bytes + more_bytes + 1, 1);
    if (!list)
        return NULL;
    if (bytes > 0)
        memcpy(list, first, bytes);
    if (more)
        memcpy(list + bytes, more, more_bytes);
    return list;
}

static struct message *join_record(const Wire__Record *record,
                                   const struct optimizer_layout *layout)
{
    const Wire__OptimizerState *state = layout->state;
    size_t count = record->n_tensors;
    size_t more = state->n_tensors;
    size_t more_scalars = record->n_scalars / count * more;

    Wire__Map map = *record->map;
    map.runs = join_lists(map.runs, map.n_runs * sizeof(void *), layout->map->runs,
                          layout->map->n_runs * sizeof(void *));
    map.n_runs += layout->map->n_runs;
    Wire__Record whole = *record;
    whole.map = &map;
    whole.n_tensors = whole.n_steps = whole.arrays.len = whole.rules.len = count + more;
    whole.n_scalars += more_scalars;
    whole.tensors =
        join_lists(record->tensors, count * sizeof(void *), state->tensors, more * sizeof(void *));
    whole.steps =
        join_lists(record->steps, count * sizeof(uint64_t), NULL, more * sizeof(uint64_t));
    whole.arrays.data = join_lists(record->arrays.data, count, layout->arrays, more);
    whole.rules.data = join_lists(record->rules.data, count, NULL, more);
    whole.scalars = join_lists(record->scalars, record->n_scalars * sizeof(float), NULL,
                               more_scalars * sizeof(float));

    void *lists[] = {map.runs,          whole.tensors,    whole.steps,
                     whole.arrays.data, whole.rules.data, whole.scalars};
    size_t list_count = sizeof lists / sizeof *lists;
    bool has_all = true;
    for (size_t i = 0; i < list_count; i++)
        has_all &= lists[i] != NULL;
    struct message *copy = has_all ? message_clone(&whole.base) : NULL;
    for (size_t i = 0; i < list_count; i++)
        free(lists[i]);
    return copy;
}

struct message *record_with_optimizer_state(const Wire__Record *record,
                                            const Wire__OptimizerState *state)
{
    if (!state || state->n_tensors == 0)
        return message_clone(&record->base);
    struct optimizer_layout layout;
    struct status ignored;
    struct message *whole = NULL;
    if (optimizer_layout_make(&layout, state, record->map->shards, &ignored))
        whole = join_record(record, &layout);
    optimizer_layout_free(&layout);
    return whole;
}
