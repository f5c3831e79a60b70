/* Tests how rclone is run, using a script in its place. The real rclone is never on the PATH. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include <sys/stat.h>
#include <sys/wait.h>

#include "common/base/text.h"
#include "tests/storage/rig.h"

/* Makes `script` the only rclone on the PATH, and opens an S3 storage that will run it. */
static struct storage_rig *use_fake_rclone(void **state, const char *script)
{
    struct storage_rig *rig = *state;
    char text[1024];
    text_format(text, sizeof text, "#!/bin/sh\nPATH=/usr/bin:/bin\n%s\n", script);
    file_write("rclone", text);
    assert_int_equal(chmod("rclone", 0700), 0);
    setenv("PATH", rig->folder, 1);
    file_write("keys.yaml", "{type: s3, bucket: b, prefix: '$(a); b', access_key: ACCESS, "
                            "secret_key: SECRET, endpoint_url: 'http://127.0.0.1:1'}");
    rig_open(rig, "keys.yaml");
    return rig;
}

static void assert_no_children(void)
{
    assert_int_equal(waitpid(-1, NULL, WNOHANG), -1);
    assert_int_equal(errno, ECHILD);
}

static void a_missing_rclone_is_named(void **state)
{
    struct storage_rig *rig = use_fake_rclone(state, "");
    assert_int_equal(unlink("rclone"), 0);
    assert_false(rig_probe(rig, &(uint64_t){0}));
    assert_status(&rig->status, CODE_PRECONDITION, "needs rclone");
    assert_contains(rig->status.message, "install it");
    assert_no_children();
}

static void secrets_travel_in_the_environment_and_the_users_settings_do_not(void **state)
{
    struct storage_rig *rig =
        use_fake_rclone(state, "printf '%s\\n' \"$@\" >arguments; env >environment");
    setenv("RCLONE_DRY_RUN", "true", 1);
    setenv("RCLONE_CONFIG", "/mine", 1);
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_NOT_FOUND);
    char *arguments = file_read("arguments");
    char *environment = file_read("environment");
    assert_contains(arguments, "\n:s3:b/$(a); b/job/\n");
    assert_null(strstr(arguments, "SECRET"));
    assert_contains(environment, "RCLONE_S3_SECRET_ACCESS_KEY=SECRET\n");
    assert_contains(environment, "RCLONE_CONFIG=/dev/null\n");
    assert_null(strstr(environment, "DRY_RUN"));
    free(arguments);
    free(environment);
}

static void a_failure_is_reported_without_secrets_and_is_not_taken_for_damage(void **state)
{
    struct storage_rig *rig =
        use_fake_rclone(state, "echo noise >&2; echo \"Failed to go: ACCESS, SECRET,\n"
                               "http://h/?sig=hidden denied\" >&2; exit 3");
    rig_run(rig, KIND(OPEN), "job", 0);
    assert_status(&rig->status, CODE_UNAVAILABLE,
                  "cannot list s3://b/$(a); b/job/: rclone exited with status 3: Failed to go: *, "
                  "*, http://h/* denied; check");
    sample_make(&rig->sample, 1000000, 1);
    rig_write(rig, "job", 1, 0);
    assert_status(&rig->status, CODE_UNAVAILABLE, "shard-0.safetensors: rclone exited");

    use_fake_rclone(state, "[ $1 = lsf ] && echo '900;00000001/manifest.json' || kill -9 $$");
    rig_run(rig, KIND(OPEN), "job", 0);
    assert_status(&rig->status, CODE_UNAVAILABLE, "manifest.json: rclone was ended by signal 9");
    assert_int_equal(rig->answer_count, 0);
    assert_no_children();
}

static void an_object_that_is_listed_but_not_sent_is_not_damaged(void **state)
{
    struct storage_rig *rig =
        use_fake_rclone(state, "case $3 in --recursive) echo '900;00000001/manifest.json';; "
                               "*00001/) echo '900;manifest.json';; esac");
    rig_run(rig, KIND(OPEN), "job", 0);
    assert_status(&rig->status, CODE_UNAVAILABLE, "manifest.json: it is listed");
    assert_int_equal(rig->answer_count, 0);
}

