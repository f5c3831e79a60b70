/* Checkpoints whose files have been truncated, altered, removed or forged. Each test starts with
 * two checkpoints, and damages the second. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <jansson.h>
#include <sys/stat.h>

#include "common/base/text.h"
#include "storage/manifest.h"
#include "tests/storage/rig.h"

#define NEWEST "storage/job/00000002" WRITER "/"
#define MANIFEST NEWEST "manifest.json"
#define INDEX NEWEST "tensors.jsonl"
#define SHARD NEWEST "shard-1.safetensors"
#define DAMAGE_TEST(test) cmocka_unit_test_setup_teardown(test, save_two, rig_tear_down)

static int save_two(void **state)
{
    static Wire__Progress progress = WIRE__PROGRESS__INIT;
    static Wire__Metric metric = WIRE__METRIC__INIT;
    static Wire__Metric *metrics[] = {&metric};
    metric.name = "loss";
    metric.value = 0.5;
    progress.metrics = metrics;
    progress.n_metrics = 1;
    progress.extra = (ProtobufCBinaryData){5, (uint8_t *)"extra"};
    rig_set_up(state);
    struct storage_rig *rig = *state;
    rig->sample.record.progress = &progress;
    rig->sample.record.cursor = sample_cursor();
    rig_set_retention(rig, 0, 0, 2);
    rig_save(rig, "job");
    rig_save(rig, "job");
    return 0;
}

/* Asserts that a VERIFY finds the first checkpoint whole, and says `words` of the second. */
static void assert_verify_names(struct storage_rig *rig, const char *words)
{
    assert_int_equal(rig_run(rig, KIND(VERIFY), "job", 0), CODE_OK);
    assert_string_equal(rig_checkpoint(rig, 0)->damage, "");
    assert_contains(rig_checkpoint(rig, 1)->damage, words);
}

/* Asserts damage that reading or verifying finds, and that a listing does not. */
static void assert_shard_refused(struct storage_rig *rig, const char *words)
{
    rig_read(rig, "job", 2, 1);
    assert_status(&rig->status, CODE_DATA_LOSS, words);
    assert_verify_names(rig, words);
    assert_string_equal(rig_list(rig, "job"), "job:1 job:2");
}

/* Asserts damage for which a resume reports the second checkpoint and takes the first. */
static void assert_passed_over(struct storage_rig *rig, const char *words)
{
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_OK);
    assert_int_equal(rig->answer_count, 3);
    assert_int_equal(rig_checkpoint(rig, 0)->id, 2);
    assert_contains(rig_checkpoint(rig, 0)->damage, words);
    assert_int_equal(rig_checkpoint(rig, 1)->id, 1);
    rig_run(rig, KIND(OPEN), "job", 2);
    assert_status(&rig->status, CODE_DATA_LOSS, words);
    assert_verify_names(rig, words);
}

static void an_altered_element_is_never_sent(void **state)
{
    file_flip_bit(SHARD, -1);
    assert_shard_refused(*state, SHARD " is damaged: a part of 'counts'");
    assert_int_equal(rig_read(*state, "job", 2, 0), CODE_OK);
}

static void an_altered_header_is_named(void **state)
{
    file_flip_bit(SHARD, 60);
    assert_shard_refused(*state, SHARD " is damaged: its header");
}

static void a_file_of_the_wrong_size_or_kind_is_named(void **state)
{
    assert_int_equal(truncate(SHARD, 1 << 20), 0);
    assert_shard_refused(*state, SHARD " is damaged: it has 1048576 bytes");
    assert_int_equal(truncate(SHARD, 100), 0);
    assert_shard_refused(*state, SHARD " is truncated");
    assert_int_equal(unlink(SHARD), 0);
    assert_shard_refused(*state, SHARD " is missing");
    assert_int_equal(mkfifo(SHARD, 0600), 0);
    assert_shard_refused(*state, SHARD " is missing");
}

