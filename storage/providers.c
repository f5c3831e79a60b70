#include "storage/providers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

enum {
    MAX_VALUE_BYTES = 8192
};

/* Returns a variable's value, or `otherwise` if it is unset or empty. */
static const char *getenv_or(const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

/* A setting to be passed as RCLONE_<name>. It is left out if its value is NULL. */
struct provider_setting {
    const char *name;
    const char *value;
    bool secret;
};

/* Adds the settings to the config. The list ends with one that has no name. */
static bool add_settings(struct storage_config *config, const struct provider_setting *list,
                         struct status *status)
{
    for (const struct provider_setting *each = list; each->name; each++) {
        if (!each->value)
            continue;
        struct rclone_setting *setting = &config->settings[config->setting_count];
        if (asprintf(&setting->variable, "RCLONE_%s=%s", each->name, each->value) < 0)
            return fail_memory(status);
        setting->secret = each->secret;
        config->setting_count++;
    }
    return true;
}

static bool check_url(const char *what, const char *url, struct status *status)
{
    if ((strncmp(url, "http://", 7) == 0 || strncmp(url, "https://", 8) == 0) &&
        !memchr(url, '@', strcspn(url, "?")))
        return true;
    return fail(status, CODE_INVALID,
                "%s must start with https:// or http://, and hold no user name or password", what);
}

/* ---- S3 and Google Cloud Storage */

bool provider_s3(struct storage_config *config, const char *endpoint_url, const char *access_key,
                 const char *secret_key, struct status *status)
{
    if (!access_key != !secret_key)
        return fail(status, CODE_INVALID,
                    "the key '%s' is missing; give 'access_key' and 'secret_key', or neither",
                    access_key ? "secret_key" : "access_key");
    const char *endpoint =
        endpoint_url ? endpoint_url
                     : getenv_or("AWS_ENDPOINT_URL_S3", getenv_or("AWS_ENDPOINT_URL", NULL));
    const char *region = getenv_or("AWS_REGION", getenv_or("AWS_DEFAULT_REGION", NULL));
    config->oldest_rclone = (struct rclone_version){60, "S3"};
    if (!access_key && !getenv_or("AWS_ACCESS_KEY_ID", NULL) &&
        getenv_or("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", NULL))
        config->oldest_rclone = (struct rclone_version){66, "EKS Pod Identity"};
    if (endpoint &&
        !check_url(endpoint_url ? "'endpoint_url'" : "AWS_ENDPOINT_URL", endpoint, status))
        return false;
    const struct provider_setting settings[] = {
        {"S3_PROVIDER", .value = endpoint ? "Other" : "AWS"},
        {"S3_ENDPOINT", .value = endpoint},
        {"S3_REGION", .value = region},
        {"CA_CERT", .value = getenv_or("AWS_CA_BUNDLE", NULL)},
        {"S3_ENV_AUTH", .value = access_key ? "false" : "true"},
        {"S3_ACCESS_KEY_ID", .value = access_key, .secret = true},
        {"S3_SECRET_ACCESS_KEY", .value = secret_key, .secret = true},
        {0},
    };
    return add_settings(config, settings, status);
}

bool provider_gcs(struct storage_config *config, struct status *status)
{
    config->oldest_rclone = (struct rclone_version){60, "Google Cloud Storage"};
    const char *emulator = getenv_or("STORAGE_EMULATOR_HOST", NULL);
    if (!emulator) {
        const struct provider_setting settings[] = {{"GCS_ENV_AUTH", .value = "true"}, {0}};
        return add_settings(config, settings, status);
    }
    /* Google's own libraries read the same variable, and send an emulator no credentials either. */
    char endpoint[MAX_VALUE_BYTES];
    text_format(endpoint, sizeof endpoint, "%s%s/storage/v1/",
                strstr(emulator, "://") ? "" : "http://", emulator);
    const struct provider_setting settings[] = {
        {"GCS_ENDPOINT", .value = endpoint},
        {"GCS_ANONYMOUS", .value = "true"},
        {0},
    };
    return add_settings(config, settings, status);
}

/* ---- Azure */

/* How to reach an Azure account, whichever way the user gave it. Any field may be NULL. */
struct azure_access {
    const char *account;
    const char *endpoint;
    const char *key;
    const char *signature; /* a SAS token */
};

static bool set_azure(struct storage_config *config, struct azure_access azure,
                      struct status *status)
{
    /* Before 1.61 rclone sends a key to the wrong host, and creates a container that is missing. */
    config->oldest_rclone = (struct rclone_version){61, "Azure"};
    if (!azure.key && !azure.signature && getenv_or("AZURE_FEDERATED_TOKEN_FILE", NULL))
        config->oldest_rclone = (struct rclone_version){63, "Azure's workload identity"};

    if (azure.signature && !azure.key) {
        char default_endpoint[MAX_VALUE_BYTES];
        text_format(default_endpoint, sizeof default_endpoint, "https://%s.blob.core.windows.net",
                    azure.account ? azure.account : "");
        const char *query = azure.signature[0] == '?' ? azure.signature + 1 : azure.signature;
        char url[2 * MAX_VALUE_BYTES];
        text_format(url, sizeof url, "%s?%s", azure.endpoint ? azure.endpoint : default_endpoint,
                    query);
        const struct provider_setting settings[] = {
            {"AZUREBLOB_SAS_URL", .value = url, .secret = true},
            {0},
        };
        return add_settings(config, settings, status);
    }
    const struct provider_setting settings[] = {
        {"AZUREBLOB_ACCOUNT", .value = azure.account},
        {"AZUREBLOB_ENDPOINT", .value = azure.endpoint},
        {"AZUREBLOB_ENV_AUTH", .value = azure.key ? "false" : "true"},
        {"AZUREBLOB_KEY", .value = azure.key, .secret = true},
        {0},
    };
    return add_settings(config, settings, status);
}

/* Points `*value` into the field if the field is "NAME=value", with a value that is not empty. */
static void take_field(const char *field, const char *name, const char **value)
{
    size_t length = strlen(name);
    if (strncasecmp(field, name, length) == 0 && field[length] == '=' && field[length + 1])
        *value = field + length + 1;
}

/* Parses a connection string, which only the newest releases of rclone can do for themselves.
 * `what` is the key or variable that it came from, for errors. */
static bool use_connection_string(struct storage_config *config, const char *what,
                                  const char *connection_string, struct status *status)
{
    char fields[MAX_VALUE_BYTES];
    text_format(fields, sizeof fields, "%s", connection_string);
    struct azure_access azure = {0};
    const char *protocol = "https";
    const char *suffix = "core.windows.net";
    for (char *rest = fields, *field; (field = strsep(&rest, "; \r\n"));) {
        take_field(field, "AccountName", &azure.account);
        take_field(field, "AccountKey", &azure.key);
        take_field(field, "BlobEndpoint", &azure.endpoint);
        take_field(field, "SharedAccessSignature", &azure.signature);
        take_field(field, "DefaultEndpointsProtocol", &protocol);
        take_field(field, "EndpointSuffix", &suffix);
    }
    bool is_complete = azure.signature && (azure.account || azure.endpoint);
    if (azure.key)
        is_complete = azure.account != NULL;
    if (!is_complete)
        return fail(status, CODE_INVALID,
                    "%s needs AccountName and AccountKey, or BlobEndpoint and "
                    "SharedAccessSignature; copy all of it from Azure's portal",
                    what);
    char endpoint[MAX_VALUE_BYTES];
    if (!azure.endpoint) {
        text_format(endpoint, sizeof endpoint, "%s://%s.blob.%s", protocol, azure.account, suffix);
        azure.endpoint = endpoint;
    }
    return set_azure(config, azure, status);
}

/* Parses an account's URL. The account's name is the URL's path if it has one, as an emulator's
 * does, and otherwise the first label of its host. */
static bool use_account_url(struct storage_config *config, const char *account_url,
                            const char *credential, struct status *status)
{
    if (!check_url("'account_url'", account_url, status))
        return false;
    char endpoint[MAX_VALUE_BYTES];
    text_format(endpoint, sizeof endpoint, "%s", account_url);
    char *query = endpoint;
    strsep(&query, "?");
    const char *host = strstr(endpoint, "://") + 3;
    const char *path = host + strcspn(host, "/");
    const char *start = path[0] && path[1] ? path + 1 : host;
    char account[256];
    text_format(account, sizeof account, "%.*s", (int)strcspn(start, "./:"), start);
    struct azure_access azure = {.account = account, .endpoint = endpoint, .signature = query};
    /* A SAS token is a query of several fields, while a key is base64 and has no '&'. */
    if (credential && strchr(credential, '&'))
        azure.signature = credential;
    else if (credential)
        azure.key = credential;
    return set_azure(config, azure, status);
}

static bool use_azure_environment(struct storage_config *config, struct status *status)
{
    const char *connection_string = getenv_or("AZURE_STORAGE_CONNECTION_STRING", NULL);
    if (connection_string)
        return use_connection_string(config, "AZURE_STORAGE_CONNECTION_STRING", connection_string,
                                     status);
    struct azure_access azure = {
        .account =
            getenv_or("AZURE_STORAGE_ACCOUNT", getenv_or("AZURE_STORAGE_ACCOUNT_NAME", NULL)),
        .key = getenv_or("AZURE_STORAGE_KEY", NULL),
        .signature = getenv_or("AZURE_STORAGE_SAS_TOKEN", NULL),
    };
    if (!azure.account)
        return fail(status, CODE_INVALID,
                    "an azure:// URL does not say which account it is in; set "
                    "AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_ACCOUNT");
    return set_azure(config, azure, status);
}

bool provider_azure(struct storage_config *config, const char *connection_string,
                    const char *account_url, const char *credential, struct status *status)
{
    if (connection_string)
        return use_connection_string(config, "'connection_string'", connection_string, status);
    if (account_url)
        return use_account_url(config, account_url, credential, status);
    return use_azure_environment(config, status);
}
