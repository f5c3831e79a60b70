/* stepwell.h: setting a trainer up, and training. */
#include "stepwell.h"

#include <stdlib.h>
#include <unistd.h>

#include "client/handle.h"
#include "common/base/system.h"

_Static_assert((int)STEPWELL_BOOL == (int)DTYPE_BOOL, "stepwell_dtype follows enum dtype");
_Static_assert((int)STEPWELL_FROZEN == (int)GROUP_NONE, "a frozen tensor is in no group");
_Static_assert((int)STEPWELL_LOG_ERROR == (int)LOG_ERROR, "the log levels are the same");

static bool check_trainer(const stepwell_trainer *trainer, struct status *status)
{
    return check_idle(trainer, status) && (trainer->config.rule || check_member(trainer, status));
}

static bool check_unjoined(const stepwell_trainer *trainer, struct status *status)
{
    return check_idle(trainer, status) &&
           (!trainer->driver || fail(status, CODE_INVALID,
                                     "the trainer has joined already; add every tensor first, and "
                                     "join once"));
}

const char *stepwell_version(void)
{
    return STEPWELL_VERSION;
}

stepwell_code stepwell_open(const stepwell_options *options, stepwell_trainer **trainer,
                            stepwell_status *status)
{
    struct status result;
    stepwell_options ours;
    struct config config;
    if (!trainer)
        return answer(STEPWELL_INVALID, "there is nowhere to put the trainer", status);
    if (!read_sized(&ours, sizeof ours, options, FIRST_OPTIONS_SIZE, "stepwell_options", &result) ||
        (ours.report && !check_size(ours.report, FIRST_REPORT_SIZE, "stepwell_report", &result)) ||
        !config_resolve(&config, &ours, &result))
        return conclude(false, &result, status);
    stepwell_trainer *made = malloc(sizeof *made);
    if (!made) {
        status_set_memory(&result);
        return conclude(false, &result, status);
    }
    *made = (stepwell_trainer){.owner = getpid(),
                               .config = config,
                               .spec.rule = config.rule,
                               .poll_ms = ours.poll_ms,
                               .log = ours.log,
                               .log_context = ours.log_context,
                               .report = ours.report};
    fill_report(made);
    *trainer = made;
    return answer(STEPWELL_OK, "", status);
}

static bool close_trainer(stepwell_trainer *trainer, bool logs, struct status *status)
{
    if (!trainer || trainer->owner != getpid())
        return true;
    driver_claim(trainer->driver);
    query_free(trainer->query);
    bool saved = driver_stop(trainer->driver, status);
    struct log log = log_of(trainer);
    if (!saved && logs)
        log_line(&log, LOG_ERROR, "%s", status->message);
    optimizer_spec_free(&trainer->spec);
    free(trainer);
    return saved;
}

void stepwell_close(stepwell_trainer *trainer)
{
    struct status logged;
    close_trainer(trainer, true, &logged);
}

stepwell_code stepwell_finish(stepwell_trainer *trainer, stepwell_status *status)
{
    struct status result;
    return conclude(close_trainer(trainer, false, &result), &result, status);
}

static bool add_tensor(stepwell_trainer *trainer, const stepwell_tensor *given,
                       struct status *status)
{
    stepwell_tensor ours;
    if (!read_sized(&ours, sizeof ours, given, FIRST_TENSOR_SIZE, "stepwell_tensor", status))
        return false;
    if (ours.dimensions > 0 && !ours.shape)
        return fail(status, CODE_INVALID, "a tensor has dimensions but no shape; point to one");
    Wire__Tensor tensor = WIRE__TENSOR__INIT;
    tensor.name = ours.name;
    tensor.dtype = (Wire__Dtype)(ours.dtype ? ours.dtype : STEPWELL_FLOAT32);
    tensor.shape = (uint64_t *)ours.shape;
    tensor.n_shape = ours.dimensions;
    tensor.buffer = ours.group == STEPWELL_BUFFER;
    tensor.aliases = (const char **)ours.aliases;
    tensor.n_aliases = ours.aliases ? ours.alias_count : 0;
    bool grouped = !tensor.buffer && trainer->config.rule;
    return optimizer_spec_add_tensor(&trainer->spec, &tensor, grouped ? ours.group : GROUP_NONE,
                                     status);
}

