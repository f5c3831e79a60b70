/* The functions of stepwell.h that read, restore and save a job's state, and keep its progress. */
#include <assert.h>
#include <string.h>

#include "client/handle.h"
#include "common/base/system.h"

#define SAME_PLACE(field) \
    (offsetof(stepwell_state_tensor, field) == offsetof(struct state_tensor, field))
static_assert(sizeof(stepwell_state_tensor) == sizeof(struct state_tensor) && SAME_PLACE(name) &&
                  SAME_PLACE(shape) && SAME_PLACE(dimensions) && SAME_PLACE(dtype) &&
                  SAME_PLACE(on_device) && SAME_PLACE(data),
              "the core's state tensor has the layout of the public one");

/* ---- Reading and restoring state */

/* Points `state_buffers` at the memory that the caller's stepwell_state describes, and gives its
 * `cursor`. */
static bool read_state(stepwell_state *given, struct state_buffers *state_buffers,
                       stepwell_cursor **cursor, struct status *status)
{
    stepwell_state ours;
    if (!read_sized(&ours, sizeof ours, given, FIRST_STATE_SIZE, "stepwell_state", status))
        return false;
    size_t moment_count = ours.moments ? ours.moment_count : 0;
    size_t scalar_count = ours.named_scalars ? ours.named_scalar_count : 0;
    if (moment_count > MAX_STATE_NAMES || scalar_count >= MAX_STATE_NAMES)
        return fail(status, CODE_INVALID,
                    "the state has %zu moments and %zu scalars, which is more than all the rules "
                    "have; give each once",
                    moment_count, scalar_count);
    *state_buffers = (struct state_buffers){&given->step_count,
                                            ours.steps,
                                            ours.weights,
                                            ours.rules,
                                            .moment_count = moment_count,
                                            .scalar_count = scalar_count + 1};
    for (size_t i = 0; i < moment_count; i++) {
        state_buffers->moments[i].name = ours.moments[i].name ? ours.moments[i].name : "";
        state_buffers->moments[i].arrays = (void **)ours.moments[i].arrays;
    }
    state_buffers->scalars[0].name = UNNAMED_SCALAR;
    state_buffers->scalars[0].values = ours.scalars;
    for (size_t i = 0; i < scalar_count; i++) {
        const stepwell_scalar *scalar = &ours.named_scalars[i];
        state_buffers->scalars[1 + i].name = scalar->name ? scalar->name : "";
        state_buffers->scalars[1 + i].values = scalar->values;
    }
    *cursor = ours.cursor;
    return true;
}

stepwell_code stepwell_describe_rule(const char *name, stepwell_rule *rule, stepwell_status *status)
{
    struct status failure;
    const struct rule *found = rule_find(name ? name : "", &failure);
    if (!found || !check_size(rule, FIRST_RULE_SIZE, "stepwell_rule", &failure))
        return api_fail(&failure, status);
    stepwell_rule ours = {.size = rule->size, .scalar_count = found->scalar_count};
    static_assert(RULE_MAX_MOMENTS <= sizeof ours.moments / sizeof ours.moments[0],
                  "a stepwell_rule has room for every moment");
    for (size_t i = 0; i < RULE_MAX_MOMENTS && found->moments[i]; i++) {
        ours.moment_count++;
        ours.moments[i].name = found->moments[i];
        ours.moments[i].option =
            found->switches[i] ? found->options[found->switches[i]].name : NULL;
    }
    static_assert(RULE_MAX_SCALARS <= sizeof ours.scalars / sizeof ours.scalars[0],
                  "a stepwell_rule has room for every scalar");
    for (size_t i = 0; i < found->scalar_count; i++) {
        ours.scalars[i] = found->scalars[i].name;
        if (strcmp(ours.scalars[i], UNNAMED_SCALAR) == 0)
            ours.scalar = ours.scalars[i];
    }
    memcpy(rule, &ours, ours.size < sizeof ours ? ours.size : sizeof ours);
    return api_succeed(status);
}

/* Acquires the handle for a read. A trainer must have joined. A reader has no join, so its first
 * read starts its driver. */
static bool prepare_read(stepwell_trainer *trainer, struct status *status)
{
    if (!acquire_idle(trainer, status))
        return false;
    if (trainer->config.rule)
        return acquire_member(trainer, status);
    if (trainer->driver)
        return true;
    if (!model_check(&trainer->spec.model, status))
        return false;
    return start_driver(trainer, NULL, status);
}

