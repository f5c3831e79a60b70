/* Tests retention: first the rule alone, and then what saves delete from a real folder. */
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include <sys/inotify.h>
#include <sys/stat.h>

#include "common/base/text.h"
#include "storage/retention.h"
#include "tests/storage/rig.h"

#define NO_METRIC 99.0

/* Checkpoints 1 to 5 are of one trial, and 6 to 10 of another. */
static const double losses[] = {NO_METRIC, NO_METRIC, 0.6, 0.5,       0.4,
                                NO_METRIC, 0.2,       0.3, NO_METRIC, NO_METRIC};

/* Returns the ids that the counts keep, as text. The summaries are taken as one job's line of
 * checkpoints. The last is the one just saved, and is left out of the text. */
static const char *kept(struct retention counts, struct summary *summaries, size_t count)
{
    static const Wire__Lineage lineage = {.writer = 1};
    static char text[64];
    for (size_t i = 0; i < count; i++) {
        summaries[i].name = (struct checkpoint_name){i + 1, 1};
        summaries[i].lineage = &lineage;
        summaries[i].job = summaries[i].experiment = "";
    }
    bool deletable[16];
    assert_true(retention_decide(counts, (struct summaries){summaries, count},
                                 &summaries[count - 1], deletable));
    assert_false(deletable[count - 1]);
    text[0] = '\0';
    for (size_t i = 0; i + 1 < count; i++)
        if (!deletable[i])
            text_append(text, sizeof text, "%s%zu", text[0] ? " " : "", i + 1);
    return text;
}

static void the_rule_gives_determineds_examples(void **state)
{
    (void)state;
    for (int larger = 0; larger < 2; larger++) {
        struct summary all[11] = {[10] = {.trial = "3"}};
        for (size_t i = 0; i < 10; i++)
            all[i] = (struct summary){.trial = i < 5 ? "1" : "2",
                                      .metric = losses[i] == NO_METRIC ? NULL : "loss",
                                      .value = larger ? -losses[i] : losses[i],
                                      .larger_is_better = larger};
        assert_string_equal(kept((struct retention){2, 0, 0}, all, 11), "7 8");
        assert_string_equal(kept((struct retention){5, 0, 0}, all, 11), "3 4 5 7 8");
        assert_string_equal(kept((struct retention){0, 3, 0}, all, 11), "3 4 5 7 8");
        assert_string_equal(kept((struct retention){0, 1, 0}, all, 11), "5 7");
        assert_string_equal(kept((struct retention){0, 0, 3}, all, 11), "3 4 5 8 9 10");
        assert_string_equal(kept((struct retention){0, 1, 1}, all, 11), "5 7 10");
        assert_string_equal(kept((struct retention){2, 1, 1}, all, 11), "5 7 8 10");
        assert_string_equal(kept((struct retention){0, 0, 0}, all, 11), "");
    }
}

static void ties_go_to_the_earlier_and_unlike_metrics_are_not_compared(void **state)
{
    (void)state;
    struct summary all[] = {
        {.trial = "t", .metric = "loss", .value = NAN},
        {.trial = "t", .metric = "loss", .value = INFINITY},
        {.trial = "t", .metric = "loss", .value = 2},
        {.trial = "t", .metric = "loss", .value = 2},
        {.trial = "t", .metric = "error", .value = 7},
        {.trial = "t"},
    };
    assert_string_equal(kept((struct retention){0, 1, 0}, all, 6), "3 5");
    assert_string_equal(kept((struct retention){9, 0, 0}, all, 6), "2 3 4 5");
}

