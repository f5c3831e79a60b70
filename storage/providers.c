#include "storage/providers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

enum {
    MAX_VALUE_BYTES = 8192
};

static const char *environment(const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static bool add(struct storage_config *config, const char *name, const char *value, bool secret,
                struct status *status)
{
    if (!value)
        return true;
    struct setting *setting = &config->settings[config->setting_count];
    if (asprintf(&setting->variable, "RCLONE_%s=%s", name, value) < 0)
        return fail_memory(status);
    setting->secret = secret;
    config->setting_count++;
    return true;
}

static bool set(struct storage_config *config, const char *name, const char *value,
                struct status *status)
{
    return add(config, name, value, false, status);
}

static bool set_secret(struct storage_config *config, const char *name, const char *value,
                       struct status *status)
{
    return add(config, name, value, true, status);
}

static bool check_url(const char *what, const char *url, struct status *status)
{
    if ((strncmp(url, "http://", 7) == 0 || strncmp(url, "https://", 8) == 0) &&
        !memchr(url, '@', strcspn(url, "?")))
        return true;
    return fail(status, CODE_INVALID,
                "%s must start with https:// or http://, and hold no user name or password", what);
}

bool provider_s3(struct storage_config *config, const char *endpoint_url, const char *access_key,
                 const char *secret_key, struct status *status)
{
    if (!access_key != !secret_key)
        return fail(status, CODE_INVALID,
                    "the key '%s' is missing; give 'access_key' and 'secret_key', or neither",
                    access_key ? "secret_key" : "access_key");
    const char *endpoint =
        endpoint_url ? endpoint_url
                     : environment("AWS_ENDPOINT_URL_S3", environment("AWS_ENDPOINT_URL", NULL));
    const char *region = environment("AWS_REGION", environment("AWS_DEFAULT_REGION", NULL));
    config->rclone = (struct rclone_need){60, "S3"};
    if (!access_key && !environment("AWS_ACCESS_KEY_ID", NULL) &&
        environment("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", NULL))
        config->rclone = (struct rclone_need){66, "EKS Pod Identity"};
    return (!endpoint ||
            check_url(endpoint_url ? "'endpoint_url'" : "AWS_ENDPOINT_URL", endpoint, status)) &&
           set(config, "S3_PROVIDER", endpoint ? "Other" : "AWS", status) &&
           set(config, "S3_ENDPOINT", endpoint, status) &&
           set(config, "S3_REGION", region, status) &&
           set(config, "CA_CERT", environment("AWS_CA_BUNDLE", NULL), status) &&
           set(config, "S3_ENV_AUTH", access_key ? "false" : "true", status) &&
           set_secret(config, "S3_ACCESS_KEY_ID", access_key, status) &&
           set_secret(config, "S3_SECRET_ACCESS_KEY", secret_key, status);
}

/* Google's own libraries read the same variable, and then send no credentials either. */
bool provider_gcs(struct storage_config *config, struct status *status)
{
    const char *emulator = environment("STORAGE_EMULATOR_HOST", NULL);
    config->rclone = (struct rclone_need){60, "Google Cloud Storage"};
    if (!emulator)
        return set(config, "GCS_ENV_AUTH", "true", status);
    char endpoint[MAX_VALUE_BYTES];
    text_format(endpoint, sizeof endpoint, "%s%s/storage/v1/",
                strstr(emulator, "://") ? "" : "http://", emulator);
    return set(config, "GCS_ENDPOINT", endpoint, status) &&
           set(config, "GCS_ANONYMOUS", "true", status);
}

/* ---- Azure */

struct azure {
    const char *account;
    const char *endpoint;
    const char *key;
    const char *signature;
};

static bool set_azure(struct storage_config *config, struct azure azure, struct status *status)
{
    /* Before 1.61 it sends a key to the wrong host, and makes a container that is missing. */
    config->rclone = (struct rclone_need){61, "Azure"};
    if (!azure.key && !azure.signature && environment("AZURE_FEDERATED_TOKEN_FILE", NULL))
        config->rclone = (struct rclone_need){63, "Azure's workload identity"};
    char usual[MAX_VALUE_BYTES];
    text_format(usual, sizeof usual, "https://%s.blob.core.windows.net",
                azure.account ? azure.account : "");
    if (azure.signature && !azure.key) {
        char url[2 * MAX_VALUE_BYTES];
        text_format(url, sizeof url, "%s?%s", azure.endpoint ? azure.endpoint : usual,
                    azure.signature + (azure.signature[0] == '?'));
        return set_secret(config, "AZUREBLOB_SAS_URL", url, status);
    }
    return set(config, "AZUREBLOB_ACCOUNT", azure.account, status) &&
           set(config, "AZUREBLOB_ENDPOINT", azure.endpoint, status) &&
           set(config, "AZUREBLOB_ENV_AUTH", azure.key ? "false" : "true", status) &&
           set_secret(config, "AZUREBLOB_KEY", azure.key, status);
}

static void take_field(const char *field, const char *name, const char **value)
{
    size_t length = strlen(name);
    if (strncasecmp(field, name, length) == 0 && field[length] == '=' && field[length + 1])
        *value = field + length + 1;
}

/* Only the newest releases of rclone read one for themselves. */
static bool use_connection_string(struct storage_config *config, const char *what,
                                  const char *connection_string, struct status *status)
{
    char fields[MAX_VALUE_BYTES];
    text_format(fields, sizeof fields, "%s", connection_string);
    struct azure azure = {0};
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
    if (azure.key ? !azure.account : !azure.signature || (!azure.account && !azure.endpoint))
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

/* The account is the host's first label or, as emulators have it, the path. */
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
    struct azure azure = {.account = account, .endpoint = endpoint, .signature = query};
    if (credential)
        *(strchr(credential, '&') ? &azure.signature : &azure.key) = credential;
    return set_azure(config, azure, status);
}

static bool use_azure_environment(struct storage_config *config, struct status *status)
{
    const char *connection_string = environment("AZURE_STORAGE_CONNECTION_STRING", NULL);
    if (connection_string)
        return use_connection_string(config, "AZURE_STORAGE_CONNECTION_STRING", connection_string,
                                     status);
    struct azure azure = {
        .account =
            environment("AZURE_STORAGE_ACCOUNT", environment("AZURE_STORAGE_ACCOUNT_NAME", NULL)),
        .key = environment("AZURE_STORAGE_KEY", NULL),
        .signature = environment("AZURE_STORAGE_SAS_TOKEN", NULL),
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
    return account_url ? use_account_url(config, account_url, credential, status)
                       : use_azure_environment(config, status);
}