static bool begin_read(stepwell_trainer *trainer, struct query_read_setup *request,
                       struct status *status)
{
    request->model = &trainer->spec.model;
    request->rules = optimizer_spec_rules(&trainer->spec);
    request->device = driver_device(trainer->driver);
    for (size_t i = 0; request->weights && i < request->model->count; i++)
        if (!tensor_check_pointer(request->model->tensors[i], request->device, "weights",
                                  request->weights[i], status))
            return false;
    struct query_setup setup = driver_query_setup(trainer->driver);
    trainer->query = query_read(&setup, request, system_now_ms(), status);
    trainer->query_answer = &trainer->step_read;
    return trainer->query != NULL;
}

stepwell_code stepwell_consolidate(stepwell_trainer *trainer, stepwell_state *state,
                                   stepwell_status *status)
{
    struct status failure;
    struct query_read_setup request = {0};
    if (!prepare_read(trainer, &failure))
        return api_fail(&failure, status);
    stepwell_cursor *cursor;
    if (!read_state(state, &request.state_buffers, &cursor, &failure))
        return api_fail(&failure, status);
    request.cursor = cursor ? &trainer->cursor_read : NULL;
    if (!begin_read(trainer, &request, &failure))
        return api_fail(&failure, status);
    trainer->cursor_out = cursor;
    return run_call(trainer, status);
}

stepwell_code stepwell_fetch_optimizer_state(stepwell_trainer *trainer,
                                             const stepwell_state_tensor **tensors, size_t *count,
                                             stepwell_memory **memory, stepwell_status *status)
{
    struct status failure;
    struct query_read_setup request = {
        .optimizer = {(const struct state_tensor **)tensors, count, (struct shm **)memory}};
    if (!tensors || !count || !memory)
        return api_return(STEPWELL_INVALID,
                          "there is nowhere to put the tensors, their count or the memory", status);
    if (!prepare_read(trainer, &failure))
        return api_fail(&failure, status);
    if (!begin_read(trainer, &request, &failure))
        return api_fail(&failure, status);
    return run_call(trainer, status);
}

stepwell_code stepwell_pull_weights(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                    uint64_t min_step, stepwell_status *status)
{
    struct status failure;
    struct arrays ours;
    if (!acquire_idle(trainer, &failure))
        return api_fail(&failure, status);
    if (!read_arrays(arrays, &ours, &failure))
        return api_fail(&failure, status);
    if (trainer->config.rule)
        return api_return(STEPWELL_INVALID,
                          "a trainer gets its weights from its steps; open a reader, with no rule",
                          status);
    struct query_read_setup request = {.min_step = min_step,
                                       .weights = ours.weights,
                                       .stream = ours.stream,
                                       .missing = ours.missing};
    if (!prepare_read(trainer, &failure))
        return api_fail(&failure, status);
    if (!begin_read(trainer, &request, &failure))
        return api_fail(&failure, status);
    return run_call(trainer, status);
}

static bool begin_restore(stepwell_trainer *trainer, const struct arrays *arrays,
                          const stepwell_state *state, struct status *status)
{
    struct state_buffers state_buffers;
    stepwell_cursor *given;
    if (!read_state((stepwell_state *)state, &state_buffers, &given, status))
        return false;
    Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
    Wire__DataCursor cursor = WIRE__DATA_CURSOR__INIT;
    if (given && given->length > 0) {
        if (given->range_count > MAX_POSITION_RANGES || (given->range_count > 0 && !given->used))
            return fail(status, CODE_INVALID,
                        "the cursor counts %zu ranges; point to them, and give at most %u",
                        given->range_count, MAX_POSITION_RANGES);
        order.length = given->length;
        order.seed = given->seed;
        order.shuffle = given->shuffle;
        cursor.order = &order;
        cursor.data_epoch = given->data_epoch;
        cursor.first = given->first;
        cursor.used = (uint64_t *)given->used;
        cursor.n_used = 2 * given->range_count;
        state_buffers.cursor = &cursor;
    }
    return trainer_load(core_of(trainer), arrays, &state_buffers, system_now_ms(), status);
}

