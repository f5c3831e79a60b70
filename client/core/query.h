/* A query is a call that needs no round, and so no membership. It reads a job's state, or has the
 * job saved. Like a trainer, a query does no I/O, and its owner polls it with the time. */
#pragma once

#include "client/core/deadline.h"
#include "client/core/optimizer_copy.h"
#include "client/core/state_buffers.h"
#include "common/base/log.h"
#include "common/model/data_cursor.h"
#include "common/shm/fd_passing.h"
#include "common/wire/methods.h"
#include "kernels/device.h"

/* Whatever these fields point to must outlive the query. */
struct query_setup {
    const char *job;
    const char *address; /* the lead's */
    uint64_t timeout_ms;
    struct dialler dialler;
    struct log log;
    uint64_t epoch; /* for a member: the job's epoch, as far as the member knows */
    /* For a member: what the lead last said that it was doing. NULL for a reader. */
    const char *activity;
    fd_send_function *pass_fd; /* NULL to use gRPC only */
};

/* Each kind of query has a struct of its own, whose first field is this one. */
struct query {
    const struct query_kind *kind;
    struct query_setup setup;
    struct deadline deadline;
    bool over;
    struct status failure; /* CODE_OK unless the query has failed */
    uint64_t answer;       /* the step that was read, or the id of the checkpoint that was saved */
};

struct query_kind {
    /* Does a bounded amount of work. Returns false once the query has finished or failed. */
    bool (*poll)(struct query *query, uint64_t now_ms, bool *active);
    /* Writes what the query is waiting for. */
    void (*explain)(const struct query *query, char *text, size_t size);
    /* Frees whatever the query owns, but not the query itself. */
    void (*clear)(struct query *query);
};

/* Where to put the job's optimizer state, as for stepwell_fetch_optimizer_state(). */
struct optimizer_outputs {
    const struct state_tensor **tensors;
    size_t *count;
    struct shm **memory;
};

/* What to read. With `weights`, the tensors of `model` are read into that memory, on `device`.
 * With `optimizer`, only the optimizer state is read. With neither, the tensors are consolidated
 * into `state_buffers`. */
struct query_read_setup {
    const struct model *model;
    uint64_t min_step;
    struct state_buffers state_buffers;
    void *const *weights;
    struct device *device;
    void *stream;
    bool *missing;         /* as in stepwell_arrays */
    struct rule_set rules; /* the caller's, whose moments it may name although no tensor has them */
    struct optimizer_outputs optimizer;
    struct data_cursor *cursor; /* if not NULL, it gets a copy of the job's */
};

/* Begins to read one state of the job. Returns NULL on failure. */
struct query *query_read(const struct query_setup *setup, const struct query_read_setup *request,
                         uint64_t now_ms, struct status *status);

/* Begins to have the lead save a checkpoint. `progress` may be NULL. Returns NULL on failure. */
struct query *query_save(const struct query_setup *setup, const Wire__Progress *progress,
                         uint64_t now_ms, struct status *status);

/* Does a bounded amount of work. If it returns true, poll again without waiting. */
bool query_poll(struct query *query, uint64_t now_ms);

/* Frees the query, which may be NULL or unfinished. */
void query_free(struct query *query);

/* Allocates a kind's struct, of `bytes`, and fills in the query at its start. The rest is zero. */
void *query_new(const struct query_kind *kind, size_t bytes, const struct query_setup *setup,
                uint64_t now_ms, struct status *status);