static void verifying_names_every_damaged_file(void **state)
{
    file_flip_bit(NEWEST "shard-0.safetensors", -1);
    assert_int_equal(unlink(SHARD), 0);
    assert_verify_names(*state, "shard-0.safetensors is damaged");
    assert_verify_names(*state, "shard-1.safetensors is damaged too");
}

static void steps_are_never_mixed(void **state)
{
    struct storage_rig *rig = *state;
    rig->sample.record.step++;
    assert_int_equal(rig_write(rig, "job", 2, 1), CODE_OK);
    assert_shard_refused(rig, SHARD " is damaged");
}

static void a_reader_touches_only_the_entries_that_it_needs(void **state)
{
    struct storage_rig *rig = *state;
    sample_make(&rig->sample, 1 << 20, 1);
    rig_save(rig, "wide");
    file_flip_bit("storage/wide/00000001" WRITER "/shard-0.safetensors", 1 << 19);
    sample_set_shards(&rig->sample, 4);
    assert_int_equal(rig_read(rig, "wide", 1, 0), CODE_DATA_LOSS);
    assert_int_equal(rig_read(rig, "wide", 1, 2), CODE_OK);
}

static void damaged_extra_bytes_are_passed_over(void **state)
{
    file_flip_bit(NEWEST "extra.bin", 0);
    assert_passed_over(*state, NEWEST "extra.bin is damaged");
    assert_int_equal(unlink(NEWEST "extra.bin"), 0);
    assert_passed_over(*state, NEWEST "extra.bin is missing");
}

static void a_damaged_index_is_passed_over(void **state)
{
    file_flip_bit(INDEX, 10);
    assert_passed_over(*state, INDEX " is damaged: it does not match its checksum");
    assert_int_equal(unlink(INDEX), 0);
    assert_passed_over(*state, INDEX " is missing");
}

static void a_damaged_manifest_is_passed_over(void **state)
{
    file_replace(MANIFEST, "\"step\": 10", "\"step\": 11");
    assert_passed_over(*state, MANIFEST " is damaged: it does not match its own checksum");
    assert_string_equal(rig_list(*state, ""), "job:1 job:2!");
    assert_int_equal(truncate(MANIFEST, 500), 0);
    assert_passed_over(*state, "is not JSON");
    assert_int_equal(truncate(MANIFEST, 0), 0);
    assert_passed_over(*state, "is not JSON");
    assert_int_equal(truncate(MANIFEST, 1L << 40), 0);
    assert_passed_over(*state, "is too large");
    file_write(MANIFEST, "[]");
    assert_passed_over(*state, "'format' is missing");
}

static void a_lost_manifest_is_damage_and_is_passed_over(void **state)
{
    struct storage_rig *rig = *state;
    assert_int_equal(unlink(MANIFEST), 0);
    assert_string_equal(rig_list(rig, "job"), "job:1 job:2!");
    assert_true(rig_checkpoint(rig, 1)->latest);
    assert_passed_over(rig, MANIFEST " is missing");
    assert_int_equal(rig_read(rig, "job", 2, 0), CODE_DATA_LOSS);
}

/* Runs every request that clears away unfinished saves. */
static void clear_unfinished_saves(struct storage_rig *rig)
{
    assert_int_equal(rig_run(rig, KIND(ABANDON), "job", 2), CODE_OK);
    for (int i = 0; i < 3; i++)
        rig_save(rig, "job");
    Wire__StorageRequest on_a_full_disk = make_request(KIND(BEGIN), "job", 0);
    on_a_full_disk.needs_room = true;
    assert_int_equal(rig_finish(rig, rig_start(rig, &on_a_full_disk)), CODE_OK);
    assert_int_equal(rig_run(rig, KIND(RETIRE), "job", 0), CODE_OK);
}

static void a_checkpoint_that_lost_its_manifest_stays_until_a_user_deletes_it(void **state)
{
    struct storage_rig *rig = *state;
    assert_int_equal(rename(MANIFEST, "manifest.json"), 0);
    clear_unfinished_saves(rig);
    assert_string_equal(rig_list(rig, "job"), "job:2r! job:4r job:5r");

    assert_int_equal(rename("manifest.json", MANIFEST), 0);
    assert_int_equal(rig_read(rig, "job", 2, 1), CODE_OK);

    assert_int_equal(unlink(MANIFEST), 0);
    assert_int_equal(rig_run(rig, KIND(DELETE), "job", 2), CODE_OK);
    assert_false(file_exists(NEWEST));
}

