#include "storage/config.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/stat.h>

#include "common/base/text.h"
#include "storage/keys.h"
#include "storage/providers.h"

#define BUCKET_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

enum {
    MAX_TYPE_KEYS = 6
};

/* One value of the key `type`. */
struct storage_type {
    const char *name;
    const char *keys[MAX_TYPE_KEYS + 1]; /* ended by NULL; the first is required */
    const char *scheme;                  /* of its URLs, or NULL for a folder */
    const char *backend;                 /* rclone's name for the store */
    /* Applies the keys that are particular to the type. `keys` is NULL if the user gave a URL. */
    bool (*apply)(struct storage_config *config, const json_t *keys, struct status *status);
};

/* Returns a key's text, or NULL if the key is absent, null or empty. */
static const char *get_text(const json_t *keys, const char *key)
{
    const char *text = json_string_value(json_object_get(keys, key));
    return text && *text ? text : NULL;
}

/* ---- Locations */

/* Returns whether any component of the path is "..". */
static bool has_dot_dot(const char *path)
{
    for (const char *dots = path; (dots = strstr(dots, "..")); dots++)
        if ((dots == path || dots[-1] == '/') && (dots[2] == '/' || !dots[2]))
            return true;
    return false;
}

/* Appends the components of `path` to the location, leaving out any that is empty or ".". */
static bool append_path(char location[MAX_LOCATION_BYTES + 1], const char *path,
                        struct status *status)
{
    if (!text_is_utf8(path))
        return fail(status, CODE_INVALID, "the path is not UTF-8; rename it");
    if (strlen(location) + 1 + strlen(path) > MAX_LOCATION_BYTES)
        return fail(status, CODE_INVALID, "the path is over the limit of %d bytes; shorten it",
                    MAX_LOCATION_BYTES);
    while (*path) {
        size_t length = strcspn(path, "/");
        if (length > 1 || (length == 1 && *path != '.'))
            text_append(location, MAX_LOCATION_BYTES + 1, "/%.*s", (int)length, path);
        path += length;
        if (*path == '/')
            path++;
    }
    return true;
}

static bool set_folder(struct storage_config *config, const char *path, struct status *status)
{
    if (path[0] == '~' || path[0] == '$')
        return fail(status, CODE_INVALID,
                    "the shell has not expanded its '%c'; give the whole path", path[0]);
    /* Python's pathlib turns the URL "s3://bucket" into "s3:/bucket". */
    size_t first_length = strcspn(path, "/");
    if (first_length > 0 && path[first_length - 1] == ':' && path[first_length])
        return fail(status, CODE_INVALID,
                    "a URL has two slashes after its colon; if a folder is meant, begin with './'");
    struct stat about;
    if (stat(path, &about) == 0 && !S_ISDIR(about.st_mode))
        return fail(
            status, CODE_INVALID,
            "it is a file, not a folder; the name of a file of keys must end in .yaml, .yml "
            "or .json");
    char current[MAX_LOCATION_BYTES] = "";
    if (path[0] != '/' && !getcwd(current, sizeof current))
        return fail(status, CODE_INVALID,
                    "the current folder cannot be found: %s; give the whole path", strerror(errno));
    if (!append_path(config->location, current, status))
        return false;
    return append_path(config->location, path, status);
}

/* Sets the location and the remote of an object store. `bucket` need not end at `bucket_bytes`. */
static bool set_bucket(struct storage_config *config, const struct storage_type *type,
                       const char *bucket, size_t bucket_bytes, const char *prefix,
                       struct status *status)
{
    if (bucket_bytes == 0 || strspn(bucket, BUCKET_LETTERS) < bucket_bytes || bucket[0] == '.')
        return fail(status, CODE_INVALID,
                    "the %s must be just a name, of letters, digits, '.', '_' and '-'",
                    type->keys[0]);
    if (has_dot_dot(prefix))
        return fail(status, CODE_INVALID, "the 'prefix' has a '..' in it; take that out");
    text_format(config->location, sizeof config->location, "%s://%.*s", type->scheme,
                (int)bucket_bytes, bucket);
    if (!append_path(config->location, prefix, status))
        return false;
    text_format(config->remote, sizeof config->remote, ":%s:%s", type->backend,
                strstr(config->location, "://") + 3);
    return true;
}

/* ---- The types of storage */

static bool set_absolute(struct storage_config *config, const json_t *keys, const char *key,
                         struct status *status)
{
    if (get_text(keys, key)[0] != '/')
        return fail(status, CODE_INVALID, "'%s' is not an absolute path; start it with '/'", key);
    return append_path(config->location, get_text(keys, key), status);
}

