/* A read or a save through the library, by a member or by a reader, whose answer is checked against
 * the reference. */
#pragma once

#include "client/core/query.h"
#include "tests/simulator/reference.h"

struct checked_query {
    struct process *process;
    struct query *core; /* NULL between queries */
    bool saves;
    bool fetches; /* it reads the optimizer state, into the next three fields */
    const struct state_tensor *tensors;
    size_t count;
    struct shm *memory;
    size_t start_state; /* the reference's latest state when the query began */
    uint64_t began_ms;
    uint64_t min_step;
    struct data_cursor cursor;
    struct state_view view; /* of `answer` */
    struct model_state answer;

    /* A reader may follow the job: it reads only the weights, several times, into the same memory.
     */
    const struct model *followed; /* NULL unless it does */
    uint32_t reads_left;
    bool missing[TENSORS];
};

/* Begins to read `model`, or sometimes the optimizer state, or to save if `model` is NULL.
 * `activity` is as in query_setup. */
void checked_query_begin(struct checked_query *query, const struct model *model,
                         const char *activity);

/* Polls the query, and checks and ends it once it is over. Returns whether there was anything to
 * do. */
bool checked_query_poll(struct checked_query *query);
void checked_query_end(struct checked_query *query);
