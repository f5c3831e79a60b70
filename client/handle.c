#include "client/handle.h"

#include <string.h>
#include <unistd.h>

#include "common/base/text.h"

bool is_pending(const stepwell_trainer *trainer)
{
    return trainer->query || (core_of(trainer) && trainer_is_busy(core_of(trainer)));
}

static void write_log(void *context, enum log_level level, const char *line)
{
    const stepwell_trainer *trainer = context;
    if (trainer->log)
        trainer->log(trainer->log_context, (stepwell_log_level)level, line);
    else if (level != LOG_INFO)
        log_to_stderr("stepwell", level, line);
}

struct log log_of(stepwell_trainer *trainer)
{
    return (struct log){write_log, trainer};
}

/* ---- Returning to the caller */

static stepwell_code public_code(enum code code)
{
    switch (code) {
    case CODE_OK:
        return STEPWELL_OK;
    case CODE_INVALID:
    case CODE_OUT_OF_RANGE:
    case CODE_PRECONDITION:
    case CODE_NOT_FOUND:
    case CODE_DENIED:
    case CODE_UNAUTHENTICATED:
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
    case CODE_REJOINED:
        return STEPWELL_REJOINED;
    default:
        return STEPWELL_INTERNAL;
    }
}

stepwell_code api_return(stepwell_code code, const char *message, stepwell_status *out)
{
    if (out) {
        out->code = code;
        text_escape(out->message, sizeof out->message, message);
    }
    return code;
}

stepwell_code api_succeed(stepwell_status *out)
{
    return api_return(STEPWELL_OK, "", out);
}

stepwell_code api_fail(const struct status *failure, stepwell_status *out)
{
    return api_return(public_code(failure->code), failure->message, out);
}

/* ---- Reading the caller's structs */

bool check_size(const void *given, size_t min_size, const char *type, struct status *status)
{
    if (given && *(const size_t *)given >= min_size)
        return true;
    return fail(status, CODE_INVALID, "a %s is NULL or has no size; set `size` to its sizeof",
                type);
}

