/* Tests the parsing of --checkpoint-storage and of files of keys. Nothing here reaches a store. */
#include <stdlib.h>

#include "common/base/text.h"
#include "storage/config.h"
#include "tests/storage/rig.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Returns the value's location, retention counts and rclone settings as text, or else why it is
 * refused. A secret setting is marked with a '!'. */
static const char *describe(const char *value)
{
    static char text[2048];
    struct storage_config config;
    struct status status;
    if (storage_config_load(&config, value, &status)) {
        text_format(text, sizeof text, "%s %d/%d/%d%s%s", config.location,
                    (int)config.retention.experiment_best, (int)config.retention.trial_best,
                    (int)config.retention.trial_latest, config.remote[0] ? " " : "", config.remote);
        for (size_t i = 0; i < config.setting_count; i++)
            text_append(text, sizeof text, " %s%s", config.settings[i].secret ? "!" : "",
                        config.settings[i].variable + strlen("RCLONE_"));
    } else {
        assert_int_equal(status.code, CODE_INVALID);
        assert_null(strstr(status.message, "SECRET"));
        text_format(text, sizeof text, "refused: %s", status.message);
    }
    storage_config_free(&config);
    return text;
}

static const char *describe_file(const char *name, const char *text)
{
    file_write(name, text);
    return describe(name);
}

static void a_value_is_a_folder_or_a_url(void **state)
{
    const struct storage_rig *rig = *state;
    char relative[128];
    text_format(relative, sizeof relative, "%s/a b 0/1/2", rig->folder);
    assert_string_equal(describe("./a b/"), relative);
    assert_string_equal(describe("/"), "/ 0/1/2");
    assert_string_equal(describe("s3://b//p/q..r/"),
                        "s3://b/p/q..r 0/1/2 :s3:b/p/q..r S3_PROVIDER=AWS S3_ENV_AUTH=true");
    assert_string_equal(describe("GS://b"), "gs://b 0/1/2 :gcs:b GCS_ENV_AUTH=true");

    const char *refusals[][2] = {
        {"", "is empty"},
        {"~/x", "'~'"},
        {"$HOME/x", "'$'"},
        {"s3:/bucket/x", "two slashes"},
        {"\xff", "not UTF-8"},
        {"ftp://b", "ftp:// is unknown"},
        {"s3://", "bucket must be"},
        {"s3://b,x=y/p", "bucket must be"},
        {"s3://b/p/../q", "'..'"},
        {"s3://key:SECRET@b", "only a bucket and a prefix"},
        {"s3://key:SECRET/SECRET@b", "only a bucket and a prefix"},
        {"azure://c?sig=SECRET", "only a bucket and a prefix"},
        {"azure://c", "AZURE_STORAGE_ACCOUNT"},
        {"absent.yaml", "absent.yaml: it cannot be read"},
    };
    for (size_t i = 0; i < COUNT(refusals); i++)
        assert_contains(describe(refusals[i][0]), refusals[i][1]);
}

static void urls_take_the_rest_from_the_environment(void **state)
{
    (void)state;
    const char *steps[][4] = {
        {"AWS_ENDPOINT_URL", "http://a", "s3://b", "S3_PROVIDER=Other S3_ENDPOINT=http://a"},
        {"AWS_ENDPOINT_URL_S3", "http://s3", "s3://b", "S3_ENDPOINT=http://s3"},
        {"AWS_DEFAULT_REGION", "one", "s3://b", "S3_REGION=one"},
        {"AWS_REGION", "two", "s3://b", "S3_REGION=two"},
        {"AWS_CA_BUNDLE", "/ca.pem", "s3://b", "CA_CERT=/ca.pem"},
        {"STORAGE_EMULATOR_HOST", "h:1", "gs://b", "=http://h:1/storage/v1/ GCS_ANONYMOUS=true"},
        {"AZURE_STORAGE_ACCOUNT", "me", "azure://c/p",
         ":azureblob:c/p AZUREBLOB_ACCOUNT=me AZUREBLOB_ENV_AUTH=true"},
        {"AZURE_STORAGE_SAS_TOKEN", "a&b", "azure://c",
         "!AZUREBLOB_SAS_URL=https://me.blob.core.windows.net?a&b"},
        {"AZURE_STORAGE_KEY", "k", "azure://c", "!AZUREBLOB_KEY=k"},
        {"AZURE_STORAGE_CONNECTION_STRING", "AccountName=x;AccountKey=y", "azure://c", "KEY=y"},
    };
    for (size_t i = 0; i < COUNT(steps); i++) {
        setenv(steps[i][0], steps[i][1], 1);
        assert_contains(describe(steps[i][2]), steps[i][3]);
    }
    clearenv();
}