static bool apply_shared_fs(struct storage_config *config, const json_t *keys,
                            struct status *status)
{
    const char *key = "storage_path";
    if (!get_text(keys, key))
        key = "tensorboard_path";
    if (!get_text(keys, key))
        key = "checkpoint_path";
    const char *path = get_text(keys, key);
    if (!set_absolute(config, keys, "host_path", status))
        return false;
    if (!path)
        return true;

    /* The path is relative to host_path, or is absolute and inside it. */
    char host[MAX_LOCATION_BYTES + 1];
    size_t length = (size_t)(stpcpy(host, config->location) - host);
    if (path[0] == '/')
        config->location[0] = '\0';
    if (!append_path(config->location, path, status))
        return false;
    const char *rest = config->location + length;
    if (strncmp(config->location, host, length) != 0 || (*rest && *rest != '/') ||
        has_dot_dot(rest))
        return fail(status, CODE_INVALID,
                    "'%s' must stay inside 'host_path'; make it relative, with no '..'", key);
    return true;
}

static bool apply_directory(struct storage_config *config, const json_t *keys,
                            struct status *status)
{
    return set_absolute(config, keys, "container_path", status);
}

static bool apply_s3(struct storage_config *config, const json_t *keys, struct status *status)
{
    return provider_s3(config, get_text(keys, "endpoint_url"), get_text(keys, "access_key"),
                       get_text(keys, "secret_key"), status);
}

static bool apply_gcs(struct storage_config *config, const json_t *keys, struct status *status)
{
    (void)keys;
    return provider_gcs(config, status);
}

static bool apply_azure(struct storage_config *config, const json_t *keys, struct status *status)
{
    const char *connection_string = get_text(keys, "connection_string");
    const char *account_url = get_text(keys, "account_url");
    const char *credential = get_text(keys, "credential");
    if (keys && !connection_string == !account_url)
        return fail(status, CODE_INVALID, "give one of 'connection_string' and 'account_url'%s",
                    account_url ? ", not both" : "");
    if (credential && !account_url)
        return fail(status, CODE_INVALID, "'credential' goes only with 'account_url'; take it out");
    return provider_azure(config, connection_string, account_url, credential, status);
}

static const struct storage_type types[] = {
    {.name = "shared_fs",
     .keys = {"host_path", "storage_path", "tensorboard_path", "checkpoint_path", "propagation",
              "container_path"},
     .apply = apply_shared_fs},
    {.name = "directory", .keys = {"container_path"}, .apply = apply_directory},
    {.name = "s3",
     .keys = {"bucket", "prefix", "endpoint_url", "access_key", "secret_key"},
     .scheme = "s3",
     .backend = "s3",
     .apply = apply_s3},
    {.name = "gcs",
     .keys = {"bucket", "prefix"},
     .scheme = "gs",
     .backend = "gcs",
     .apply = apply_gcs},
    {.name = "azure",
     .keys = {"container", "connection_string", "account_url", "credential"},
     .scheme = "azure",
     .backend = "azureblob",
     .apply = apply_azure},
    {0},
};

/* ---- Files of keys */

/* Returns the retention count that a key sets, or NULL if the key is not one of those. */
static uint64_t *find_count(struct retention *counts, const char *key)
{
    if (strcmp(key, "save_experiment_best") == 0)
        return &counts->experiment_best;
    if (strcmp(key, "save_trial_best") == 0)
        return &counts->trial_best;
    if (strcmp(key, "save_trial_latest") == 0)
        return &counts->trial_latest;
    return NULL;
}

static bool set_count(uint64_t *count, const char *key, const json_t *value, struct status *status)
{
    if (json_is_null(value))
        return true;
    if (!json_is_integer(value) || json_integer_value(value) < 0)
        return fail(status, CODE_INVALID, "'%s' must be a whole number from 0, with no quotes",
                    key);
    *count = (uint64_t)json_integer_value(value);
    return true;
}

/* Checks that a value is null or text, and that it holds no ${NAME} or $NAME which the user expects
 * to be expanded. */
static bool check_text(const char *key, const json_t *value, struct status *status)
{
    if (json_is_null(value))
        return true;
    const char *text = json_string_value(value);
    if (!text || strlen(text) != json_string_length(value))
        return fail(status, CODE_INVALID, "'%s' must be text; put it in quotes", key);

    /* A secret may hold any character, so only paths and prefixes are checked for variables. */
    if (!strstr(key, "_path") && strcmp(key, "prefix") != 0)
        return true;
    for (const char *sign = text; (sign = strchr(sign, '$')); sign++)
        if (sign[1] == '{' || (sign[1] >= 'A' && sign[1] <= 'Z'))
            return fail(
                status, CODE_INVALID,
                "'%s' has %.*s, but variables are not expanded in a file of keys; write "
                "the value out or, if that is the real name, give the path or the URL itself "
                "in place of the file",
                key, (int)strcspn(sign, "/"), sign);
    return true;
}

