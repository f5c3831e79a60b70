#include "server/auth.h"

#include <string.h>

#include "common/wire/methods.h"

static bool have_token_in_common(const struct tokens *these, const struct tokens *those)
{
    for (size_t i = 0; i < those->count; i++)
        if (tokens_have(these, &those->all[i]))
            return true;
    return false;
}

bool auth_open(struct auth *auth, const struct server_settings *settings, struct status *status)
{
    static const char *const flags[ROLE_COUNT] = {"--read-token-file", "--token-file",
                                                  "--shard-token-file"};
    const char *const paths[ROLE_COUNT] = {settings->read_token_file, settings->token_file,
                                           settings->credentials.token};
    for (size_t role = 0; role < ROLE_COUNT; role++) {
        if (!tokens_load(&auth->tokens[role], flags[role], paths[role], status))
            return false;
        for (size_t lower = 0; lower < role; lower++)
            if (have_token_in_common(&auth->tokens[role], &auth->tokens[lower]))
                return fail(status, CODE_INVALID,
                            "%s and %s have a token in common; give each its own", paths[lower],
                            paths[role]);
    }
    auth->shards_need_token =
        settings->credentials.token || settings_authenticate_callers(settings);
    return true;
}

/* Returns the least role that may call a method. A method that is not listed here is taken to
 * write. Readers and trainers both call Control and Exchange, so for those the core that gets the
 * call checks its first frame against the link's `read_only`. */
static enum auth_role role_needed_for(const struct rpc_method *method)
{
    static const struct rpc_method *const reading[] = {
        &METHOD_CONTROL,      &METHOD_EXCHANGE,         &METHOD_GET_STATUS,
        &METHOD_LIST_TENSORS, &METHOD_READ_TENSOR,      &METHOD_GET_GRADIENT_NORMS,
        &METHOD_CONSOLIDATE,  &METHOD_LIST_CHECKPOINTS, &METHOD_VERIFY_CHECKPOINTS,
    };
    for (size_t i = 0; i < sizeof reading / sizeof(void *); i++)
        if (method == reading[i])
            return ROLE_READER;
    bool is_health_or_reflection = strncmp(method->path, "/grpc.", strlen("/grpc.")) == 0;
    if (is_health_or_reflection)
        return ROLE_READER;
    return method == &METHOD_FOLLOW ? ROLE_SHARD : ROLE_TRAINER;
}

static enum auth_role role_of_caller(const struct auth *auth, const struct token *token)
{
    /* A caller with no known token may do whatever the cluster does not ask a token for. */
    enum auth_role role = ROLE_SHARD;
    if (auth->tokens[ROLE_TRAINER].count > 0)
        role = ROLE_NONE;
    else if (auth->shards_need_token)
        role = ROLE_TRAINER;
    for (enum auth_role candidate = ROLE_READER; candidate < ROLE_COUNT; candidate++)
        if (tokens_have(&auth->tokens[candidate], token))
            role = candidate;
    return role;
}

bool auth_admit(void *context, const struct rpc_method *method, const struct token *token,
                bool *read_only, struct status *status)
{
    enum auth_role role = role_of_caller(context, token);
    if (role == ROLE_NONE)
        return fail(
            status, CODE_UNAUTHENTICATED,
            "%s; set STEPWELL_TOKEN_FILE, or send the header \"authorization: Bearer TOKEN\"",
            *token->text ? "the token is not one of this cluster's" : "this cluster needs a token");
    *read_only = role == ROLE_READER;
    enum auth_role needed = role_needed_for(method);
    if (role >= needed)
        return true;
    if (needed == ROLE_SHARD)
        return fail(
            status, CODE_DENIED,
            "only a shard may make this call; give every shard the same --shard-token-file");
    /* A reader has called a method that writes. It gets the same error as a core would give it. */
    return link_check_writer(&(struct link){.read_only = true}, status);
}
