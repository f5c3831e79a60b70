/* stepwell.h: checks each call's arguments and timing, and hands it to the trainer. */
#include "stepwell.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/driver.h"
#include "common/system.h"
#include "common/text.h"

_Static_assert((int)STEPWELL_BOOL == (int)DTYPE_BOOL, "stepwell_dtype follows enum dtype");
_Static_assert((int)STEPWELL_FROZEN == (int)GROUP_NONE, "a frozen tensor is in no group");
_Static_assert((int)STEPWELL_LOG_ERROR == (int)LOG_ERROR, "the log levels are the same");

/* Each struct's size in the first release that had it. Later fields are optional. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))
#define FIRST_OPTIONS_SIZE SIZE_THROUGH(stepwell_options, min_trainers)
#define FIRST_TENSOR_SIZE SIZE_THROUGH(stepwell_tensor, group)
#define FIRST_ARRAYS_SIZE SIZE_THROUGH(stepwell_arrays, stream)
#define FIRST_REPORT_SIZE SIZE_THROUGH(stepwell_report, applied)

struct stepwell_trainer {
    pid_t owner;
    struct config config;
    struct recipe recipe;
    uint32_t poll_ms;
    void (*log)(void *context, stepwell_log_level level, const char *line);
    void *log_context;
    struct driver *driver; /* NULL until it joins */
};

static stepwell_code public_code(enum code code)
{
    switch (code) {
    case CODE_OK:
        return STEPWELL_OK;
    case CODE_INVALID:
    case CODE_OUT_OF_RANGE:
    case CODE_PRECONDITION:
    case CODE_NOT_FOUND:
        return STEPWELL_INVALID;
    case CODE_UNSUPPORTED:
        return STEPWELL_UNSUPPORTED;
    case CODE_EXISTS:
        return STEPWELL_EXISTS;
    case CODE_DEADLINE:
        return STEPWELL_TIMEOUT;
    case CODE_ABORTED:
        return STEPWELL_ABORTED;
    case CODE_UNAVAILABLE:
    case CODE_CANCELLED:
        return STEPWELL_UNAVAILABLE;
    case CODE_EXHAUSTED:
        return STEPWELL_EXHAUSTED;
    case CODE_DATA_LOSS:
        return STEPWELL_DATA_LOSS;
    default:
        return STEPWELL_INTERNAL;
    }
}

static stepwell_code answer(stepwell_code code, const char *message, stepwell_status *out)
{
    if (out) {
        out->code = code;
        text_escape(out->message, sizeof out->message, message);
    }
    return code;
}

static stepwell_code conclude(bool ok, const struct status *status, stepwell_status *out)
{
    return ok ? answer(STEPWELL_OK, "", out)
              : answer(public_code(status->code), status->message, out);
}

static bool check_size(const void *given, size_t least, const char *type, struct status *status)
{
    if (given && *(const size_t *)given >= least)
        return true;
    return fail(status, CODE_INVALID, "a %s is NULL or has no size; set `size` to its sizeof",
                type);
}

/* Copies a struct from a caller who may have been built against an older or a newer header. */
static bool read_sized(void *ours, size_t size, const void *given, size_t least, const char *type,
                       struct status *status)
{
    if (!check_size(given, least, type, status))
        return false;
    size_t given_size = *(const size_t *)given;
    for (size_t i = size; i < given_size; i++)
        if (((const char *)given)[i])
            return fail(status, CODE_UNSUPPORTED,
                        "the %s sets a field that libstepwell %s lacks; upgrade the library", type,
                        STEPWELL_VERSION);
    memset(ours, 0, size);
    memcpy(ours, given, given_size < size ? given_size : size);
    return true;
}

static bool check_handle(const stepwell_trainer *trainer, struct status *status)
{
    if (!trainer)
        return fail(status, CODE_INVALID, "the trainer is NULL; make one with stepwell_open()");
    if (trainer->owner != getpid())
        return fail(status, CODE_INVALID,
                    "this trainer belongs to process %d; a forked child cannot use it",
                    trainer->owner);
    return true;
}

static bool is_pending(const stepwell_trainer *trainer)
{
    return trainer->driver && trainer_is_busy(driver_trainer(trainer->driver));
}

static bool check_idle(const stepwell_trainer *trainer, struct status *status)
{
    return check_handle(trainer, status) &&
           (!is_pending(trainer) ||
            fail(status, CODE_INVALID, "a call is pending; finish it with stepwell_wait()"));
}

static bool check_unjoined(const stepwell_trainer *trainer, struct status *status)
{
    return check_idle(trainer, status) &&
           (!trainer->driver || fail(status, CODE_INVALID,
                                     "the trainer has joined already; add every tensor first, and "
                                     "join once"));
}

static bool check_joined(const stepwell_trainer *trainer, struct status *status)
{
    return check_idle(trainer, status) &&
           (trainer->driver ||
            fail(status, CODE_INVALID, "the trainer has not joined; call stepwell_join() first"));
}

