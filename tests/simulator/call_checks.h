/* The checks that apply to any call of the library, whether a trainer or a reader makes it. */
#pragma once

#include "tests/simulator/state.h"

/* Requires that a state which was read is one that the job has had, from state `since` on. */
void check_read(const struct process *process, const struct model_state *state, size_t since);

/* Requires that an error which the library returned has a cause in this run, and has a message. */
void check_error(const struct process *process, const struct status *error);

/* Requires that a call which was just polled, and is still going on, is within its deadline. */
void check_wait(const struct process *process, uint64_t began_ms);
