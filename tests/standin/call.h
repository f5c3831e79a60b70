/* What every simulated call begins and ends with: the one lock, the thread's context, and errors,
 * whether injected, sticky or the last. All else in the stand-in runs with that lock held. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "tests/standin/settings.h"
#include "tests/standin/standin.h"

extern struct standin_counters counters;

enum needs {
    NEEDS_NOTHING,
    NEEDS_DRIVER,
    /* A runtime call that takes GPU 0's if the thread has none, and reports a sticky error. */
    NEEDS_CONTEXT,
};

/* Takes the lock, and returns the error, if any, that the call must give instead of working.
 * `likely` is the one to inject, or 0 for a call that has no way to fail. Runtime and driver agree
 * on the numbers that we use. */
int call_begin(const char *name, enum needs needs, int likely);

/* Each gives up the lock, and returns `error`. */
cudaError_t call_end(int error);
CUresult call_end_driver(int error);

/* The whole body of a call, whose `work` is an expression that gives its error. */
#define RUNTIME_CALL(needs, likely, work)              \
    int refusal = call_begin(__func__, needs, likely); \
    return call_end(refusal ? refusal : (int)(work))

#define DRIVER_CALL(likely, work)                             \
    int refusal = call_begin(__func__, NEEDS_DRIVER, likely); \
    return call_end_driver(refusal ? refusal : (int)(work))

/* A broken context reports its error here too, but lets go, so that tests can still look for
 * leaks. */
#define RELEASING_CALL(work)                                                   \
    int refusal = call_begin(__func__, NEEDS_CONTEXT, cudaErrorLaunchFailure); \
    int error = !refusal || call_sticky_error() ? (int)(work) : 0;             \
    return call_end(refusal ? refusal : error)

void call_lock(void);
void call_unlock(void);

/* Once there is one, it stays, and queued work is dropped. */
int call_sticky_error(void);

/* Writes an output, for use as `work`. */
static inline int answer(int *output, int value)
{
    if (!output)
        return cudaErrorInvalidValue;
    *output = value;
    return cudaSuccess;
}
