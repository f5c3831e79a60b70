/* Runs storage requests against a real object store. test_object_stores.py starts the store, and
 * runs this program with an empty storage in it as the argument. */
#include "tests/storage/rig.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/prctl.h>
#include <sys/wait.h>

static const char *storage;

static struct storage_rig *open_bucket(void **state)
{
    rig_open(*state, storage);
    return *state;
}

static void assert_no_children(void)
{
    assert_int_equal(waitpid(-1, NULL, WNOHANG), -1);
    assert_int_equal(errno, ECHILD);
}

static void checkpoints_are_saved_read_and_pruned(void **state)
{
    struct storage_rig *rig = open_bucket(state);
    const char *job = "../a b/é%";
    if (!rig_probe(rig, &(uint64_t){0}))
        fail_msg("%s", rig->status.message);
    assert_int_equal(rig_run(rig, KIND(OPEN), job, 0), CODE_NOT_FOUND);
    sample_set_shards(&rig->sample, 1);
    assert_int_equal(rig_save(rig, job), 1);
    assert_int_equal(rig_save(rig, job), 2);
    sample_make(&rig->sample, 1500000, 2);
    assert_int_equal(rig_save(rig, job), 3);
    sample_set_shards(&rig->sample, 3);
    if (rig_read(rig, job, 3, 1) != CODE_OK)
        fail_msg("%s", rig->status.message);
    assert_int_equal(rig_run(rig, KIND(VERIFY), job, 0), CODE_OK);
    assert_int_equal(rig->answer_count, 2);
    assert_string_equal(rig_checkpoint(rig, 1)->damage, "");
    assert_int_equal(rig_run(rig, KIND(RETIRE), job, 0), CODE_OK);
    assert_string_equal(rig_list(rig, ""), "../a b/é%:2r ../a b/é%:3r");
    assert_null(strstr(rig->log, "warning"));
    assert_no_children();
}

/* Starts a WRITE and sends `bytes` of it, which is less than the whole. Returns once rclone has
 * taken most of those. */
static struct link *write_some(struct storage_rig *rig, const char *job, uint64_t elements,
                               uint64_t bytes)
{
    struct span_iter iter;
    sample_make(&rig->sample, elements, 1);
    struct link *link = rig_start_write(rig, job, 1, 0, &iter);
    for (uint64_t total = span_iter_bytes(iter); total - span_iter_bytes(iter) < bytes;)
        rig_send_span(rig, link, &iter, span_iter_message_elements(&iter));
    /* All that can be seen from here is that the queue has drained and that rclone is running. */
    do
        rig_poll(rig);
    while (!link->ended && (!link_has_room(link) || waitpid(-1, NULL, WNOHANG) != 0));
    assert_false(link->ended);
    return link;
}

/* Any object in a checkpoint's folder takes its id, so BEGIN gets id 1 only if there is none. */
static void assert_nothing_stored(struct storage_rig *rig, const char *job)
{
    assert_int_equal(rig_run(rig, KIND(BEGIN), job, 0), CODE_OK);
    assert_int_equal(rig_checkpoint(rig, 0)->id, 1);
}

static void a_cancelled_upload_leaves_nothing(void **state)
{
    struct storage_rig *rig = open_bucket(state);
    link_close(write_some(rig, "cancelled", 3000000, 24 << 20), NULL);
    rig_poll_until_idle(rig);
    assert_no_children();
    assert_nothing_stored(rig, "cancelled");
}

static void the_upload_of_a_killed_process_leaves_nothing(void **state)
{
    struct storage_rig *rig = open_bucket(state);
    assert_int_equal(prctl(PR_SET_CHILD_SUBREAPER, 1), 0); /* to wait for the orphaned rclone */
    const uint64_t sizes[][2] = {{100, 100}, {100000, 500000}, {3000000, 24 << 20}};
    for (size_t i = 0; i < 3; i++) {
        if (fork() == 0) {
            setenv("CMOCKA_TEST_ABORT", "1", 1);
            write_some(rig, "killed", sizes[i][0], sizes[i][1]);
            raise(SIGKILL);
        }
        int ended = 0;
        while (wait(NULL) > 0)
            ended++;
        assert_int_equal(ended, 2);
    }
    assert_nothing_stored(rig, "killed");
}

int main(int count, char **arguments)
{
    if (count != 2)
        return 2;
    storage = arguments[1];
    const struct CMUnitTest tests[] = {
        RIG_TEST(checkpoints_are_saved_read_and_pruned),
        RIG_TEST(a_cancelled_upload_leaves_nothing),
        RIG_TEST(the_upload_of_a_killed_process_leaves_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
