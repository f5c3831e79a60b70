/* What a process proves itself with, and whom it trusts, read from files. No message shows a
 * secret, or any part of a file that might be one. */
#pragma once

#include <stddef.h>

#include "common/base/status.h"

enum {
    MIN_TOKEN_BYTES = 16,
    MAX_TOKEN_BYTES = 1023,
    MAX_TOKENS = 8,
};

/* Zero to its end, so that comparing two takes the same time whatever they hold. */
struct token {
    char text[MAX_TOKEN_BYTES + 1];
};

/* A file has one a line, so that an old and a new can both be good for a while. */
struct tokens {
    size_t count;
    struct token all[MAX_TOKENS];
};

/* A NULL path gives none. `what` names the file in errors. */
bool tokens_load(struct tokens *tokens, const char *what, const char *path, struct status *status);

/* In constant time. */
bool tokens_have(const struct tokens *tokens, const struct token *token);

/* Any may be NULL. */
struct credential_files {
    const char *ca; /* with it, calls are made over TLS */
    const char *certificate;
    const char *key;
    const char *server_name; /* to expect in certificates, in place of the host that is dialled */
    const char *token;
};

/* From STEPWELL_TLS_CA and its like. */
struct credential_files credential_files_from_environment(void);

/* Whether "NAME=VALUE" sets one of those, or a server's other token files. */
bool is_credential_variable(const char *entry);

/* All zero is none. It owns its strings. */
struct credentials {
    char *ca;
    char *certificate;
    char *key;
    char *server_name;
    struct token token; /* empty for none */
};

/* On failure they still need freeing. */
bool credentials_load(struct credentials *credentials, const struct credential_files *files,
                      struct status *status);

/* The same, for a process that only makes calls. */
bool credentials_load_caller(struct credentials *credentials, const struct credential_files *files,
                             struct status *status);
void credentials_free(struct credentials *credentials);
