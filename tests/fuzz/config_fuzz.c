/* Fuzzes the value of --checkpoint-storage, and the file of keys that it may name. Nothing is
 * contacted.
 *
 * An input is a byte for its form, and then a folder or URL, YAML, or JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "storage/config.h"
#include "tests/fuzz/fuzz.h"

enum config_form {
    FORM_VALUE,
    FORM_YAML,
    FORM_JSON,
    FORM_AZURE_VARIABLE,
    FORMS,
};

static struct input file;

/* The linker sends calls of fopen() here, so that no input can have a real file opened. */
__typeof__(fopen) __real_fopen, __wrap_fopen;

FILE *__wrap_fopen(const char *path, const char *mode)
{
    return file.data && *mode == 'r' ? fmemopen((void *)file.data, file.size, "r")
                                     : __real_fopen(path, mode);
}

static void check_config(const struct storage_config *config)
{
    const char *location = config->location;
    ensure(text_is_utf8(location) && config->setting_count <= MAX_SETTINGS);
    if (!config->remote[0]) {
        ensure(location[0] == '/' && !strstr(location, "//") && !strstr(location, "/./"));
        return;
    }
    /* What stands between the first two colons is all that rclone takes for options. */
    const char *path = strchr(config->remote + 1, ':') + 1;
    ensure(strcspn(config->remote + 1, ",=:") == (size_t)(path - config->remote - 2));
    ensure(strcmp(path, strstr(location, "://") + 3) == 0 && !strstr(path, "/../"));

    struct storage_config again;
    struct status status;
    if (storage_config_load(&again, location, &status))
        ensure(strcmp(again.remote, config->remote) == 0);
    storage_config_free(&again);
}

void target_run(struct input input)
{
    enum config_form form = (enum config_form)(input_byte(&input) % FORMS);
    char *text = strndup((const char *)input.data, input.size);
    ensure(text);
    const char *values[FORMS] = {text, "keys.yaml", "keys.json", "azure://container"};
    static char variable[1 << 14];
    text_format(variable, sizeof variable, "AZURE_STORAGE_CONNECTION_STRING=%s",
                form == FORM_AZURE_VARIABLE ? text : "");
    ensure(putenv(variable) == 0);
    file = input;
    struct storage_config config;
    struct status status;
    if (storage_config_load(&config, values[form], &status))
        check_config(&config);
    else
        ensure(status.code == CODE_INVALID && status.message[0]);
    storage_config_free(&config);
    file.data = NULL;
    free(text);
}

void target_prepare(void)
{
    static const struct {
        uint8_t form;
        const char *text;
    } seeds[] = {
        {FORM_VALUE, "runs/./today"},
        {FORM_VALUE, "s3://bucket/a/b"},
        {FORM_VALUE, "gs://bucket"},
        {FORM_YAML, "type: shared_fs\nhost_path: /mnt\nstorage_path: /mnt/a\npropagation: ~\n"},
        {FORM_YAML, "checkpoint_storage:\n  type: directory\n  container_path: &a /mnt\n---\n"},
        {FORM_YAML, "type: s3\nbucket: b\nprefix: p/q\nendpoint_url: http://127.0.0.1:1\n"
                    "access_key: a\nsecret_key: 's'\nsave_trial_latest: 2 # two\n"},
        {FORM_YAML, "type: azure\ncontainer: c\naccount_url: http://127.0.0.1:1/a?sig=s\n"
                    "credential: sv=1&sig=s\n"},
        {FORM_JSON, "\xef\xbb\xbf{\"checkpoint_storage\": {\"type\": \"gcs\", \"bucket\": \"b\", "
                    "\"save_experiment_best\": 1, \"save_trial_best\": null}}"},
        {FORM_JSON, "{\"type\": \"azure\", \"container\": \"c\", \"connection_string\": "
                    "\"BlobEndpoint=http://127.0.0.1:1;SharedAccessSignature=?sig=s\"}"},
        {FORM_AZURE_VARIABLE,
         "DefaultEndpointsProtocol=http;AccountName=a;AccountKey=k;EndpointSuffix=invalid"},
    };
    for (size_t i = 0; i < COUNT(seeds); i++)
        seed_add(&seeds[i].form, 1, seeds[i].text, strlen(seeds[i].text));
}
