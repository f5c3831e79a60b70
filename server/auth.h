/* Decides, by its token, whether a call may be made. */
#pragma once

#include "common/grpc/rpc.h"
#include "server/settings.h"

/* Each may do all that the one before may. */
enum role {
    ROLE_READER,
    ROLE_TRAINER,
    ROLE_SHARD,
    ROLES,
};

struct auth {
    struct tokens tokens[ROLES];
    bool guards_shards; /* even if callers need no token */
};

bool auth_open(struct auth *auth, const struct settings *settings, struct status *status);

/* As an rpc_listener's `admit`. */
bool auth_admit(void *auth, const struct rpc_method *method, const struct token *token,
                bool *read_only, struct status *status);