/* Checks that the type has this key, and that the value suits it. */
static bool check_key(const struct storage_type *type, const char *key, const json_t *value,
                      struct status *status)
{
    char known[160] = "";
    for (const char *const *name = type->keys; *name; name++) {
        if (strcmp(key, *name) == 0)
            return check_text(key, value, status);
        text_append(known, sizeof known, "%s, ", *name);
    }
    /* If the user left out the space after the colon, the key includes its value, which may be a
     * secret. So only the part before the colon is quoted. */
    return fail(status, CODE_INVALID,
                "the key '%.*s' is unknown; the type %s has %ssave_experiment_best, "
                "save_trial_best and save_trial_latest",
                (int)strcspn(key, ":="), key, type->name, known);
}

static bool apply_keys(struct storage_config *config, json_t *keys, struct status *status)
{
    const char *name = get_text(keys, "type");
    const struct storage_type *type = types;
    while (type->name && (!name || strcmp(name, type->name) != 0))
        type++;
    if (!type->name)
        return fail(status, CODE_INVALID,
                    "the key 'type' is %s; make it shared_fs, directory, s3, gcs or azure",
                    json_object_get(keys, "type") ? "not one that Stepwell has" : "missing");

    for (void *item = json_object_iter(keys); item; item = json_object_iter_next(keys, item)) {
        const char *key = json_object_iter_key(item);
        const json_t *value = json_object_iter_value(item);
        uint64_t *count = find_count(&config->retention, key);
        if (count) {
            if (!set_count(count, key, value, status))
                return false;
        } else if (strcmp(key, "type") != 0 && !check_key(type, key, value, status)) {
            return false;
        }
    }

    const char *place = get_text(keys, type->keys[0]);
    if (!place)
        return fail(status, CODE_INVALID, "the key '%s' is missing; the type %s needs it",
                    type->keys[0], type->name);
    const char *prefix = get_text(keys, "prefix");
    if (type->scheme &&
        !set_bucket(config, type, place, strlen(place), prefix ? prefix : "", status))
        return false;
    return type->apply(config, keys, status);
}

static bool is_storage_key(const char *key)
{
    bool found = find_count(&(struct retention){0}, key) != NULL;
    for (const struct storage_type *type = types; type->name; type++)
        for (const char *const *name = type->keys; *name; name++)
            found |= strcmp(key, *name) == 0;
    return found;
}

static bool load_file(struct storage_config *config, const char *path, struct status *status)
{
    json_t *keys = keys_read(path, is_storage_key, status);
    if (!keys)
        return false;
    bool ok = apply_keys(config, keys, status);
    json_decref(keys);
    return ok;
}

/* ---- The flag's value */

static bool load_url(struct storage_config *config, const char *url, struct status *status)
{
    const char *bucket = strstr(url, "://") + 3;
    size_t scheme_bytes = (size_t)(bucket - 3 - url);
    size_t bucket_bytes = strcspn(bucket, "/");
    if (strchr(bucket, '?') || memchr(bucket, '@', bucket_bytes) ||
        memchr(bucket, ':', bucket_bytes))
        return fail(status, CODE_INVALID,
                    "it may hold only a bucket and a prefix; put credentials and endpoints in the "
                    "environment, or in a file of keys");
    for (const struct storage_type *type = types; type->name; type++) {
        if (!type->scheme || strlen(type->scheme) != scheme_bytes ||
            strncasecmp(url, type->scheme, scheme_bytes) != 0)
            continue;
        if (!set_bucket(config, type, bucket, bucket_bytes, bucket + bucket_bytes, status))
            return false;
        return type->apply(config, NULL, status);
    }
    return fail(status, CODE_INVALID,
                "%.*s:// is unknown; use s3://, gs://, azure://, or the path of a folder",
                (int)scheme_bytes, url);
}

bool storage_config_load(struct storage_config *config, const char *value, struct status *status)
{
    *config = (struct storage_config){.retention = {.trial_best = 1, .trial_latest = 2}};
    if (!*value)
        return fail(status, CODE_INVALID,
                    "the checkpoint storage is empty; give a folder, a URL or a file of keys");
    if (strstr(value, "://")) {
        /* The error does not quote the URL, which may hold a secret. */
        if (!load_url(config, value, status))
            return fail(status, status->code, "the checkpoint storage's URL: %s", status->message);
        return true;
    }
    bool ok =
        keys_is_file(value) ? load_file(config, value, status) : set_folder(config, value, status);
    if (!ok)
        return fail(status, status->code, "the checkpoint storage %.400s: %s", value,
                    status->message);
    if (!config->location[0])
        config->location[0] = '/'; /* the root has no components to append */
    return true;
}

void storage_config_free(struct storage_config *config)
{
    while (config->setting_count > 0)
        free(config->settings[--config->setting_count].variable);
}