static bool read_arrays(const stepwell_arrays *given, struct arrays *arrays, struct status *status)
{
    stepwell_arrays ours;
    if (!read_sized(&ours, sizeof ours, given, FIRST_ARRAYS_SIZE, "stepwell_arrays", status))
        return false;
    if (!ours.weights)
        return fail(status, CODE_INVALID, "the list of weights is NULL; give one for each tensor");
    *arrays = (struct arrays){ours.weights, ours.gradients, ours.stream};
    return true;
}

static void write_log(void *context, enum log_level level, const char *line)
{
    const stepwell_trainer *trainer = context;
    if (trainer->log)
        trainer->log(trainer->log_context, (stepwell_log_level)level, line);
    else if (level != LOG_INFO)
        log_to_stderr("stepwell", level, line);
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
        !config_resolve(&config, &ours, &result))
        return conclude(false, &result, status);
    stepwell_trainer *made = malloc(sizeof *made);
    if (!made) {
        status_set_memory(&result);
        return conclude(false, &result, status);
    }
    *made = (stepwell_trainer){.owner = getpid(),
                               .config = config,
                               .recipe.rule = config.rule,
                               .poll_ms = ours.poll_ms,
                               .log = ours.log,
                               .log_context = ours.log_context};
    *trainer = made;
    return answer(STEPWELL_OK, "", status);
}

void stepwell_close(stepwell_trainer *trainer)
{
    if (!trainer || trainer->owner != getpid())
        return;
    driver_stop(trainer->driver);
    recipe_free(&trainer->recipe);
    free(trainer);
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
    return recipe_add_tensor(&trainer->recipe, &tensor, tensor.buffer ? GROUP_NONE : ours.group,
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
    bool ok =
        check_idle(trainer, &result) && recipe_set_group(&trainer->recipe, tensor, group, &result);
    return conclude(ok, &result, status);
}

stepwell_code stepwell_set_option(stepwell_trainer *trainer, int32_t group, const char *name,
                                  double value, stepwell_status *status)
{
    struct status result;
    bool ok = check_idle(trainer, &result) &&
              recipe_set_option(&trainer->recipe, group, name ? name : "", value, &result);
    return conclude(ok, &result, status);
}

static struct trainer *core_of(const stepwell_trainer *trainer)
{
    return driver_trainer(trainer->driver);
}

static bool check_member(const stepwell_trainer *trainer, struct status *status)
{
    if (!check_joined(trainer, status))
        return false;
    const struct status *failure = trainer_failure(core_of(trainer));
    if (failure)
        *status = *failure;
    return !failure;
}

/* Runs a call that has begun. */
static stepwell_code run(stepwell_trainer *trainer, stepwell_status *status)
{
    driver_run(trainer->driver, trainer->poll_ms);
    if (trainer_is_busy(core_of(trainer)))
        return answer(STEPWELL_PENDING, "", status);
    const struct status *failure = trainer_failure(core_of(trainer));
    return conclude(!failure, failure, status);
}

stepwell_code stepwell_join(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                            stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    if (!check_unjoined(trainer, &result) || !read_arrays(arrays, &ours, &result))
        return conclude(false, &result, status);
    trainer->driver = driver_start(&trainer->config, &trainer->recipe,
                                   (struct log){write_log, trainer}, &ours, &result);
    return trainer->driver ? run(trainer, status) : conclude(false, &result, status);
}

stepwell_code stepwell_clip_grad_norm(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                      double max_norm, double norm_type, stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began =
        check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
        trainer_clip(core_of(trainer), &ours, max_norm, norm_type, system_now_ms(), &result);
    return began ? run(trainer, status) : conclude(false, &result, status);
}

stepwell_code stepwell_step(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                            stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_step(core_of(trainer), &ours, system_now_ms(), &result);
    return began ? run(trainer, status) : conclude(false, &result, status);
}

stepwell_code stepwell_push_weights(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                    stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_assign(core_of(trainer), &ours, system_now_ms(), &result);
    return began ? run(trainer, status) : conclude(false, &result, status);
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
        backing_drop((struct backing *)memory);
}

stepwell_code stepwell_wait(stepwell_trainer *trainer, stepwell_status *status)
{
    struct status result;
    if (!check_handle(trainer, &result))
        return conclude(false, &result, status);
    if (!is_pending(trainer))
        return answer(STEPWELL_INVALID, "no call is pending; wait only after STEPWELL_PENDING",
                      status);
    return run(trainer, status);
}

stepwell_code stepwell_get_report(stepwell_trainer *trainer, stepwell_report *report,
                                  stepwell_status *status)
{
    struct status result;
    if (!check_handle(trainer, &result) ||
        !check_size(report, FIRST_REPORT_SIZE, "stepwell_report", &result))
        return conclude(false, &result, status);
    stepwell_report ours = {.size = report->size,
                            .rank = trainer->config.rank,
                            .world_size = trainer->config.world_size};
    if (trainer->driver) {
        const struct outcome *outcome = trainer_outcome(core_of(trainer));
        ours.step_count = outcome->step_count;
        ours.norm = outcome->norm;
        ours.ranks = outcome->ranks;
        ours.rank_count = outcome->rank_count;
        ours.applied = outcome->applied;
    }
    memcpy(report, &ours, ours.size < sizeof ours ? ours.size : sizeof ours);
    return answer(STEPWELL_OK, "", status);
}