/* A lead that was frozen in mid-commit can write its marker after the checkpoint was deleted. */
static void a_finished_marker_alone_is_not_a_checkpoint(void **state)
{
    struct storage_rig *rig = *state;
    assert_int_equal(rig_run(rig, KIND(DELETE), "job", 2), CODE_OK);
    assert_int_equal(mkdir(NEWEST, 0700), 0);
    file_write(NEWEST "finished", "");
    assert_string_equal(rig_list(rig, "job"), "job:1");
    rig_save(rig, "job");
    assert_false(file_exists(NEWEST));
}

static void a_version_1_folder_with_no_manifest_is_kept_unless_it_was_cut_short(void **state)
{
    struct storage_rig *rig = *state;
    assert_int_equal(mkdir("storage/job/00000003", 0700), 0);
    file_write("storage/job/00000003/shard-0.safetensors", "whole");
    assert_int_equal(mkdir("storage/job/00000004", 0700), 0);
    file_write("storage/job/00000004/shard-0.safetensors", "whole");
    file_write("storage/job/00000004/shard-1.safetensors.partial", "cut short");
    assert_string_equal(rig_list(rig, "job"), "job:1 job:2");
    assert_true(rig_checkpoint(rig, 1)->latest);
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_OK);
    assert_int_equal(rig_checkpoint(rig, 0)->id, 2);
    assert_contains(rig_checkpoint(rig, 0)->notice, "job/00000003 has no manifest");

    clear_unfinished_saves(rig);
    rig_save(rig, "job");
    assert_true(file_exists("storage/job/00000003/shard-0.safetensors"));
    assert_false(file_exists("storage/job/00000004"));

    /* If that was a job's first save, the job starts afresh, as it did in that release. */
    assert_int_equal(mkdir("storage/other", 0700), 0);
    assert_int_equal(mkdir("storage/other/00000001", 0700), 0);
    file_write("storage/other/00000001/shard-0.safetensors", "whole");
    assert_int_equal(rig_run(rig, KIND(OPEN), "other", 0), CODE_NOT_FOUND);
    assert_contains(rig->log, "other/00000001 has no manifest");
}

static void damage_on_a_further_branch_with_a_lower_id_is_named(void **state)
{
    struct storage_rig *rig = *state;
    rig_resume(rig, "job", 1);
    rig->sample.record.step = 3;
    file_flip_bit(MANIFEST, 100);
    rig_save(rig, "job");
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_OK);
    assert_contains(rig_checkpoint(rig, 0)->damage, MANIFEST);
    rig_list(rig, "job");
    assert_true(rig_checkpoint(rig, 1)->latest);
}

static void a_file_name_that_leads_out_is_refused(void **state)
{
    file_replace(MANIFEST, "shard-1.safetensors", "../00000001/shard-1.safetensors");
    assert_passed_over(*state, "names the file '../00000001/shard-1.safetensors'");
}

static void a_newer_version_is_refused_and_not_passed_over(void **state)
{
    struct storage_rig *rig = *state;
    file_replace(MANIFEST, "\"version\": 2", "\"version\": 3");
    rig_run(rig, KIND(OPEN), "job", 0);
    assert_status(&rig->status, CODE_UNSUPPORTED, MANIFEST " has format version 3");
    assert_int_equal(rig->answer_count, 0);
    assert_int_equal(rig_read(rig, "job", 2, 0), CODE_UNSUPPORTED);
    assert_string_equal(rig_list(rig, "job"), "job:1 job:2!");
}

static enum code parse(const char *text, size_t bytes)
{
    struct manifest manifest;
    struct status status;
    bool ok = manifest_parse(&manifest, text, bytes, &status);
    manifest_free(&manifest);
    return ok ? CODE_OK : status.code;
}

