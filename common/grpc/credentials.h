/* Reads a process's TLS certificates and bearer tokens from files. No error message shows a secret,
 * or any part of a file that might be one. */
#pragma once

#include <stddef.h>

#include "common/base/status.h"

enum {
    MIN_TOKEN_BYTES = 16,
    MAX_TOKEN_BYTES = 1023,
    MAX_TOKENS = 8,
};

/* The text is padded with zeros, so that comparing two tokens takes the same time whatever they
 * hold. */
struct token {
    char text[MAX_TOKEN_BYTES + 1];
};

/* The tokens of one file, which has one on each line. Several are allowed so that an old and a new
 * token can both be valid for a while. */
struct tokens {
    size_t count;
    struct token all[MAX_TOKENS];
};

/* Reads a token file. A NULL path gives no tokens. `what` describes the file in errors. */
bool tokens_load(struct tokens *tokens, const char *what, const char *path, struct status *status);

/* Returns whether `token` is among `tokens`, in constant time. */
bool tokens_have(const struct tokens *tokens, const struct token *token);

/* Where to find the credentials. Any field may be NULL. */
struct credential_files {
    const char *ca; /* if given, calls are made over TLS */
    const char *certificate;
    const char *key;
    const char *server_name; /* to expect in certificates, in place of the host that is dialled */
    const char *token;
};

/* Reads the paths from STEPWELL_TLS_CA and the related variables. */
struct credential_files credential_files_from_environment(void);

/* Returns whether the environment entry "NAME=VALUE" sets one of those variables, or names one of a
 * server's other token files. */
bool is_credential_variable(const char *entry);

/* The contents of the files. The struct owns its strings, and all zeros means no credentials. */
struct credentials {
    char *ca;
    char *certificate;
    char *key;
    char *server_name;
    struct token token; /* empty for none */
};

/* Reads the files. The caller frees the credentials even if this fails. */
bool credentials_load(struct credentials *credentials, const struct credential_files *files,
                      struct status *status);

/* As credentials_load(), for a process that only makes calls. It also refuses TLS settings that
 * come without an authority, since they would have no effect. */
bool credentials_load_caller(struct credentials *credentials, const struct credential_files *files,
                             struct status *status);
void credentials_free(struct credentials *credentials);
