/* stepwell.h: reading, restoring and saving a job's state. */
#include <assert.h>
#include <string.h>

#include "client/handle.h"
#include "common/base/system.h"

static bool read_state(stepwell_state *given, struct state_buffers *state_buffers,
                       struct status *status)
{
    stepwell_state ours;
    if (!read_sized(&ours, sizeof ours, given, FIRST_STATE_SIZE, "stepwell_state", status))
        return false;
    *state_buffers = (struct state_buffers){&given->step_count, ours.steps, ours.weights,
                                            .moment_count = ours.moments ? ours.moment_count : 0,
                                            .scalars = ours.scalars};
    if (state_buffers->moment_count > RULE_MAX_MOMENTS)
        return fail(status, CODE_INVALID, "the state has %zu moments, and no rule has over %d",
                    ours.moment_count, RULE_MAX_MOMENTS);
    for (size_t i = 0; i < state_buffers->moment_count; i++) {
        state_buffers->moments[i].name = ours.moments[i].name ? ours.moments[i].name : "";
        state_buffers->moments[i].arrays = (void **)ours.moments[i].arrays;
    }
    return true;
}

stepwell_code stepwell_describe_rule(const char *name, stepwell_rule *rule, stepwell_status *status)
{
    struct status result;
    const struct rule *found = rule_find(name ? name : "", &result);
    if (!found || !check_size(rule, FIRST_RULE_SIZE, "stepwell_rule", &result))
        return conclude(false, &result, status);
    stepwell_rule ours = {.size = rule->size, .scalar = found->scalar};
    static_assert(RULE_MAX_MOMENTS <= sizeof ours.moments / sizeof ours.moments[0], "they fit");
    for (size_t i = 0; i < RULE_MAX_MOMENTS && found->moments[i]; i++, ours.moment_count++) {
        ours.moments[i].name = found->moments[i];
        ours.moments[i].option =
            found->switches[i] ? found->options[found->switches[i]].name : NULL;
    }
    memcpy(rule, &ours, ours.size < sizeof ours ? ours.size : sizeof ours);
    return answer(STEPWELL_OK, "", status);
}

/* A trainer reads as a member. A reader reaches the cluster now, if it has not before. */
static bool prepare_reading(stepwell_trainer *trainer, struct status *status)
{
    if (!check_idle(trainer, status))
        return false;
    if (trainer->config.rule)
        return check_member(trainer, status);
    return trainer->driver ||
           (model_check(&trainer->spec.model, status) && start_driver(trainer, NULL, status));
}

static bool begin_reading(stepwell_trainer *trainer, struct reading_setup *reading,
                          struct status *status)
{
    reading->model = &trainer->spec.model;
    reading->device = driver_device(trainer->driver);
    for (size_t i = 0; reading->weights && i < reading->model->count; i++)
        if (!tensor_check_pointer(reading->model->tensors[i], reading->device, "weights",
                                  reading->weights[i], status))
            return false;
    struct query_setup setup = driver_query_setup(trainer->driver);
    trainer->query = query_read(&setup, reading, system_now_ms(), status);
    trainer->answer = &trainer->step_read;
    return trainer->query != NULL;
}

stepwell_code stepwell_consolidate(stepwell_trainer *trainer, stepwell_state *state,
                                   stepwell_status *status)
{
    struct status result;
    struct reading_setup reading = {0};
    bool began = prepare_reading(trainer, &result) &&
                 read_state(state, &reading.state_buffers, &result) &&
                 begin_reading(trainer, &reading, &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwell_pull_weights(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                    uint64_t min_step, stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    if (!check_idle(trainer, &result) || !read_arrays(arrays, &ours, &result))
        return conclude(false, &result, status);
    if (trainer->config.rule)
        return answer(STEPWELL_INVALID,
                      "a trainer gets its weights from its steps; open a reader, with no rule",
                      status);
    struct reading_setup reading = {.min_step = min_step,
                                    .weights = ours.weights,
                                    .stream = ours.stream,
                                    .missing = ours.missing};
    bool began = prepare_reading(trainer, &result) && begin_reading(trainer, &reading, &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwell_restore(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                               const stepwell_state *state, stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    struct state_buffers state_buffers;
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 read_state((stepwell_state *)state, &state_buffers, &result) &&
                 trainer_load(core_of(trainer), &ours, &state_buffers, system_now_ms(), &result);
    return run(trainer, began, &result, status);
}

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
    struct status result;
    bool ok = check_member(trainer, &result) && set_progress(trainer, progress, &result);
    if (ok)
        driver_flush(trainer->driver);
    return conclude(ok, &result, status);
}

static void describe_progress(stepwell_trainer *trainer, const Wire__Progress *held,
                              stepwell_progress *out)
{
    out->experiment = held->experiment;
    out->trial = held->trial;
    out->step_count = held->step;
    out->batches = held->batches;
    out->larger_is_better = held->larger_is_better;
    out->extra = held->extra.data;
    out->extra_bytes = held->extra.len;
    out->metric_names = trainer->metric_names;
    out->metric_values = trainer->metric_values;
    for (; out->metric_count < held->n_metrics && out->metric_count < MAX_METRICS;
         out->metric_count++) {
        trainer->metric_names[out->metric_count] = held->metrics[out->metric_count]->name;
        trainer->metric_values[out->metric_count] = held->metrics[out->metric_count]->value;
    }
}

stepwell_code stepwell_get_progress(stepwell_trainer *trainer, stepwell_progress *progress,
                                    stepwell_status *status)
{
    struct status result;
    if (!check_idle(trainer, &result) ||
        !check_size(progress, FIRST_PROGRESS_SIZE, "stepwell_progress", &result))
        return conclude(false, &result, status);
    stepwell_progress ours = {.size = progress->size};
    const Wire__Progress *held = core_of(trainer) ? trainer_progress(core_of(trainer)) : NULL;
    if (held)
        describe_progress(trainer, held, &ours);
    memcpy(progress, &ours, ours.size < sizeof ours ? ours.size : sizeof ours);
    return answer(STEPWELL_OK, "", status);
}

stepwell_code stepwell_save_checkpoint(stepwell_trainer *trainer, stepwell_status *status)
{
    struct status result;
    if (!check_member(trainer, &result))
        return conclude(false, &result, status);
    struct query_setup setup = driver_query_setup(trainer->driver);
    trainer->query =
        query_save(&setup, trainer_fresh_progress(core_of(trainer)), system_now_ms(), &result);
    trainer->answer = &trainer->checkpoint;
    return run(trainer, trainer->query != NULL, &result, status);
}