static void a_checkpoint_displaces_none_that_is_healthier(void **state)
{
    (void)state;
    const enum health healths[] = {
        HEALTH_SOUND,     HEALTH_SOUND,     HEALTH_SKIPPING,  HEALTH_SKIPPING, HEALTH_SKIPPING,
        HEALTH_NONFINITE, HEALTH_NONFINITE, HEALTH_NONFINITE, HEALTH_SOUND,    HEALTH_SOUND};
    struct summary all[10];
    for (size_t i = 0; i < 10; i++)
        all[i] = (struct summary){
            .trial = "t", .health = healths[i], .metric = "loss", .value = i == 0 ? 1 : 0};
    assert_string_equal(kept((struct retention){0, 0, 2}, all, 5), "1 2 4");
    assert_string_equal(kept((struct retention){0, 0, 2}, all, 8), "1 2 3 4 5 7");
    assert_string_equal(kept((struct retention){0, 0, 2}, all, 9), "2 5 8");
    assert_string_equal(kept((struct retention){0, 0, 2}, all, 10), "9");
    all[1].value = 2;
    assert_string_equal(kept((struct retention){0, 1, 0}, all, 5), "1 2 3");
}

static void save_with_loss(struct storage_rig *rig, const char *job, const char *experiment,
                           const char *trial, double loss)
{
    Wire__Metric metric = WIRE__METRIC__INIT;
    metric.name = "loss";
    metric.value = loss;
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.experiment = experiment;
    progress.trial = trial;
    progress.metrics = (Wire__Metric *[]){&metric};
    progress.n_metrics = loss != NO_METRIC;
    progress.extra = (ProtobufCBinaryData){1, (uint8_t *)"x"};
    sample_set_shards(&rig->sample, 1);
    rig->sample.record.progress = &progress;
    rig_save(rig, job);
    rig->sample.record.progress = NULL;
}

static void retire(struct storage_rig *rig, const char *job)
{
    assert_int_equal(rig_run(rig, KIND(RETIRE), job, 0), CODE_OK);
}

static void by_default_each_job_keeps_its_best_and_its_two_latest(void **state)
{
    struct storage_rig *rig = *state;
    for (size_t i = 0; i < 10; i++)
        save_with_loss(rig, i < 5 ? "a" : "b", "", "", losses[i]);
    assert_string_equal(rig_list(rig, ""), "a:4 a:5 b:2 b:4 b:5");
    assert_false(file_exists("storage/a/00000003" WRITER));
    assert_contains(rig->log, "storage/a/00000003" WRITER ", which retention no longer keeps");
}

static void whatever_the_counts_the_last_of_each_history_stays(void **state)
{
    struct storage_rig *rig = *state;
    rig_set_retention(rig, 2, 0, 0);
    save_with_loss(rig, "other", "another experiment", "", 0.1);
    for (size_t i = 0; i < 10; i++)
        save_with_loss(rig, i < 5 ? "a" : "b", "", "", losses[i]);
    assert_string_equal(rig_list(rig, ""), "a:5 b:2 b:3 b:5 other:1");
    retire(rig, "a");
    rig_start_history(rig);
    save_with_loss(rig, "a", "", "", NO_METRIC);
    save_with_loss(rig, "a", "", "", NO_METRIC);
    assert_string_equal(rig_list(rig, "a"), "a:5r a:7");
    retire(rig, "a");
    assert_false(file_exists("storage/a/retired-00000005"));
}

static void a_run_never_costs_another_of_its_name_its_best(void **state)
{
    struct storage_rig *rig = *state;
    const double runs[][2] = {{0.3, 0.4}, {0.1, 0.2}, {0.5, 0.6}};
    rig_set_retention(rig, 0, 1, 1);
    for (size_t run = 0; run < 3; run++) {
        retire(rig, "a");
        rig_start_history(rig);
        save_with_loss(rig, "a", "", "", runs[run][0]);
        save_with_loss(rig, "a", "", "", runs[run][1]);
    }
    assert_string_equal(rig_list(rig, ""), "a:1r a:2r a:3r a:4r a:5 a:6");
}

static void a_branch_is_pruned_only_by_its_own_saves(void **state)
{
    struct storage_rig *rig = *state;
    for (int i = 0; i < 3; i++)
        rig_save(rig, "job");
    rig_resume(rig, "job", 2);
    rig_save(rig, "job");
    assert_string_equal(rig_list(rig, ""), "job:2 job:3 job:4");
    rig_save(rig, "job");
    rig_save(rig, "job");
    assert_string_equal(rig_list(rig, ""), "job:3 job:5 job:6");
}

