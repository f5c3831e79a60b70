/* The retention rule, and what it deletes from a folder. */
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include <sys/inotify.h>
#include <sys/stat.h>

#include "common/text.h"
#include "storage/retention.h"
#include "tests/storage/rig.h"

#define NONE 99.0

/* Checkpoints 1 to 5 are of one trial, and 6 to 10 of another. */
static const double losses[] = {NONE, NONE, 0.6, 0.5, 0.4, NONE, 0.2, 0.3, NONE, NONE};

static const char *kept(struct retention counts, struct candidate *candidates, size_t count)
{
    static char text[64];
    retention_apply_rule(counts, candidates, count);
    text[0] = '\0';
    for (size_t i = 0; i < count; i++)
        if (candidates[i].keep)
            text_append(text, sizeof text, "%s%zu", text[0] ? " " : "", i + 1);
    return text;
}

static void the_rule_gives_determineds_examples(void **state)
{
    (void)state;
    for (int larger = 0; larger < 2; larger++) {
        struct candidate all[10];
        for (size_t i = 0; i < 10; i++)
            all[i] = (struct candidate){.trial = i < 5 ? "1" : "2",
                                        .metric = losses[i] == NONE ? NULL : "loss",
                                        .value = larger ? -losses[i] : losses[i],
                                        .larger_is_better = larger};
        assert_string_equal(kept((struct retention){2, 0, 0}, all, 10), "7 8");
        assert_string_equal(kept((struct retention){5, 0, 0}, all, 10), "3 4 5 7 8");
        assert_string_equal(kept((struct retention){0, 3, 0}, all, 10), "3 4 5 7 8");
        assert_string_equal(kept((struct retention){0, 1, 0}, all, 10), "5 7");
        assert_string_equal(kept((struct retention){0, 0, 3}, all, 10), "3 4 5 8 9 10");
        assert_string_equal(kept((struct retention){0, 1, 1}, all, 10), "5 7 10");
        assert_string_equal(kept((struct retention){2, 1, 1}, all, 10), "5 7 8 10");
        assert_string_equal(kept((struct retention){0, 0, 0}, all, 10), "");
    }
}

static void ties_go_to_the_earlier_and_unlike_metrics_are_not_compared(void **state)
{
    (void)state;
    struct candidate all[] = {
        {.trial = "t", .metric = "loss", .value = NAN},
        {.trial = "t", .metric = "loss", .value = INFINITY},
        {.trial = "t", .metric = "loss", .value = 2},
        {.trial = "t", .metric = "loss", .value = 2},
        {.trial = "t", .metric = "error", .value = 7},
    };
    assert_string_equal(kept((struct retention){0, 1, 0}, all, 5), "3 5");
    assert_string_equal(kept((struct retention){9, 0, 0}, all, 5), "2 3 4 5");
}

static void save(struct rig *rig, const char *job, const char *experiment, const char *trial,
                 double loss)
{
    Wire__Metric metric = WIRE__METRIC__INIT;
    metric.name = "loss";
    metric.value = loss;
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.experiment = experiment;
    progress.trial = trial;
    progress.metrics = (Wire__Metric *[]){&metric};
    progress.n_metrics = loss != NONE;
    progress.extra = (ProtobufCBinaryData){1, (uint8_t *)"x"};
    sample_deal(&rig->sample, 1);
    rig->sample.record.progress = &progress;
    rig_save(rig, job);
    rig->sample.record.progress = NULL;
}

static void retire(struct rig *rig, const char *job)
{
    assert_int_equal(rig_run(rig, KIND(RETIRE), job, 0), CODE_OK);
}

static void by_default_each_job_keeps_its_best_and_its_latest(void **state)
{
    struct rig *rig = *state;
    for (size_t i = 0; i < 10; i++)
        save(rig, i < 5 ? "a" : "b", "", "", losses[i]);
    assert_string_equal(rig_list(rig, ""), "a:5 b:2 b:5");
    assert_false(file_exists("storage/a/00000004"));
    assert_contains(rig->log, "storage/a/00000004, which retention no longer keeps");
}

static void a_job_keeps_its_newest_until_it_is_retired(void **state)
{
    struct rig *rig = *state;
    rig_keep(rig, 2, 0, 0);
    save(rig, "other", "another experiment", "", 0.1);
    for (size_t i = 0; i < 10; i++)
        save(rig, i < 5 ? "a" : "b", "", "", losses[i]);
    assert_string_equal(rig_list(rig, ""), "a:5 b:2 b:3 b:5 other:1");
    retire(rig, "a");
    retire(rig, "b");
    assert_string_equal(rig_list(rig, ""), "b:2r b:3r other:1");
    save(rig, "a", "", "", NONE);
    assert_string_equal(rig_list(rig, "a"), "a:6");
    retire(rig, "a");
    assert_false(file_exists("storage/a/retired-00000005"));
}

static void an_experiments_last_checkpoint_is_never_deleted(void **state)
{
    struct rig *rig = *state;
    rig_keep(rig, 0, 0, 0);
    save(rig, "a", "", "", 1);
    save(rig, "b", "default", "", 1);
    save(rig, "c", "apart", "", 1);
    retire(rig, "a");
    retire(rig, "b");
    retire(rig, "c");
    assert_string_equal(rig_list(rig, ""), "b:1r c:1r");
}