static void every_key_has_its_effect(void **state)
{
    (void)state;
    const char *cases[][2] = {
        {"{type: shared_fs, host_path: /h/, propagation: rprivate}", "/h 0/1/2"},
        {"{type: shared_fs, host_path: /h, storage_path: s, tensorboard_path: t}", "/h/s 0/1/2"},
        {"{type: shared_fs, host_path: /h, storage_path: /h/s}", "/h/s 0/1/2"},
        {"{type: shared_fs, host_path: /h, checkpoint_path: c, tensorboard_path: t}", "/h/t 0/1/2"},
        {"{type: shared_fs, host_path: /, storage_path: null, checkpoint_path: c}", "/c 0/1/2"},
        {"{type: directory, container_path: /d, save_experiment_best: 4, save_trial_best: 0, "
         "save_trial_latest: 6}",
         "/d 4/0/6"},
        {"{type: s3, bucket: b, prefix: '2024', endpoint_url: 'http://e:1', access_key: A, "
         "secret_key: S}",
         "s3://b/2024 0/1/2 :s3:b/2024 S3_PROVIDER=Other S3_ENDPOINT=http://e:1 S3_ENV_AUTH=false "
         "!S3_ACCESS_KEY_ID=A !S3_SECRET_ACCESS_KEY=S"},
        {"{type: gcs, bucket: b, prefix: /p/}", "gs://b/p 0/1/2 :gcs:b/p GCS_ENV_AUTH=true"},
        {"{type: azure, container: c, connection_string: 'DefaultEndpointsProtocol=https;"
         "AccountName=me;AccountKey=k==;EndpointSuffix=example'}",
         "azure://c 0/1/2 :azureblob:c AZUREBLOB_ACCOUNT=me "
         "AZUREBLOB_ENDPOINT=https://me.blob.example AZUREBLOB_ENV_AUTH=false !AZUREBLOB_KEY=k=="},
        {"{type: azure, container: c, connection_string: "
         "'BlobEndpoint=https://e/;SharedAccessSignature=sv=1&sig=2'}",
         "azure://c 0/1/2 :azureblob:c !AZUREBLOB_SAS_URL=https://e/?sv=1&sig=2"},
        {"{type: azure, container: c, account_url: 'https://me.example'}",
         "azure://c 0/1/2 :azureblob:c AZUREBLOB_ACCOUNT=me AZUREBLOB_ENDPOINT=https://me.example "
         "AZUREBLOB_ENV_AUTH=true"},
        {"{type: azure, container: c, account_url: 'http://127.0.0.1:1/me', credential: k}",
         "azure://c 0/1/2 :azureblob:c AZUREBLOB_ACCOUNT=me "
         "AZUREBLOB_ENDPOINT=http://127.0.0.1:1/me AZUREBLOB_ENV_AUTH=false !AZUREBLOB_KEY=k"},
        {"{type: azure, container: c, account_url: 'https://e', credential: '?sv=1&sig=2'}",
         "azure://c 0/1/2 :azureblob:c !AZUREBLOB_SAS_URL=https://e?sv=1&sig=2"},
        {"{type: azure, container: c, account_url: 'https://e?sv=1&sig=2'}",
         "azure://c 0/1/2 :azureblob:c !AZUREBLOB_SAS_URL=https://e?sv=1&sig=2"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_string_equal(describe_file("keys.yaml", cases[i][0]), cases[i][1]);
}

static void a_whole_experiment_config_works_however_it_was_saved(void **state)
{
    (void)state;
    const char *files[][2] = {
        {"a.YML", "\xef\xbb\xbf---\r\n# mine\r\nname: x\r\nroot: &root /d\r\nsearcher: {a: [1]}\r\n"
                  "checkpoint_storage:\r\n  type: \"directory\" # c\r\n  container_path: *root\r\n"
                  "  save_trial_best: 2\r\n  save_trial_latest:\r\n---\r\n"},
        {"a.json", "\xef\xbb\xbf{\"name\": 1, \"checkpoint_storage\": {\"type\": \"directory\",\r\n"
                   "\"container_path\": \"/d\", \"save_trial_best\": 2}}\n"},
        {"b.json", "{\"type\": \"directory\", \"container_path\": \"/d\", \"save_trial_best\": 2, "
                   "\"save_trial_latest\": null}"},
    };
    for (size_t i = 0; i < COUNT(files); i++)
        assert_string_equal(describe_file(files[i][0], files[i][1]), "/d 0/2/2");
}

static void wrong_keys_are_refused_by_name_and_secrets_are_not_quoted(void **state)
{
    (void)state;
    const char *cases[][2] = {
        {"", "holds no keys"},
        {"checkpoint_storage: s3", "holds no keys"},
        {"bucket: b", "'type' is missing"},
        {"type: hdfs", "'type' is not one"},
        {"type: shared_fs", "'host_path' is missing"},
        {"type: directory", "'container_path' is missing"},
        {"{type: s3, bucket: ''}", "'bucket' is missing"},
        {"type: gcs", "'bucket' is missing"},
        {"type: azure", "'container' is missing"},
        {"{type: gcs, bucket: b, secret_key: SECRET}", "'secret_key' is unknown"},
        {"{type: s3, bucket: b, secret_key:SECRET}", "'secret_key' is unknown"},
        {"type: s3\nbucket: a\nbucket: b", "line 3: the key 'bucket' is given twice"},
        {"checkpoint_storage: {}\ncheckpoint_storage: {}", "'checkpoint_storage' is given twice"},
        {"{type: s3, bucket: [b]}", "'bucket' must be text"},
        {"{type: s3, bucket: 7}", "'bucket' must be text"},
        {"{type: s3, bucket: \"b\\0c\"}", "'bucket' must be text"},
        {"{type: s3, bucket: 's3://b'}", "bucket must be just a name"},
        {"{type: s3, bucket: b, prefix: a/..}", "'prefix' has a '..'"},
        {"{type: s3, bucket: b, secret_key: SECRET}", "'access_key' is missing"},
        {"{type: s3, bucket: b, endpoint_url: 'http://a:SECRET@h'}", "'endpoint_url' must"},
        {"{type: gcs, bucket: b, save_trial_best: -1}", "'save_trial_best' must be a whole"},
        {"{type: gcs, bucket: b, save_trial_latest: '1'}", "'save_trial_latest' must be a whole"},
        {"{type: gcs, bucket: b, save_experiment_best: 1.5}", "'save_experiment_best' must be"},
        {"{type: shared_fs, host_path: h}", "'host_path' is not an absolute path"},
        {"{type: shared_fs, host_path: /h, storage_path: /home}", "'storage_path' must stay"},
        {"{type: shared_fs, host_path: /h, storage_path: a/../../b}", "'storage_path' must stay"},
        {"{type: shared_fs, host_path: /h, checkpoint_path: /h/..}", "'checkpoint_path' must stay"},
        {"{type: azure, container: c}", "one of 'connection_string' and 'account_url'"},
        {"{type: azure, container: c, connection_string: SECRET, account_url: u}", "not both"},
        {"{type: azure, container: c, connection_string: s, credential: SECRET}", "'credential'"},
        {"{type: azure, container: c, connection_string: AccountKey=SECRET}", "needs AccountName"},
        {"{type: azure, container: c, account_url: me}", "'account_url' must start"},
        {"type: s3\n\tsecret_key: SECRET", "line 2"},
        {"a: &a {type: gcs}\ncheckpoint_storage: {<<: *a, bucket: b}",
         "line 2: '<<' is not merged"},
        {"type: s3\n---\ntype: gcs", "more than one YAML document"},
        {"type: \xe9t\xe9", "UTF-8"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_contains(describe_file("keys.yaml", cases[i][0]), cases[i][1]);
    assert_contains(describe_file("a.json", "{\"bucket\": 1,\n\"bucket\": 2}"), "\"bucket\"");
    assert_contains(describe_file("a.json", "{\n\"secret_key\" \"SECRET\"}"), "a.json: line 2");
    assert_contains(describe_file("a.json", "[]"), "holds no keys");
}

int main(void)
{
    clearenv();
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_value_is_a_folder_or_a_url),
        RIG_TEST(urls_take_the_rest_from_the_environment),
        RIG_TEST(every_key_has_its_effect),
        RIG_TEST(a_whole_experiment_config_works_however_it_was_saved),
        RIG_TEST(wrong_keys_are_refused_by_name_and_secrets_are_not_quoted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
