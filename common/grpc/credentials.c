#include "common/grpc/credentials.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* A system's whole bundle of certificate authorities is about a fifth of this size. */
    MAX_FILE_BYTES = 1 << 20
};

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define BLANKS " \t\r"

static void free_secret(char *text)
{
    if (text)
        explicit_bzero(text, strlen(text));
    free(text);
}

static bool check_text(const char *what, const char *path, const char *text, size_t bytes,
                       struct status *status)
{
    if (bytes > MAX_FILE_BYTES)
        return fail(status, CODE_INVALID,
                    "the %s %s is over the limit of %d bytes; give the right file", what, path,
                    MAX_FILE_BYTES);
    if (strlen(text) != bytes)
        return fail(status, CODE_INVALID, "the %s %s is binary or UTF-16; save it as plain text",
                    what, path);
    return true;
}

/* Returns a file's text without any byte order mark, for the caller to free. The error for a file
 * that cannot be read leaves out the path, in case the user gave the secret itself as the path. */
static char *read_text(const char *what, const char *path, struct status *status)
{
    char *text = malloc(MAX_FILE_BYTES + 2);
    FILE *file = text ? fopen(path, "re") : NULL;
    size_t bytes = 0;
    if (file)
        bytes = fread(text, 1, MAX_FILE_BYTES + 1, file);
    bool was_read = file && !ferror(file);
    if (!was_read)
        status_set(status, CODE_INVALID, "cannot read the %s: %s; %s", what, strerror(errno),
                   errno == EACCES ? "let this process's user read it"
                                   : "give the path of a file, not what it holds");
    if (file)
        fclose(file);
    if (text)
        text[bytes] = '\0';
    if (!was_read || !check_text(what, path, text, bytes, status)) {
        free_secret(text);
        return NULL;
    }
    size_t mark = strlen(BYTE_ORDER_MARK);
    if (strncmp(text, BYTE_ORDER_MARK, mark) == 0)
        memmove(text, text + mark, bytes - mark + 1);
    return text;
}

/* ---- Tokens */

/* Adds the token on one line of a file, unless the line is blank or a comment. */
static bool add_token(struct tokens *tokens, const char *line, const char *path,
                      struct status *status)
{
    line += strspn(line, BLANKS);
    if (!*line || *line == '#')
        return true;
    size_t bytes = 0;
    while (line[bytes] > ' ' && line[bytes] <= '~')
        bytes++;
    if (line[bytes + strspn(line + bytes, BLANKS)] || bytes < MIN_TOKEN_BYTES ||
        bytes > MAX_TOKEN_BYTES)
        return fail(status, CODE_INVALID,
                    "a token in %s is not %d to %d ASCII characters with no space; `openssl rand "
                    "-hex 32` makes one",
                    path, MIN_TOKEN_BYTES, MAX_TOKEN_BYTES);
    if (tokens->count == MAX_TOKENS)
        return fail(status, CODE_INVALID, "%s has over %d tokens; remove the old ones", path,
                    MAX_TOKENS);
    memcpy(tokens->all[tokens->count++].text, line, bytes);
    return true;
}

bool tokens_load(struct tokens *tokens, const char *what, const char *path, struct status *status)
{
    memset(tokens, 0, sizeof *tokens);
    if (!path)
        return true;
    char *text = read_text(what, path, status);
    if (!text)
        return false;
    size_t bytes = strlen(text);
    bool ok = true;
    for (char *rest = text; ok && rest;)
        ok = add_token(tokens, strsep(&rest, "\n"), path, status);
    explicit_bzero(text, bytes);
    free(text);
    if (!ok)
        return false;
    if (tokens->count == 0)
        return fail(status, CODE_INVALID, "%s has no token; `openssl rand -hex 32` makes one",
                    path);
    return true;
}

bool tokens_have(const struct tokens *tokens, const struct token *token)
{
    bool found = false;
    for (size_t i = 0; i < tokens->count; i++) {
        volatile unsigned char difference = 0;
        for (size_t k = 0; k < sizeof token->text; k++)
            difference |= (unsigned char)(tokens->all[i].text[k] ^ token->text[k]);
        found |= difference == 0;
    }
    return found;
}

/* ---- Credentials */

static const char *nonempty_variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

struct credential_files credential_files_from_environment(void)
{
    return (struct credential_files){
        nonempty_variable("STEPWELL_TLS_CA"), nonempty_variable("STEPWELL_TLS_CERT"),
        nonempty_variable("STEPWELL_TLS_KEY"), nonempty_variable("STEPWELL_TLS_SERVER_NAME"),
        nonempty_variable("STEPWELL_TOKEN_FILE")};
}

bool is_credential_variable(const char *entry)
{
    static const char *const prefixes[] = {
        "STEPWELL_TLS_",
        "STEPWELL_TOKEN_FILE=", "STEPWELL_READ_TOKEN_FILE=", "STEPWELL_SHARD_TOKEN_FILE="};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (strncmp(entry, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

static bool load_pem(char **pem, const char *what, const char *path, const char *label,
                     struct status *status)
{
    if (!path)
        return true;
    *pem = read_text(what, path, status);
    if (!*pem)
        return false;
    if (strstr(*pem, "ENCRYPTED"))
        return fail(status, CODE_INVALID, "the %s %s has a passphrase; give one without", what,
                    path);
    if (!strstr(*pem, label))
        return fail(status, CODE_INVALID,
                    "the %s %s has no line that ends with \"%s\"; give it in PEM", what, path,
                    label);
    return true;
}

bool credentials_load(struct credentials *credentials, const struct credential_files *files,
                      struct status *status)
{
    *credentials = (struct credentials){0};
    if (!files->certificate != !files->key)
        return fail(status, CODE_INVALID,
                    "a TLS certificate and its key go together; give both STEPWELL_TLS_CERT and "
                    "STEPWELL_TLS_KEY, or their flags");
    if (!load_pem(&credentials->ca, "TLS authority", files->ca, "CERTIFICATE-----", status))
        return false;
    if (!load_pem(&credentials->certificate, "TLS certificate", files->certificate,
                  "CERTIFICATE-----", status))
        return false;
    if (!load_pem(&credentials->key, "TLS key", files->key, "PRIVATE KEY-----", status))
        return false;

    struct tokens tokens;
    bool loaded = tokens_load(&tokens, "token file", files->token, status);
    if (loaded)
        credentials->token = tokens.all[0];
    explicit_bzero(&tokens, sizeof tokens);
    if (!loaded)
        return false;

    if (files->server_name) {
        credentials->server_name = strdup(files->server_name);
        if (!credentials->server_name)
            return fail_memory(status);
    }
    return true;
}

bool credentials_load_caller(struct credentials *credentials, const struct credential_files *files,
                             struct status *status)
{
    if (!credentials_load(credentials, files, status))
        return false;
    if (!files->ca && (files->certificate || files->server_name))
        return fail(status, CODE_INVALID,
                    "TLS needs an authority by which to trust the shards; set STEPWELL_TLS_CA");
    return true;
}

void credentials_free(struct credentials *credentials)
{
    free(credentials->ca);
    free(credentials->certificate);
    free_secret(credentials->key);
    free(credentials->server_name);
    explicit_bzero(credentials, sizeof *credentials);
}