bool read_sized(void *ours, size_t size, const void *given, size_t min_size, const char *type,
                struct status *status)
{
    if (!check_size(given, min_size, type, status))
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

bool read_arrays(const stepwell_arrays *given, struct arrays *arrays, struct status *status)
{
    stepwell_arrays ours;
    if (!read_sized(&ours, sizeof ours, given, FIRST_ARRAYS_SIZE, "stepwell_arrays", status))
        return false;
    if (!ours.weights)
        return fail(status, CODE_INVALID, "the list of weights is NULL; give one for each tensor");
    *arrays = (struct arrays){ours.weights,
                              ours.gradients,
                              ours.stream,
                              ours.selected,
                              ours.overflowed,
                              ours.missing,
                              (const struct state_tensor *)ours.optimizer_state,
                              ours.optimizer_state_count,
                              ours.weighted,
                              ours.gradient_weight};
    return true;
}

/* ---- Checking the handle */

bool check_has_rule(const stepwell_trainer *trainer, struct status *status)
{
    if (!trainer->config.rule)
        return fail(status, CODE_INVALID,
                    "this is a reader; to train, give stepwell_open() a rule");
    return true;
}

bool check_owner(const stepwell_trainer *trainer, struct status *status)
{
    if (!trainer)
        return fail(status, CODE_INVALID, "the trainer is NULL; make one with stepwell_open()");
    if (trainer->owner != getpid())
        return fail(status, CODE_INVALID,
                    "this trainer belongs to process %d; a forked child cannot use it",
                    trainer->owner);
    return true;
}

bool acquire_handle(const stepwell_trainer *trainer, struct status *status)
{
    if (!check_owner(trainer, status))
        return false;
    driver_acquire(trainer->driver);
    return true;
}

bool acquire_idle(const stepwell_trainer *trainer, struct status *status)
{
    if (!acquire_handle(trainer, status))
        return false;
    if (is_pending(trainer))
        return fail(status, CODE_INVALID, "a call is pending; finish it with stepwell_wait()");
    return true;
}

bool acquire_member(const stepwell_trainer *trainer, struct status *status)
{
    if (!acquire_idle(trainer, status))
        return false;
    if (!check_has_rule(trainer, status))
        return false;
    if (!trainer->driver)
        return fail(status, CODE_INVALID, "the trainer has not joined; call stepwell_join() first");
    const struct status *failure = trainer_failure(core_of(trainer));
    if (failure)
        *status = *failure;
    return !failure;
}

bool prepare_call(const stepwell_trainer *trainer, const stepwell_arrays *given,
                  struct arrays *arrays, struct status *status)
{
    if (!acquire_member(trainer, status))
        return false;
    return read_arrays(given, arrays, status);
}

/* ---- Running a call */

void fill_report(const stepwell_trainer *trainer)
{
    if (!trainer->report)
        return;
    stepwell_report ours = {.size = trainer->report->size,
                            .step_count = trainer->step_read,
                            .checkpoint = trainer->checkpoint,
                            .rank = trainer->config.rank,
                            .world_size = trainer->config.world_size};
    if (core_of(trainer)) {
        const struct call_result *result = trainer_result(core_of(trainer));
        ours.step_count = result->step_count;
        ours.norm = result->norm;
        ours.ranks = result->ranks;
        ours.rank_count = result->rank_count;
        ours.applied = result->applied;
        ours.declined = result->declined;
        ours.all_out = result->all_out;
        ours.epoch = trainer_epoch(core_of(trainer));
        ours.lowest_rank = result->lowest_rank;
        ours.finite = result->finite;
        ours.wants_early = trainer_wants_early_push(core_of(trainer));
        struct sampler *sampler = trainer_sampler(core_of(trainer));
        const Wire__DataCursor *cursor = data_cursor_wire(&sampler->cursor);
        ours.data_epoch = cursor ? cursor->data_epoch : 0;
        ours.samples_used = cursor ? data_cursor_samples_used(cursor) : 0;
        ours.others_have_shares = sampler->others_have_shares;
    }
    memcpy(trainer->report, &ours, ours.size < sizeof ours ? ours.size : sizeof ours);
}

bool start_driver(stepwell_trainer *trainer, const struct arrays *arrays, struct status *status)
{
    trainer->driver =
        driver_start(&trainer->config, &trainer->spec, log_of(trainer), arrays, status);
    return trainer->driver != NULL;
}

static stepwell_cursor describe_cursor(const struct data_cursor *cursor)
{
    return (stepwell_cursor){.length = cursor->order.length,
                             .seed = cursor->order.seed,
                             .shuffle = cursor->order.shuffle,
                             .data_epoch = cursor->wire.data_epoch,
                             .first = cursor->wire.first,
                             .used = cursor->wire.used,
                             .range_count = cursor->wire.n_used / 2};
}

static stepwell_code finish_query(stepwell_trainer *trainer, stepwell_status *out)
{
    struct query *query = trainer->query;
    bool ok = query->failure.code == CODE_OK;
    stepwell_code code = ok ? api_succeed(out) : api_fail(&query->failure, out);
    if (ok)
        *trainer->query_answer = query->answer;
    if (ok && trainer->cursor_out)
        *trainer->cursor_out = describe_cursor(&trainer->cursor_read);
    trainer->cursor_out = NULL;
    trainer->query = NULL;
    query_free(query);
    fill_report(trainer);
    driver_flush(trainer->driver);
    return code;
}

stepwell_code run_call_until(stepwell_trainer *trainer, size_t tensors, stepwell_status *out)
{
    if (trainer->caller_is_away)
        trainer_renew_deadline(core_of(trainer), system_now_ms());
    trainer->caller_is_away = false;
    driver_run(trainer->driver, trainer->query, tensors, trainer->poll_ms);
    if (trainer->query && trainer->query->over)
        return finish_query(trainer, out);
    fill_report(trainer);
    if (tensors != ALL_TENSORS && trainer_has_weights(core_of(trainer), tensors)) {
        trainer->caller_is_away = true;
        driver_resume_progress(trainer->driver);
        return api_succeed(out);
    }
    if (is_pending(trainer))
        return api_return(STEPWELL_PENDING, "", out);
    const struct status *failure = trainer_failure(core_of(trainer));
    if (failure)
        return api_fail(failure, out);
    const struct status *refusal = &trainer_result(core_of(trainer))->refusal;
    return refusal->code == CODE_OK ? api_succeed(out) : api_fail(refusal, out);
}

stepwell_code run_call(stepwell_trainer *trainer, stepwell_status *out)
{
    return run_call_until(trainer, ALL_TENSORS, out);
}