static void a_lineage_does_not_grow_with_restarts(void **state)
{
    struct storage_rig *rig = *state;
    for (int i = 0; i < 8; i++) {
        rig_save(rig, "job");
        rig_resume(rig, "job", 0);
    }
    assert_string_equal(rig_list(rig, ""), "job:7 job:8");
    assert_int_equal(rig->sample.lineage.wire.n_ancestors, 3);
}

static void other_jobs_are_not_read_unless_the_counts_need_them(void **state)
{
    struct storage_rig *rig = *state;
    char event[sizeof(struct inotify_event) + 256];
    save_with_loss(rig, "other", "", "", 1);
    int inotify = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    assert_true(inotify_add_watch(inotify, "storage/other", IN_OPEN) >= 0);
    save_with_loss(rig, "job", "", "", 1);
    assert_int_equal(read(inotify, event, sizeof event), -1);
    rig_set_retention(rig, 1, 1, 1);
    save_with_loss(rig, "job", "", "", 1);
    assert_true(read(inotify, event, sizeof event) > 0);
    close(inotify);
}

static void only_stepwells_own_files_are_deleted(void **state)
{
    struct storage_rig *rig = *state;
    const char *foreign[] = {
        "storage/notes.txt", "storage/job/notes.txt", "storage/job/00000001" WRITER "/notes.txt",
        "storage/job/00000001" WRITER "/shard-0.safetensors.bak", "storage/job/1/manifest.json"};
    rig_set_retention(rig, 1, 0, 0);
    rig_save(rig, "job");
    assert_int_equal(mkdir("storage/job/1", 0700), 0);
    for (size_t i = 0; i < 5; i++)
        file_write(foreign[i], "mine");
    rig_save(rig, "job");
    rig_save(rig, "job");
    assert_string_equal(rig_list(rig, ""), "job:3");
    assert_false(file_exists("storage/job/00000001" WRITER "/shard-0.safetensors"));
    for (size_t i = 0; i < 5; i++)
        assert_true(file_exists(foreign[i]));
}

static void only_this_jobs_older_unfinished_folders_are_cleared(void **state)
{
    struct storage_rig *rig = *state;
    rig_set_retention(rig, 1, 0, 0);
    assert_int_equal(rig_write(rig, "other", 1, 0), CODE_OK);
    assert_int_equal(rig_write(rig, "job", rig_begin(rig, "job", 0), 0), CODE_OK);
    file_write("storage/job/00000001" WRITER "/shard-1.safetensors.partial", "cut short");
    rig_begin(rig, "job", 0);
    assert_int_equal(rig_write(rig, "job", 3, 0), CODE_OK);
    assert_int_equal(rig_write_and_commit(rig, "job", 2), CODE_OK);
    assert_false(file_exists("storage/job/00000001" WRITER));
    assert_true(file_exists("storage/job/00000003" WRITER "/shard-0.safetensors"));
    assert_true(file_exists("storage/other/00000001" WRITER "/shard-0.safetensors"));
}

static void another_writers_save_is_cleared_only_once_it_is_overtaken(void **state)
{
    struct storage_rig *rig = *state;
    rig_save(rig, "job");
    rig->sample.record.step = 20;
    assert_int_equal(rig_write(rig, "job", rig_begin(rig, "job", 0), 0), CODE_OK);
    rig_resume(rig, "job", 0);
    rig->sample.record.step = 19;
    rig_save(rig, "job");
    assert_true(file_exists("storage/job/00000002" WRITER "/shard-0.safetensors"));
    rig->sample.record.step = 20;
    rig_save(rig, "job");
    assert_false(file_exists("storage/job/00000002" WRITER));
}