static void a_deleted_jobs_best_does_not_cost_its_successor_its_own(void **state)
{
    struct rig *rig = *state;
    save(rig, "a", "", "", 0.1);
    retire(rig, "a");
    save(rig, "a", "", "", 0.5);
    save(rig, "a", "", "", 0.6);
    assert_string_equal(rig_list(rig, ""), "a:1r a:2 a:3");
}

static void jobs_may_share_a_trial(void **state)
{
    struct rig *rig = *state;
    save(rig, "a", "", "trial", 0.5);
    retire(rig, "a");
    save(rig, "b", "", "trial", 0.4);
    assert_string_equal(rig_list(rig, ""), "b:1");
}

static void other_jobs_are_not_read_unless_the_counts_need_them(void **state)
{
    struct rig *rig = *state;
    char event[sizeof(struct inotify_event) + 256];
    save(rig, "other", "", "", 1);
    int watch = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    assert_true(inotify_add_watch(watch, "storage/other", IN_OPEN) >= 0);
    save(rig, "job", "", "", 1);
    assert_int_equal(read(watch, event, sizeof event), -1);
    rig_keep(rig, 1, 1, 1);
    save(rig, "job", "", "", 1);
    assert_true(read(watch, event, sizeof event) > 0);
    close(watch);
}

static void only_stepwells_own_files_are_deleted(void **state)
{
    struct rig *rig = *state;
    const char *foreign[] = {
        "storage/notes.txt", "storage/job/notes.txt", "storage/job/00000001/notes.txt",
        "storage/job/00000001/shard-0.safetensors.bak", "storage/job/1/manifest.json"};
    rig_keep(rig, 1, 0, 0);
    rig_save(rig, "job");
    assert_int_equal(mkdir("storage/job/1", 0700), 0);
    for (size_t i = 0; i < 5; i++)
        file_write(foreign[i], "mine");
    rig_save(rig, "job");
    rig_save(rig, "job");
    assert_string_equal(rig_list(rig, ""), "job:3");
    assert_false(file_exists("storage/job/00000001/shard-0.safetensors"));
    for (size_t i = 0; i < 5; i++)
        assert_true(file_exists(foreign[i]));
}

static void only_this_jobs_older_unfinished_folders_are_cleared(void **state)
{
    struct rig *rig = *state;
    rig_keep(rig, 1, 0, 0);
    assert_int_equal(rig_write(rig, "other", 1, 0), CODE_OK);
    assert_int_equal(rig_write(rig, "job", 1, 0), CODE_OK);
    file_write("storage/job/00000001/shard-1.safetensors.partial", "cut short");
    assert_int_equal(rig_write(rig, "job", 3, 0), CODE_OK);
    assert_int_equal(rig_write_and_commit(rig, "job", 2), CODE_OK);
    assert_false(file_exists("storage/job/00000001"));
    assert_true(file_exists("storage/job/00000003/shard-0.safetensors"));
    assert_true(file_exists("storage/other/00000001/shard-0.safetensors"));
}

static void a_damaged_checkpoint_neither_counts_nor_is_deleted(void **state)
{
    struct rig *rig = *state;
    rig_keep(rig, 9, 0, 0);
    save(rig, "a", "", "", 0.1);
    save(rig, "a", "", "", 0.2);
    save(rig, "a", "", "", 0.3);
    save(rig, "b", "", "", 0.4);
    file_replace("storage/a/00000001/manifest.json", "\"version\": 1", "\"version\": 2");
    file_flip("storage/a/00000002/manifest.json", 100);
    assert_int_equal(truncate("storage/a/00000003/shard-0.safetensors", 9), 0);
    rig_keep(rig, 1, 0, 0);
    save(rig, "b", "", "", 0.5);
    save(rig, "a", "", "", 0.6);
    assert_string_equal(rig_list(rig, ""), "a:1! a:2! a:3 a:4 b:1 b:2");
}

static void a_failure_to_delete_is_logged_and_the_save_stands(void **state)
{
    struct rig *rig = *state;
    rig_save(rig, "job");
    assert_int_equal(rename("storage/job/00000001", "outside"), 0);
    assert_int_equal(symlink("../../outside", "storage/job/00000001"), 0);
    assert_int_equal(rig_save(rig, "job"), 2);
    assert_contains(rig->log, "warning: retention failed");
    assert_true(file_exists("outside/manifest.json"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_rule_gives_determineds_examples),
        cmocka_unit_test(ties_go_to_the_earlier_and_unlike_metrics_are_not_compared),
        RIG_TEST(by_default_each_job_keeps_its_best_and_its_latest),
        RIG_TEST(a_job_keeps_its_newest_until_it_is_retired),
        RIG_TEST(an_experiments_last_checkpoint_is_never_deleted),
        RIG_TEST(a_deleted_jobs_best_does_not_cost_its_successor_its_own),
        RIG_TEST(jobs_may_share_a_trial),
        RIG_TEST(other_jobs_are_not_read_unless_the_counts_need_them),
        RIG_TEST(only_stepwells_own_files_are_deleted),
        RIG_TEST(only_this_jobs_older_unfinished_folders_are_cleared),
        RIG_TEST(a_damaged_checkpoint_neither_counts_nor_is_deleted),
        RIG_TEST(a_failure_to_delete_is_logged_and_the_save_stands),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
