/* How rclone is run, seen from a script that stands in for it. The real one is never on the PATH.
 */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include <sys/stat.h>
#include <sys/wait.h>

#include "common/text.h"
#include "tests/storage/rig.h"

static struct rig *stand_in(void **state, const char *script)
{
    struct rig *rig = *state;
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
    struct rig *rig = stand_in(state, "");
    assert_int_equal(unlink("rclone"), 0);
    assert_false(archive_probe(rig->archive, &rig->status));
    assert_status(&rig->status, CODE_PRECONDITION, "needs rclone");
    assert_contains(rig->status.message, "install it");
    assert_no_children();
}

static void secrets_travel_in_the_environment_and_the_users_settings_do_not(void **state)
{
    struct rig *rig = stand_in(state, "printf '%s\\n' \"$@\" >arguments; env >environment");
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

static void a_failure_is_told_without_secrets_and_is_not_taken_for_damage(void **state)
{
    struct rig *rig = stand_in(state, "echo noise >&2; echo \"Failed to go: ACCESS, SECRET,\n"
                                      "http://h/?sig=hidden denied\" >&2; exit 3");
    rig_run(rig, KIND(OPEN), "job", 0);
    assert_status(&rig->status, CODE_UNAVAILABLE,
                  "cannot list s3://b/$(a); b/job/: rclone exited with status 3: Failed to go: *, "
                  "*, http://h/* denied; check");
    sample_make(&rig->sample, 1000000, 1);
    rig_write(rig, "job", 1, 0);
    assert_status(&rig->status, CODE_UNAVAILABLE, "shard-0.safetensors: rclone exited");

    stand_in(state, "[ $1 = lsf ] && echo '900;00000001/manifest.json' || kill -9 $$");
    rig_run(rig, KIND(OPEN), "job", 0);
    assert_status(&rig->status, CODE_UNAVAILABLE, "manifest.json: rclone was ended by signal 9");
    assert_int_equal(rig->answer_count, 0);
    assert_no_children();
}

static void cancelling_ends_a_child_that_hangs(void **state)
{
    struct rig *rig = stand_in(state, "trap '' TERM; : >started; exec sleep 600");
    Wire__Errand order = order_of(KIND(LIST), "", 0);
    struct link *link = rig_start(rig, &order);
    while (!file_exists("started"))
        rig_poll(rig);
    link_close(link, NULL);
    rig_settle(rig);
    assert_no_children();
}

static void a_cancelled_upload_never_sees_its_input_end(void **state)
{
    struct rig *rig = stand_in(state, ": >started; while read -r line; do :; done; : >uploaded");
    struct walk walk;
    struct link *link = rig_start_write(rig, "job", 1, 0, &walk);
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
        RIG_TEST(a_failure_is_told_without_secrets_and_is_not_taken_for_damage),
        RIG_TEST(cancelling_ends_a_child_that_hangs),
        RIG_TEST(a_cancelled_upload_never_sees_its_input_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
