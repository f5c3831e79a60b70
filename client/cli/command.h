/* A command of the `stepwell` program. Each has a file of its own, and a row in main.c. */
#pragma once

#include <stdint.h>

#include "common/limits.h"
#include "common/options.h"

enum {
    EXIT_USAGE = 2
};

/* Every command's flags. Each reads only those that it declares. */
struct arguments {
    const char *address;
    const char *job; /* NULL if none was named */
    uint64_t timeout_ms;
    uint32_t shards;
    bool json;
    bool force;
    char **operands; /* ends with NULL */
};

#define ARGUMENT(name) offsetof(struct arguments, name)

/* clang-format off */
/* For every command that calls a cluster. */
#define CLUSTER_FLAGS                                                                    \
    {"address", FLAG_ADDRESS, ARGUMENT(address), "HOST:PORT", DEFAULT_ADDRESS,           \
     .help = "Where the lead, shard 0, is."},                                            \
    {"timeout", FLAG_SECONDS, ARGUMENT(timeout_ms), "SECONDS", "10", .least = 0.1,       \
     .most = 86400, .no_variable = true, .help = "How long to wait for the answer."}
/* clang-format on */

struct command {
    const char *name;
    const char *brief; /* for the list of commands */
    struct usage usage;
    /* Returns the program's exit status. If it fills `status`, the user is shown the message. */
    int (*run)(const struct arguments *arguments, struct status *status);
};

extern const struct command COMMAND_LOCAL;
extern const struct command COMMAND_STATUS;
extern const struct command COMMAND_DELETE;
