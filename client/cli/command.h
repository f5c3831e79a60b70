/* Describes the commands of the `stepwell` program. Each has a file of its own, and an entry in
 * main.c. */
#pragma once

#include <stdint.h>

#include "common/base/limits.h"
#include "common/base/options.h"
#include "common/grpc/credentials.h"

enum {
    EXIT_USAGE = 2
};

/* The values of all commands' flags. A command reads only the fields of the flags that it
 * declares. */
struct arguments {
    const char *address;
    struct credential_files credentials;
    const char *job;     /* NULL if none was named */
    const char *storage; /* if not NULL, it is read in place of a cluster */
    const char *checkpoint;
    const char *history;
    const char *output;
    const char *dtype;
    uint64_t timeout_ms;
    uint64_t interval_ms;
    uint32_t count;
    uint32_t shards;
    uint32_t trainers; /* 0 if the command is run once, as it is */
    uint32_t max_restarts;
    bool json;
    bool force;
    char **operands; /* ends with NULL */
};

#define ARGUMENT(name) offsetof(struct arguments, name)

/* clang-format off */
/* The flags of every command that calls a cluster. */
#define CLUSTER_FLAGS                                                                    \
    {"address", FLAG_ADDRESS, ARGUMENT(address), "HOST:PORT", DEFAULT_ADDRESS,           \
     .help = "Where the lead, shard 0, is."},                                            \
    {"token-file", FLAG_TEXT, ARGUMENT(credentials.token), "FILE",                       \
     .help = "Holds the token to present."},                                             \
    {"tls-ca", FLAG_TEXT, ARGUMENT(credentials.ca), "FILE",                              \
     .help = "Call over TLS, and trust this authority."},                                \
    {"tls-server-name", FLAG_TEXT, ARGUMENT(credentials.server_name), "NAME",            \
     .help = "The name in the lead's certificate, if that is not its host's."},          \
    {"tls-cert", FLAG_TEXT, ARGUMENT(credentials.certificate), "FILE",                   \
     .help = "The certificate to present, for mutual TLS."},                             \
    {"tls-key", FLAG_TEXT, ARGUMENT(credentials.key), "FILE", .help = "Its key."},       \
    {"timeout", FLAG_SECONDS, ARGUMENT(timeout_ms), "SECONDS", "10", .least = 0.1,       \
     .most = 86400, .no_variable = true, .help = "How long to wait with no answer. Work that makes progress may take longer."}

/* This flag has no variable. Shards and their trainers often share an environment, and the shards'
 * STEPWELL_CHECKPOINT_STORAGE must not make a command read checkpoints in place of the live job. */
#define STORAGE_FLAG                                                                     \
    {"checkpoint-storage", FLAG_TEXT, ARGUMENT(storage), "DIR|URL|FILE",                 \
     .no_variable = true, .help = "Use this storage, as a shard would, and call no cluster."}

#define CHECKPOINT_FLAG(text)                                                            \
    {"checkpoint", FLAG_TEXT, ARGUMENT(checkpoint), "ID|latest", .no_variable = true,    \
     .help = (text)}
/* clang-format on */

struct command {
    const char *name;
    const char *brief; /* for the list of commands */
    struct usage usage;
    /* Returns the program's exit status. If it fills `status`, the user is shown the message. */
    int (*run)(const struct arguments *arguments, struct status *status);
    /* A group of commands has this list, which ends with NULL, in place of flags and `run`. */
    const struct command *const *commands;
};

extern const struct command COMMAND_LOCAL;
extern const struct command COMMAND_STATUS;
extern const struct command COMMAND_TOP;
extern const struct command COMMAND_DELETE;
extern const struct command COMMAND_SAVE;
extern const struct command COMMAND_LIST;
extern const struct command COMMAND_VERIFY;
extern const struct command COMMAND_RESTORE;
extern const struct command COMMAND_DELETE_CHECKPOINT;
extern const struct command COMMAND_EXPORT;