stepwell_code stepwell_add_tensor(stepwell_trainer *trainer, const stepwell_tensor *tensor,
                                  stepwell_status *status)
{
    struct status result;
    bool ok = check_unjoined(trainer, &result) && add_tensor(trainer, tensor, &result);
    return conclude(ok, &result, status);
}

stepwell_code stepwell_set_group(stepwell_trainer *trainer, size_t tensor, int32_t group,
                                 stepwell_status *status)
{
    struct status result;
    bool ok = check_trainer(trainer, &result) &&
              optimizer_spec_set_group(&trainer->spec, tensor, group, &result);
    return conclude(ok, &result, status);
}

stepwell_code stepwell_set_option(stepwell_trainer *trainer, int32_t group, const char *name,
                                  double value, stepwell_status *status)
{
    struct status result;
    bool ok = check_trainer(trainer, &result) &&
              optimizer_spec_set_option(&trainer->spec, group, name ? name : "", value, &result);
    return conclude(ok, &result, status);
}

stepwell_code stepwell_join(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                            stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began = check_trainer(trainer, &result) && check_unjoined(trainer, &result) &&
                 read_arrays(arrays, &ours, &result) && start_driver(trainer, &ours, &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwell_clip_grad_norm(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                      double max_norm, double norm_type, stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began =
        check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
        trainer_clip(core_of(trainer), &ours, max_norm, norm_type, system_now_ms(), &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwell_reduce_gradients(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                        void **means, stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_reduce(core_of(trainer), &ours, means, system_now_ms(), &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwell_step(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                            stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_step(core_of(trainer), &ours, system_now_ms(), &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwell_begin_step(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                  stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_step(core_of(trainer), &ours, system_now_ms(), &result);
    if (began)
        trainer->resting = true;
    return conclude(began, &result, status);
}

stepwell_code stepwell_wait_for(stepwell_trainer *trainer, size_t tensors, stepwell_status *status)
{
    struct status result;
    if (!check_handle(trainer, &result))
        return conclude(false, &result, status);
    if (!is_pending(trainer))
        return conclude(check_member(trainer, &result), &result, status);
    return run_until(trainer,
                     tensors < trainer->spec.model.count && !trainer->query ? tensors : ALL_TENSORS,
                     status);
}

stepwell_code stepwell_push_early(stepwell_trainer *trainer, size_t tensor, const void *elements,
                                  stepwell_status *status)
{
    struct status result;
    if (!check_owner(trainer, &result))
        return conclude(false, &result, status);
    if (!core_of(trainer) || tensor >= trainer->spec.model.count || !elements)
        return answer(STEPWELL_INVALID,
                      "an early push needs a trainer that has joined, the index of one of its "
                      "tensors, and that tensor's gradient",
                      status);
    if (!trainer->query && driver_progress_thread(trainer->driver))
        progress_thread_offer(driver_progress_thread(trainer->driver), tensor, elements);
    return answer(STEPWELL_OK, "", status);
}

stepwell_code stepwell_push_weights(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                    stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_assign(core_of(trainer), &ours, system_now_ms(), &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwell_sit_out(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                               stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_sit_out(core_of(trainer), &ours, system_now_ms(), &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwell_discard(stepwell_trainer *trainer, stepwell_status *status)
{
    struct status result;
    bool ok = check_member(trainer, &result);
    if (ok)
        trainer_discard(core_of(trainer));
    return conclude(ok, &result, status);
}

stepwell_code stepwell_share_weights(stepwell_trainer *trainer, void **weights,
                                     stepwell_memory **memory, stepwell_status *status)
{
    struct status result;
    if (!weights || !memory)
        return answer(STEPWELL_INVALID, "there is nowhere to put the addresses or the memory",
                      status);
    bool ok = check_member(trainer, &result);
    if (ok)
        *memory = (stepwell_memory *)trainer_share_weights(core_of(trainer), weights);
    return conclude(ok, &result, status);
}

void stepwell_release(stepwell_memory *memory)
{
    if (memory)
        shm_release((struct shm *)memory);
}

stepwell_code stepwell_wait(stepwell_trainer *trainer, stepwell_status *status)
{
    struct status result;
    if (!check_handle(trainer, &result))
        return conclude(false, &result, status);
    if (!is_pending(trainer))
        return answer(STEPWELL_INVALID, "no call is pending; wait only after STEPWELL_PENDING",
                      status);
    return run(trainer, true, NULL, status);
}