static void no_flipped_bit_in_a_manifest_goes_unseen(void **state)
{
    (void)state;
    char *text = file_read(MANIFEST);
    size_t bytes = strlen(text);
    for (size_t i = 0; i < bytes; i++) {
        if (text[i] == ' ')
            continue;
        char bit = (char)(1 << i % 5);
        text[i] ^= bit;
        assert_int_not_equal(parse(text, bytes), CODE_OK);
        text[i] ^= bit;
    }
    free(text);
}

static void a_manifest_may_be_saved_again_by_an_editor(void **state)
{
    json_t *json = json_load_file(MANIFEST, 0, NULL);
    assert_int_equal(json_dump_file(json, MANIFEST, JSON_SORT_KEYS | JSON_ENSURE_ASCII), 0);
    json_decref(json);
    file_replace(MANIFEST, "{", "\xef\xbb\xbf{\r\n");
    assert_int_equal(rig_read(*state, "job", 2, 0), CODE_OK);
}

/* Parses a manifest as a faulty writer might leave it: perhaps wrong, but with a checksum that
 * agrees. */
static enum code parse_with_fresh_checksum(json_t *root)
{
    uint64_t checksum;
    struct status status;
    assert_true(manifest_checksum(root, &checksum, &status));
    json_object_set_new(root, "checksum", json_sprintf("%016llx", (unsigned long long)checksum));
    char *text = json_dumps(root, 0);
    json_object_del(root, "checksum");
    enum code code = parse(text, strlen(text));
    free(text);
    return code;
}

/* Puts each bad value in turn under each key below `node`, and counts the manifests that are
 * refused. */
static void corrupt_each_value(json_t *root, json_t *node, const json_t *bad_values,
                               size_t *refused)
{
    if (json_array_size(node) > 0)
        corrupt_each_value(root, json_array_get(node, json_array_size(node) - 1), bad_values,
                           refused);
    for (void *item = json_object_iter(node); item; item = json_object_iter_next(node, item)) {
        json_t *value = json_incref(json_object_iter_value(item));
        for (size_t i = 0; i < json_array_size(bad_values); i++) {
            json_object_iter_set(node, item, json_array_get(bad_values, i));
            enum code code = parse_with_fresh_checksum(root);
            assert_true(code == CODE_OK || code == CODE_DATA_LOSS || code == CODE_UNSUPPORTED);
            *refused += code != CODE_OK;
        }
        json_object_iter_set_new(node, item, value);
        corrupt_each_value(root, value, bad_values, refused);
    }
}

static void a_manifest_with_a_right_checksum_is_still_checked(void **state)
{
    (void)state;
    json_t *root = json_load_file(MANIFEST, 0, NULL);
    json_t *bad_values =
        json_loads("[null, -1, 0, \"18446744073709551615\", \"../x\", [], [{}]]", 0, NULL);
    json_object_del(root, "checksum");
    assert_int_equal(parse_with_fresh_checksum(root), CODE_OK);
    size_t refused = 0;
    corrupt_each_value(root, root, bad_values, &refused);
    assert_in_range(refused, 150, 400);
    json_decref(bad_values);
    json_decref(root);
}

/* Parses the index with one replacement made, and then puts the file back. */
static enum code parse_index_with(const char *old, const char *new)
{
    char *sound = file_read(INDEX);
    file_replace(INDEX, old, new);
    char *index = file_read(INDEX);
    char *text = file_read(MANIFEST);
    struct manifest manifest;
    struct status status = {CODE_OK, ""};
    assert_true(manifest_parse(&manifest, text, strlen(text), &status));
    bool ok = index_parse(&manifest, index, strlen(index), &status);
    manifest_free(&manifest);
    file_write(INDEX, sound);
    free(sound);
    free(index);
    free(text);
    return ok ? CODE_OK : status.code;
}

