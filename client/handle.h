/* The handle behind a stepwell_trainer, and the steps that the functions of stepwell.h share:
 * checking the arguments and the handle's state, running a call, and returning its result. */
#pragma once

#include <sys/types.h>

#include "client/driver.h"

/* Each public struct's size in the first release that had it. Later fields are optional. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))
#define FIRST_OPTIONS_SIZE (offsetof(stepwell_options, report) + sizeof(stepwell_report *))
#define FIRST_TENSOR_SIZE SIZE_THROUGH(stepwell_tensor, alias_count)
#define FIRST_ARRAYS_SIZE SIZE_THROUGH(stepwell_arrays, stream)
#define FIRST_REPORT_SIZE SIZE_THROUGH(stepwell_report, wants_early)
#define FIRST_RULE_SIZE SIZE_THROUGH(stepwell_rule, scalar)
#define FIRST_STATE_SIZE SIZE_THROUGH(stepwell_state, moment_count)
#define FIRST_PROGRESS_SIZE SIZE_THROUGH(stepwell_progress, extra_bytes)
#define FIRST_SAMPLER_SIZE SIZE_THROUGH(stepwell_sampler, shuffle)

struct stepwell_trainer {
    pid_t owner; /* the process that opened the handle */
    struct config config;
    struct optimizer_spec spec;
    uint32_t poll_ms;
    void (*log)(void *context, stepwell_log_level level, const char *line);
    void *log_context;
    stepwell_report *report; /* the caller's, or NULL */
    struct driver *driver;   /* NULL until the trainer joins, or until a reader first reads */
    struct query *query;     /* the pending call, if that is a query */
    uint64_t *query_answer;  /* points to `step_read` or to `checkpoint` */
    uint64_t step_read;
    uint64_t checkpoint;
    /* The cursor that the last consolidation read, and where a pending one is to describe it. */
    struct data_cursor cursor_read;
    stepwell_cursor *cursor_out;
    /* A step from stepwell_begin_step() is pending while the caller does its own work. */
    bool caller_is_away;
    /* stepwell_get_progress() returns pointers to these lists. */
    const char *metric_names[MAX_METRICS];
    double metric_values[MAX_METRICS];
};

/* Returns the trainer's core, or NULL for a reader and for a trainer that has not joined. */
static inline struct trainer *core_of(const stepwell_trainer *trainer)
{
    return trainer->driver ? driver_trainer(trainer->driver) : NULL;
}

/* Returns whether a call has begun and has not finished. */
bool is_pending(const stepwell_trainer *trainer);

/* Returns a log that writes to the caller's callback, or else to stderr. */
struct log log_of(stepwell_trainer *trainer);

/* ---- Returning to the caller. Each function also fills `out`, unless that is NULL. */

stepwell_code api_return(stepwell_code code, const char *message, stepwell_status *out);
stepwell_code api_succeed(stepwell_status *out);
stepwell_code api_fail(const struct status *failure, stepwell_status *out);

/* ---- Reading the caller's structs */

/* Checks that a struct is not NULL, and that its `size` field is at least `min_size`. */
bool check_size(const void *given, size_t min_size, const char *type, struct status *status);

/* Copies a struct from a caller who may have been built against an older or a newer header. Fields
 * that the caller lacks become zero. Fails if the caller sets a field that we lack. */
bool read_sized(void *ours, size_t size, const void *given, size_t min_size, const char *type,
                struct status *status);
bool read_arrays(const stepwell_arrays *given, struct arrays *arrays, struct status *status);

/* ---- Checking the handle */

/* Fails for a reader. */
bool check_has_rule(const stepwell_trainer *trainer, struct status *status);

/* Checks that the handle is not NULL, and belongs to this process. Each of the next four functions
 * does all that the one before it does, and more. */
bool check_owner(const stepwell_trainer *trainer, struct status *status);

/* Also takes the core back from the progress thread. */
bool acquire_handle(const stepwell_trainer *trainer, struct status *status);

/* Also checks that no call is pending. */
bool acquire_idle(const stepwell_trainer *trainer, struct status *status);

/* Also checks that the trainer has joined, and has not failed. */
bool acquire_member(const stepwell_trainer *trainer, struct status *status);

/* Also reads the call's arrays. */
bool prepare_call(const stepwell_trainer *trainer, const stepwell_arrays *given,
                  struct arrays *arrays, struct status *status);

/* ---- Running a call */

/* Starts the driver. For a trainer, that begins the call that joins the job. */
bool start_driver(stepwell_trainer *trainer, const struct arrays *arrays, struct status *status);

/* Runs the call that has begun, until it ends or for `poll_ms`, and returns its result. */
stepwell_code run_call(stepwell_trainer *trainer, stepwell_status *out);

/* Does the same, but returns as soon as a step has written the first `tensors`. The progress thread
 * then collects the rest. */
stepwell_code run_call_until(stepwell_trainer *trainer, size_t tensors, stepwell_status *out);

/* Updates the caller's stepwell_report, if there is one. */
void fill_report(const stepwell_trainer *trainer);
