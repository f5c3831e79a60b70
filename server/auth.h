/* Decides, from the token that comes with a call, whether the call may be made. */
#pragma once

#include "common/grpc/rpc.h"
#include "server/settings.h"

/* Each role may do everything that the roles before it may. */
enum auth_role {
    ROLE_NONE = -1,
    ROLE_READER,
    ROLE_TRAINER,
    ROLE_SHARD,
    ROLE_COUNT,
};

struct auth {
    struct tokens tokens[ROLE_COUNT];
    bool shards_need_token; /* this can be so even if other callers need none */
};

/* Reads the token files. Fails if one token is given two roles. */
bool auth_open(struct auth *auth, const struct server_settings *settings, struct status *status);

/* Serves as an rpc_listener's `admit`, with a struct auth as its context. */
bool auth_admit(void *context, const struct rpc_method *method, const struct token *token,
                bool *read_only, struct status *status);