static void an_index_is_checked_and_what_a_later_release_adds_is_refused(void **state)
{
    (void)state;
    assert_int_equal(parse_index_with("{", "{ "), CODE_OK);
    assert_int_equal(parse_index_with("{", "["), CODE_DATA_LOSS);
    assert_int_equal(parse_index_with("\"checksums\":[", "\"checksums\":[\"0\","), CODE_DATA_LOSS);
    assert_int_equal(parse_index_with("\"exp_avg\"", "\"weights\""), CODE_DATA_LOSS);
    assert_int_equal(parse_index_with("\"shard\":0", "\"shard\":2"), CODE_DATA_LOSS);
    assert_int_equal(parse_index_with("{", "{\"rule\":\"lion\","), CODE_UNSUPPORTED);
    assert_int_equal(parse_index_with("\"values\":{", "\"values\":{\"k\":1"), CODE_UNSUPPORTED);
    assert_int_equal(parse_index_with("\"checksums\"", "\"shape\":[1],\"checksums\""),
                     CODE_UNSUPPORTED);
}

static void an_index_must_agree_with_each_tensors_rule(void **state)
{
    struct storage_rig *rig = *state;
    sample_mix_rules(&rig->sample);
    rig_save(rig, "job");
    rig_save(rig, "job");
    static const char *const damage[][2] = {
        {"\"rule\":\"asgd\"", "\"rule\":7"},
        {"\"rule\":\"adafactor\"", "\"rule\":\"adamw\""},
        {"\"row_var\"", "\"variance\""},
        {"\"shape\":[50,61]", "\"shape\":[61,50]"},
        {"\"shape\":[50,61]", "\"shape\":[3050]"},
        {"\"elements\":50}", "\"elements\":51}"},
        {"\"elements\":50}", "\"elements\":50},{\"shard\":0,\"elements\":1}"},
        {"\"mu\":\"0.25\"", "\"mu\":\"2\""},
        {",\"mu\":\"0.25\"", ""},
    };
    assert_int_equal(parse_index_with("{", "{ "), CODE_OK);
    for (size_t i = 0; i < sizeof damage / sizeof *damage; i++)
        assert_int_equal(parse_index_with(damage[i][0], damage[i][1]), CODE_DATA_LOSS);
    assert_int_equal(parse_index_with("\"asgd\"", "\"sgd\""), CODE_UNSUPPORTED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        DAMAGE_TEST(an_altered_element_is_never_sent),
        DAMAGE_TEST(an_altered_header_is_named),
        DAMAGE_TEST(a_file_of_the_wrong_size_or_kind_is_named),
        DAMAGE_TEST(verifying_names_every_damaged_file),
        DAMAGE_TEST(steps_are_never_mixed),
        RIG_TEST(an_index_must_agree_with_each_tensors_rule),
        DAMAGE_TEST(a_reader_touches_only_the_entries_that_it_needs),
        DAMAGE_TEST(damaged_extra_bytes_are_passed_over),
        DAMAGE_TEST(a_damaged_index_is_passed_over),
        DAMAGE_TEST(a_damaged_manifest_is_passed_over),
        DAMAGE_TEST(a_lost_manifest_is_damage_and_is_passed_over),
        DAMAGE_TEST(a_checkpoint_that_lost_its_manifest_stays_until_a_user_deletes_it),
        DAMAGE_TEST(a_finished_marker_alone_is_not_a_checkpoint),
        DAMAGE_TEST(a_version_1_folder_with_no_manifest_is_kept_unless_it_was_cut_short),
        DAMAGE_TEST(damage_on_a_further_branch_with_a_lower_id_is_named),
        DAMAGE_TEST(a_file_name_that_leads_out_is_refused),
        DAMAGE_TEST(a_newer_version_is_refused_and_not_passed_over),
        DAMAGE_TEST(no_flipped_bit_in_a_manifest_goes_unseen),
        DAMAGE_TEST(a_manifest_may_be_saved_again_by_an_editor),
        DAMAGE_TEST(a_manifest_with_a_right_checksum_is_still_checked),
        DAMAGE_TEST(an_index_is_checked_and_what_a_later_release_adds_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
