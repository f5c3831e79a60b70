/* A query is a call that needs no round, and so no membership: reading a job's state, or having it
 * saved. Like a trainer, it does no I/O, and its owner polls it with the time. */
#pragma once

#include "client/core/deadline.h"
#include "client/core/state_buffers.h"
#include "common/base/log.h"
#include "common/shm/fd_passing.h"
#include "common/wire/methods.h"
#include "kernels/device.h"

/* What these point to must outlive the query. */
struct query_setup {
    const char *job;
    const char *address;
    uint64_t timeout_ms;
    struct dialler dialler;
    struct log log;
    uint64_t epoch; /* a member's, as far as it knows */
    const char
        *activity; /* what the lead last told a member that it was doing; NULL for a reader */
    fd_passing_function *pass_fd; /* NULL to use gRPC only */
};

/* Each kind is a struct that starts with one. */
struct query {
    const struct query_kind *kind;
    struct query_setup setup;
    struct deadline deadline;
    bool over;
    struct status failure;
    uint64_t answer; /* the step that was read, or the checkpoint's id */
};

struct query_kind {
    /* False once it is over. */
    bool (*poll)(struct query *query, uint64_t now_ms, bool *active);
    void (*explain)(const struct query *query, char *text, size_t size);
    void (*clear)(struct query *query);
};

/* query_save.c. The progress may be NULL. */
struct query *query_save(const struct query_setup *setup, const Wire__Progress *progress,
                         uint64_t now_ms, struct status *status);

/* query_read.c. It reads the tensors of `model`: into `state_buffers` or, on `device`, into
 * `weights`.
 */
struct reading_setup {
    const struct model *model;
    uint64_t min_step;
    struct state_buffers state_buffers;
    void *const *weights; /* NULL to consolidate */
    struct device *device;
    void *stream;
    bool *missing; /* as in stepwell_arrays */
};

struct query *query_read(const struct query_setup *setup, const struct reading_setup *reading,
                         uint64_t now_ms, struct status *status);

/* Does a bounded amount of work. While it returns true, poll again without waiting. */
bool query_poll(struct query *query, uint64_t now_ms);

/* NULL is allowed. */
void query_free(struct query *query);

/* For the kinds: `bytes` of zeros that start with a query. */
void *query_new(const struct query_kind *kind, size_t bytes, const struct query_setup *setup,
                uint64_t now_ms, struct status *status);