stepwell_code stepwell_restore(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                               const stepwell_state *state, stepwell_status *status)
{
    struct status failure;
    struct arrays ours;
    if (!prepare_call(trainer, arrays, &ours, &failure))
        return api_fail(&failure, status);
    if (!begin_restore(trainer, &ours, state, &failure))
        return api_fail(&failure, status);
    return run_call(trainer, status);
}

/* ---- Progress and checkpoints */

static bool set_progress(stepwell_trainer *trainer, const stepwell_progress *given,
                         struct status *status)
{
    stepwell_progress ours;
    if (!read_sized(&ours, sizeof ours, given, FIRST_PROGRESS_SIZE, "stepwell_progress", status))
        return false;
    if (ours.metric_count > MAX_METRICS)
        return fail(status, CODE_INVALID, "there are %zu metrics and the limit is %u; give fewer",
                    ours.metric_count, MAX_METRICS);
    if ((ours.metric_count > 0 && !(ours.metric_names && ours.metric_values)) ||
        (ours.extra_bytes > 0 && !ours.extra))
        return fail(status, CODE_INVALID,
                    "the progress counts metrics or extra bytes that are NULL; point to them");
    Wire__Metric metrics[MAX_METRICS];
    Wire__Metric *list[MAX_METRICS];
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.experiment = ours.experiment ? ours.experiment : "";
    progress.trial = ours.trial ? ours.trial : "";
    progress.batches = ours.batches;
    progress.larger_is_better = ours.larger_is_better;
    progress.extra = (ProtobufCBinaryData){ours.extra_bytes, (uint8_t *)ours.extra};
    progress.metrics = list;
    for (size_t i = 0; i < ours.metric_count; i++) {
        metrics[i] = (Wire__Metric)WIRE__METRIC__INIT;
        metrics[i].name = ours.metric_names[i];
        metrics[i].value = ours.metric_values[i];
        list[progress.n_metrics++] = &metrics[i];
    }
    return trainer_set_progress(core_of(trainer), &progress, status);
}

stepwell_code stepwell_set_progress(stepwell_trainer *trainer, const stepwell_progress *progress,
                                    stepwell_status *status)
{
    struct status failure;
    if (!acquire_member(trainer, &failure))
        return api_fail(&failure, status);
    if (!set_progress(trainer, progress, &failure))
        return api_fail(&failure, status);
    driver_flush(trainer->driver);
    return api_succeed(status);
}

static void describe_progress(stepwell_trainer *trainer, const Wire__Progress *known,
                              stepwell_progress *out)
{
    out->experiment = known->experiment;
    out->trial = known->trial;
    out->step_count = known->step;
    out->batches = known->batches;
    out->larger_is_better = known->larger_is_better;
    out->extra = known->extra.data;
    out->extra_bytes = known->extra.len;
    out->metric_names = trainer->metric_names;
    out->metric_values = trainer->metric_values;
    out->metric_count = known->n_metrics < MAX_METRICS ? known->n_metrics : MAX_METRICS;
    for (size_t i = 0; i < out->metric_count; i++) {
        trainer->metric_names[i] = known->metrics[i]->name;
        trainer->metric_values[i] = known->metrics[i]->value;
    }
}

stepwell_code stepwell_get_progress(stepwell_trainer *trainer, stepwell_progress *progress,
                                    stepwell_status *status)
{
    struct status failure;
    if (!acquire_idle(trainer, &failure))
        return api_fail(&failure, status);
    if (!check_size(progress, FIRST_PROGRESS_SIZE, "stepwell_progress", &failure))
        return api_fail(&failure, status);
    stepwell_progress ours = {.size = progress->size};
    const Wire__Progress *known = core_of(trainer) ? trainer_progress(core_of(trainer)) : NULL;
    if (known)
        describe_progress(trainer, known, &ours);
    memcpy(progress, &ours, ours.size < sizeof ours ? ours.size : sizeof ours);
    return api_succeed(status);
}

stepwell_code stepwell_save_checkpoint(stepwell_trainer *trainer, stepwell_status *status)
{
    struct status failure;
    if (!acquire_member(trainer, &failure))
        return api_fail(&failure, status);
    struct query_setup setup = driver_query_setup(trainer->driver);
    trainer->query =
        query_save(&setup, trainer_fresh_progress(core_of(trainer)), system_now_ms(), &failure);
    trainer->query_answer = &trainer->checkpoint;
    if (!trainer->query)
        return api_fail(&failure, status);
    return run_call(trainer, status);
}