static void a_full_disk_or_a_deleted_job_clears_every_unfinished_save(void **state)
{
    struct storage_rig *rig = *state;
    Wire__StorageRequest requests[] = {make_request(KIND(BEGIN), "job", 0),
                                       make_request(KIND(RETIRE), "job", 0)};
    requests[0].writer = 2;
    requests[0].needs_room = true;
    for (size_t i = 0; i < 2; i++) {
        struct path folder =
            layout_checkpoint("storage/job", (struct checkpoint_name){rig_begin(rig, "job", 0), 1});
        assert_true(file_exists(folder.text));
        assert_int_equal(rig_finish(rig, rig_start(rig, &requests[i])), CODE_OK);
        assert_false(file_exists(folder.text));
    }
}

static void a_retired_checkpoint_stays_after_it_is_restored(void **state)
{
    struct storage_rig *rig = *state;
    rig_save(rig, "job");
    retire(rig, "job");
    rig_resume(rig, "job", 1);
    for (int i = 0; i < 3; i++)
        rig_save(rig, "job");
    assert_string_equal(rig_list(rig, ""), "job:1r job:3 job:4");
}

static void a_damaged_checkpoint_neither_counts_nor_is_deleted(void **state)
{
    struct storage_rig *rig = *state;
    rig_set_retention(rig, 9, 0, 0);
    save_with_loss(rig, "a", "", "", 0.1);
    save_with_loss(rig, "a", "", "", 0.2);
    save_with_loss(rig, "a", "", "", 0.3);
    save_with_loss(rig, "b", "", "", 0.4);
    file_replace("storage/a/00000001" WRITER "/manifest.json", "\"version\": 2", "\"version\": 3");
    file_flip_bit("storage/a/00000002" WRITER "/manifest.json", 100);
    assert_int_equal(truncate("storage/a/00000003" WRITER "/shard-0.safetensors", 9), 0);
    rig_set_retention(rig, 1, 0, 0);
    save_with_loss(rig, "b", "", "", 0.5);
    save_with_loss(rig, "a", "", "", 0.6);
    assert_string_equal(rig_list(rig, ""), "a:1! a:2! a:3 a:4 b:1 b:2");
}

static void a_failure_to_delete_is_logged_and_the_save_stands(void **state)
{
    struct storage_rig *rig = *state;
    rig_set_retention(rig, 0, 0, 1);
    rig_save(rig, "job");
    assert_int_equal(rename("storage/job/00000001" WRITER, "outside"), 0);
    assert_int_equal(symlink("../../outside", "storage/job/00000001" WRITER), 0);
    assert_int_equal(rig_save(rig, "job"), 2);
    assert_contains(rig->log, "warning: retention failed");
    assert_true(file_exists("outside/manifest.json"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_rule_gives_determineds_examples),
        cmocka_unit_test(ties_go_to_the_earlier_and_unlike_metrics_are_not_compared),
        RIG_TEST(by_default_each_job_keeps_its_best_and_its_two_latest),
        cmocka_unit_test(a_checkpoint_displaces_none_that_is_healthier),
        RIG_TEST(whatever_the_counts_the_last_of_each_history_stays),
        RIG_TEST(a_run_never_costs_another_of_its_name_its_best),
        RIG_TEST(a_branch_is_pruned_only_by_its_own_saves),
        RIG_TEST(a_lineage_does_not_grow_with_restarts),
        RIG_TEST(other_jobs_are_not_read_unless_the_counts_need_them),
        RIG_TEST(only_stepwells_own_files_are_deleted),
        RIG_TEST(only_this_jobs_older_unfinished_folders_are_cleared),
        RIG_TEST(another_writers_save_is_cleared_only_once_it_is_overtaken),
        RIG_TEST(a_full_disk_or_a_deleted_job_clears_every_unfinished_save),
        RIG_TEST(a_retired_checkpoint_stays_after_it_is_restored),
        RIG_TEST(a_damaged_checkpoint_neither_counts_nor_is_deleted),
        RIG_TEST(a_failure_to_delete_is_logged_and_the_save_stands),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
