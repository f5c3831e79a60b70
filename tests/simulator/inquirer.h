/* The library's queries, for a member or for a reader, and the checks on their answers. */
#pragma once

#include "client/core/query.h"
#include "tests/simulator/cast.h"

struct inquirer {
    struct process *process;
    struct query *query; /* NULL between queries */
    bool saves;
    size_t since; /* the reference's state when it began */
    uint64_t began_ms;
    uint64_t min_step;
    struct view view;
    struct state answer;
};

/* A patient call, as the library makes. The context is the process. */
struct link *dial_patiently(void *process, const char *address, const struct rpc_method *method);

/* `activity` is as in query_setup. With no `model`, it saves. */
void inquirer_begin(struct inquirer *inquirer, const struct model *model, const char *activity);

/* Returns whether there was anything to do. */
bool inquirer_poll(struct inquirer *inquirer);
void inquirer_end(struct inquirer *inquirer);

/* Requires that a state which was read is one that the job has had from `since` on. */
void check_read(const struct process *process, const struct state *state, size_t since);

/* Requires that a failure which the library returned has a cause, and names it. */
void check_error(const struct process *process, const struct status *error);

/* Requires that a call which was just polled, and is still going on, is within its deadline. */
void check_wait(const struct process *process, uint64_t began_ms);
