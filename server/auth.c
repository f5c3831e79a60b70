#include "server/auth.h"

#include <string.h>

#include "common/wire/methods.h"

bool auth_open(struct auth *auth, const struct settings *settings, struct status *status)
{
    static const char *const flags[ROLES] = {"--read-token-file", "--token-file",
                                             "--shard-token-file"};
    const char *const paths[ROLES] = {settings->read_token_file, settings->token_file,
                                      settings->credentials.token};
    for (size_t role = 0; role < ROLES; role++) {
        if (!tokens_load(&auth->tokens[role], flags[role], paths[role], status))
            return false;
        for (size_t lower = 0; lower < role; lower++)
            for (size_t i = 0; i < auth->tokens[lower].count; i++)
                if (tokens_have(&auth->tokens[role], &auth->tokens[lower].all[i]))
                    return fail(status, CODE_INVALID,
                                "%s and %s have a token in common; give each its own", paths[lower],
                                paths[role]);
    }
    auth->guards_shards = settings->credentials.token || settings_admit_few(settings);
    return true;
}

/* A method that is not listed here writes. Control and Exchange tell by their first frames. */
static enum role role_for(const struct rpc_method *method)
{
    static const struct rpc_method *const reading[] = {
        &METHOD_CONTROL,      &METHOD_EXCHANGE,         &METHOD_GET_STATUS,
        &METHOD_LIST_TENSORS, &METHOD_READ_TENSOR,      &METHOD_GET_GRADIENT_NORMS,
        &METHOD_CONSOLIDATE,  &METHOD_LIST_CHECKPOINTS, &METHOD_VERIFY_CHECKPOINTS,
    };
    for (size_t i = 0; i < sizeof reading / sizeof(void *); i++)
        if (method == reading[i])
            return ROLE_READER;
    if (strncmp(method->path, "/grpc.", strlen("/grpc.")) == 0)
        return ROLE_READER;
    return method == &METHOD_FOLLOW ? ROLE_SHARD : ROLE_TRAINER;
}

bool auth_admit(void *context, const struct rpc_method *method, const struct token *token,
                bool *read_only, struct status *status)
{
    const struct auth *auth = context;
    int role = auth->tokens[ROLE_TRAINER].count > 0 ? -1
               : auth->guards_shards                ? ROLE_TRAINER
                                                    : ROLE_SHARD;
    for (int candidate = 0; candidate < ROLES; candidate++)
        if (tokens_have(&auth->tokens[candidate], token))
            role = candidate;
    if (role < 0)
        return fail(
            status, CODE_UNAUTHENTICATED,
            "%s; set STEPWELL_TOKEN_FILE, or send the header \"authorization: Bearer TOKEN\"",
            *token->text ? "the token is not one of this cluster's" : "this cluster needs a token");
    *read_only = role == ROLE_READER;
    if (role >= (int)role_for(method))
        return true;
    if (role_for(method) == ROLE_SHARD)
        return fail(
            status, CODE_DENIED,
            "only a shard may make this call; give every shard the same --shard-token-file");
    return link_check_writer(&(struct link){.read_only = true}, status);
}
