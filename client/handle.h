/* What stands behind a stepwell_trainer, and what every call of stepwell.h does with it: check the
 * arguments and the timing, run what has begun, and answer. */
#pragma once

#include <sys/types.h>

#include "client/driver.h"

/* Each struct's size in the first release that had it. Later fields are optional. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))
#define FIRST_OPTIONS_SIZE (offsetof(stepwell_options, report) + sizeof(stepwell_report *))
#define FIRST_TENSOR_SIZE SIZE_THROUGH(stepwell_tensor, alias_count)
#define FIRST_ARRAYS_SIZE SIZE_THROUGH(stepwell_arrays, stream)
#define FIRST_REPORT_SIZE SIZE_THROUGH(stepwell_report, wants_early)
#define FIRST_RULE_SIZE SIZE_THROUGH(stepwell_rule, scalar)
#define FIRST_STATE_SIZE SIZE_THROUGH(stepwell_state, moment_count)
#define FIRST_PROGRESS_SIZE SIZE_THROUGH(stepwell_progress, extra_bytes)

struct stepwell_trainer {
    pid_t owner;
    struct config config;
    struct optimizer_spec spec;
    uint32_t poll_ms;
    void (*log)(void *context, stepwell_log_level level, const char *line);
    void *log_context;
    stepwell_report *report; /* the caller's, or NULL */
    struct driver *driver;   /* NULL until it joins, or a reader first reads */
    struct query *query;     /* the pending call, if that is one */
    uint64_t *answer;        /* where its answer goes: one of the next two */
    uint64_t step_read;
    uint64_t checkpoint;
    bool resting; /* a step in parts has left the caller to its own work */
    /* For stepwell_get_progress(). */
    const char *metric_names[MAX_METRICS];
    double metric_values[MAX_METRICS];
};

stepwell_code answer(stepwell_code code, const char *message, stepwell_status *out);
stepwell_code conclude(bool ok, const struct status *status, stepwell_status *out);

bool check_size(const void *given, size_t least, const char *type, struct status *status);

/* Copies a struct from a caller who may have been built against an older or a newer header. */
bool read_sized(void *ours, size_t size, const void *given, size_t least, const char *type,
                struct status *status);
bool read_arrays(const stepwell_arrays *given, struct arrays *arrays, struct status *status);

/* Each of these checks what the one before it does, and more. From check_handle() on, they
 * also claim the driver. */
bool check_owner(const stepwell_trainer *trainer, struct status *status);
bool check_handle(const stepwell_trainer *trainer, struct status *status);
bool check_idle(const stepwell_trainer *trainer, struct status *status);
bool check_member(const stepwell_trainer *trainer, struct status *status);

bool is_pending(const stepwell_trainer *trainer);

/* NULL for a reader, and before joining. */
static inline struct trainer *core_of(const stepwell_trainer *trainer)
{
    return trainer->driver ? driver_trainer(trainer->driver) : NULL;
}

void fill_report(const stepwell_trainer *trainer);

/* The caller's log, or else stderr. */
struct log log_of(stepwell_trainer *trainer);

bool start_driver(stepwell_trainer *trainer, const struct arrays *arrays, struct status *status);

/* Runs a call if it `began`, and otherwise answers with why not. */
stepwell_code run(stepwell_trainer *trainer, bool began, const struct status *refusal,
                  stepwell_status *out);

/* Runs a call that has begun. A step is left to a porter once it has written the first `tensors`.
 */
stepwell_code run_until(stepwell_trainer *trainer, size_t tensors, stepwell_status *out);
