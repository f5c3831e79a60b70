/* The processes that call the lead without being members: the library's readers, and stock gRPC
 * clients of the State service. */
#pragma once

#include "tests/simulator/world.h"

void callers_begin(void);
void callers_end(void);

/* Begins the call that a FAULT_* event names. Returns false if every caller is busy. */
bool callers_start(enum sim_event kind);
bool callers_are_idle(void);

/* Deletes the job, as an operator would after a DATA_LOSS error. */
void callers_delete_job(void);
