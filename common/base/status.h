/* The one way in which errors are reported. A function that can fail returns false (or NULL). The
 * code that finds the cause fills in the caller's status, with a message that says what went wrong
 * and what to do about it. */
#pragma once

#include <stdbool.h>

/* The values are gRPC's, so a status crosses the wire as it is. */
enum code {
    CODE_OK = 0,
    CODE_CANCELLED = 1,
    CODE_INVALID = 3,
    CODE_DEADLINE = 4,
    CODE_NOT_FOUND = 5,
    CODE_EXISTS = 6,
    CODE_DENIED = 7,
    CODE_EXHAUSTED = 8,
    CODE_PRECONDITION = 9,
    CODE_ABORTED = 10,
    CODE_OUT_OF_RANGE = 11,
    CODE_UNSUPPORTED = 12,
    CODE_INTERNAL = 13,
    CODE_UNAVAILABLE = 14,
    CODE_DATA_LOSS = 15,
    CODE_UNAUTHENTICATED = 16,
    CODE_REJOINED = 100, /* not one of gRPC's, and never sent */
};

enum {
    STATUS_MESSAGE_BYTES = 1020
};

struct status {
    enum code code;
    char message[STATUS_MESSAGE_BYTES];
};

/* Sets the code and the message. The arguments may point into the status's own message, so a caller
 * can add context to an error. */
__attribute__((format(printf, 3, 4))) void status_set(struct status *status, enum code code,
                                                      const char *format, ...);

void status_set_memory(struct status *status);

/* Reports an internal error that names a broken invariant. The name is a sentence that should have
 * been true, such as "a decision needs every shard's vote". */
void status_set_invariant(struct status *status, const char *invariant);

/* These set the status and yield false, as in `return fail(status, code, format, ...)`. They are
 * macros so that static analysers can see the result. */
#define fail(...) (status_set(__VA_ARGS__), false)
#define fail_memory(status) (status_set_memory(status), false)
#define fail_invariant(status, invariant) (status_set_invariant(status, invariant), false)