static void an_old_rclone_is_refused_where_it_cannot_work(void **state)
{
    struct storage_rig *rig = use_fake_rclone(state, "echo rclone v1.59.2");
    rig_run(rig, KIND(CHECK), "", 0);
    assert_status(&rig->status, CODE_PRECONDITION,
                  "needs rclone 1.60 or later for S3, and the one on the PATH is 1.59");
    use_fake_rclone(state, "echo rclone v1.60.1-DEV");
    assert_int_equal(rig_run(rig, KIND(CHECK), "", 0), CODE_OK);

    file_write("azure.yaml",
               "{type: azure, container: c, account_url: 'http://127.0.0.1:1/a', credential: k}");
    rig_open(rig, "azure.yaml");
    assert_false(rig_probe(rig, &(uint64_t){0}));
    assert_status(&rig->status, CODE_PRECONDITION, "needs rclone 1.61 or later for Azure");

    unsetenv("AWS_ACCESS_KEY_ID");
    setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token", 1);
    rig_open(rig, "s3://b");
    unsetenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    rig_run(rig, KIND(CHECK), "", 0);
    assert_status(&rig->status, CODE_PRECONDITION, "1.66 or later for EKS Pod Identity");
}

static void a_silent_store_costs_a_deadline_and_few_processes(void **state)
{
    struct storage_rig *rig = use_fake_rclone(state, "echo >>started; exec sleep 600");
    Wire__StorageRequest request = make_request(KIND(LIST), "job", 0);
    for (size_t running = 1; running <= 4; running += 3) {
        struct link *links[12];
        uint64_t memory_bytes = running == 1 ? 256 << 20 : UINT64_MAX;
        storage_service_set_limits(
            rig->service, (struct storage_service_limits){UINT64_MAX, memory_bytes, "--flag"});
        for (size_t i = 0; i < 12; i++)
            links[i] = rig_start(rig, &request);
        for (struct stat about; stat("started", &about) != 0 || (size_t)about.st_size < running;)
            rig_poll(rig);
        /* A request of another kind need not wait for the listings. Once it has started, every
         * listing has had its chance to start. */
        Wire__StorageRequest opening = make_request(KIND(OPEN), "job", 0);
        struct link *other = rig_start(rig, &opening);
        struct stat about;
        while (stat("started", &about) != 0 || (size_t)about.st_size == running)
            rig_poll(rig);
        assert_int_equal(about.st_size, running + 1);

        storage_service_set_limits(rig->service,
                                   (struct storage_service_limits){50, memory_bytes, "--flag"});
        rig_finish(rig, other);
        assert_status(&rig->status, CODE_DEADLINE,
                      "0.05 s, when asked to list s3://b/$(a); b/job;");
        for (size_t i = 0; i < 12; i++)
            assert_int_equal(rig_finish(rig, links[i]), CODE_DEADLINE);
        rig_open(rig, "keys.yaml");
        assert_no_children();
        assert_int_equal(unlink("started"), 0);
    }
}

static void cancelling_ends_a_child_that_hangs(void **state)
{
    struct storage_rig *rig = use_fake_rclone(state, "trap '' TERM; : >started; exec sleep 600");
    Wire__StorageRequest request = make_request(KIND(LIST), "", 0);
    struct link *link = rig_start(rig, &request);
    while (!file_exists("started"))
        rig_poll(rig);
    link_close(link, NULL);
    rig_poll_until_idle(rig);
    assert_no_children();
}

static void a_cancelled_upload_never_sees_its_input_end(void **state)
{
    struct storage_rig *rig =
        use_fake_rclone(state, ": >started; while read -r line; do :; done; : >uploaded");
    struct span_iter iter;
    struct link *link = rig_start_write(rig, "job", 1, 0, &iter);
    while (!file_exists("started"))
        rig_poll(rig);
    link_close(link, NULL);
    rig_open(rig, "storage");
    assert_no_children();
    assert_false(file_exists("uploaded"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_missing_rclone_is_named),
        RIG_TEST(secrets_travel_in_the_environment_and_the_users_settings_do_not),
        RIG_TEST(a_failure_is_reported_without_secrets_and_is_not_taken_for_damage),
        RIG_TEST(an_object_that_is_listed_but_not_sent_is_not_damaged),
        RIG_TEST(an_old_rclone_is_refused_where_it_cannot_work),
        RIG_TEST(a_silent_store_costs_a_deadline_and_few_processes),
        RIG_TEST(cancelling_ends_a_child_that_hangs),
        RIG_TEST(a_cancelled_upload_never_sees_its_input_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
