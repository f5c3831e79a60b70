/* Tests the storage service over a folder: saving, finding and reading checkpoints, and the order,
 * flow control and cancellation of requests. */
#include "tests/storage/rig.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/resource.h>
#include <sys/stat.h>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "storage/blob_store.h"
#include "storage/layout.h"

static void any_shard_count_reads_what_any_other_wrote(void **state)
{
    struct storage_rig *rig = *state;
    const uint32_t counts[] = {1, 3, 11};
    sample_make(&rig->sample, 600001, 1);
    sample_mix_rules(&rig->sample);
    for (size_t writers = 0; writers < 3; writers++) {
        sample_set_shards(&rig->sample, counts[writers]);
        rig->sample.record.step++;
        uint64_t id = rig_save(rig, "job");
        for (size_t readers = 0; readers < 3; readers++) {
            sample_set_shards(&rig->sample, counts[readers]);
            for (uint32_t shard = 0; shard < counts[readers]; shard++)
                assert_int_equal(rig_read(rig, "job", id, shard), CODE_OK);
        }
        sample_set_shards(&rig->sample, 0);
        assert_int_equal(rig_read(rig, "job", id, 0), CODE_OK);
        assert_int_equal(rig_run(rig, KIND(VERIFY), "job", id), CODE_OK);
        assert_string_equal(rig_checkpoint(rig, 0)->damage, "");
    }
}

static void a_reader_may_ask_for_some_arrays_only(void **state)
{
    struct storage_rig *rig = *state;
    rig_save(rig, "job");
    memcpy(rig->sample.arrays, (uint8_t[]){0, 5, 1, 2, 0, 0, 1}, SAMPLE_TENSORS);
    sample_set_shards(&rig->sample, 0);
    assert_int_equal(rig_read(rig, "job", 1, 0), CODE_OK);
}

static void a_reader_cannot_ask_for_what_is_not_there(void **state)
{
    struct storage_rig *rig = *state;
    rig_save(rig, "job");
    assert_int_equal(rig_read(rig, "job", 2, 0), CODE_NOT_FOUND);
    assert_int_equal(rig_read(rig, "job", 1, 2), CODE_INVALID);
    memset(rig->sample.rules, number_of_rule("sgd"), SAMPLE_TENSORS);
    assert_int_equal(rig_read(rig, "job", 1, 0), CODE_INVALID);
    assert_contains(rig->status.message, "adamw");
    sample_make(&rig->sample, 5001, 2);
    assert_int_equal(rig_read(rig, "job", 1, 0), CODE_INVALID);
    assert_contains(rig->status.message, "'large'");
    sample_make(&rig->sample, 5000, 2);
    rig->sample.arrays[4] = 1;
    assert_int_equal(rig_read(rig, "job", 1, 0), CODE_INVALID);
    assert_contains(rig->status.message, "'unassigned'");
}

static void assert_same_message(const ProtobufCMessage *a, const ProtobufCMessage *b)
{
    size_t bytes[2];
    struct counted_buffer *packed[] = {message_encode(a, 0, &bytes[0]),
                                       message_encode(b, 0, &bytes[1])};
    assert_int_equal(bytes[0], bytes[1]);
    assert_memory_equal(packed[0]->bytes, packed[1]->bytes, bytes[0]);
    free(packed[0]);
    free(packed[1]);
}

static void the_whole_record_comes_back(void **state)
{
    struct storage_rig *rig = *state;
    const double values[] = {NAN, INFINITY, -INFINITY, 0.1 + 0.2, -0.0, 5e-324, 1e308};
    Wire__Metric metrics[7];
    Wire__Progress progress = WIRE__PROGRESS__INIT;
    progress.metrics = (Wire__Metric *[7]){0};
    for (size_t i = 0; i < 7; i++) {
        wire__metric__init(&metrics[i]);
        progress.metrics[progress.n_metrics++] = &metrics[i];
        metrics[i].name = "loss\t\"";
        metrics[i].value = values[i];
    }
    progress.experiment = "ex/périment";
    progress.trial = "7";
    progress.step = 9;
    progress.batches = UINT64_MAX;
    progress.larger_is_better = true;
    progress.extra = (ProtobufCBinaryData){4, (uint8_t[]){0, 255, 10, 0}};
    Wire__Outcome last = WIRE__OUTCOME__INIT;
    last.epoch = UINT64_MAX - 1;
    last.step = 9;
    last.attempt = 2;
    last.skipped = true;
    last.ranks = (uint32_t[]){0, 3};
    last.n_ranks = 2;
    Wire__Record *record = &rig->sample.record;
    sample_mix_rules(&rig->sample);
    record->progress = &progress;
    record->last = &last;
    record->parked = record->skipping = true;
    record->skipped_steps = 4;
    record->cursor = sample_cursor();
    record->run = UINT64_MAX - 2;

    rig_save(rig, "job");
    struct message *committed = rig->answers[--rig->answer_count];
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_OK);
    assert_int_equal(rig->answer_count, 2);
    Wire__Record opened = *message_frame(rig->answers[1])->record;
    assert_int_equal(opened.source->id, 1);
    opened.source = NULL;
    assert_same_message(&opened.base, &record->base);
    assert_same_message(rig->answers[0]->body, committed->body);
    progress.extra.len = 0;
    assert_same_message(&rig_checkpoint(rig, 0)->progress->base, &progress.base);
    assert_true(file_exists(rig_checkpoint(rig, 0)->location));
    message_free(committed);
}

static void every_job_name_stays_inside_the_storage(void **state)
{
    struct storage_rig *rig = *state;
    char longest[2][MAX_JOB_NAME_BYTES + 1] = {""};
    for (int i = 0; i < 2 * 127; i++)
        text_append(longest[i % 2], sizeof longest[0], "é");
    text_append(longest[1], sizeof longest[1], "z");
    const char *jobs[] = {"+=2E", "-x",  ".",   "..",   "../out",   "/tmp/out",
                          "a\nb", "a b", "a/b", "a==b", longest[0], longest[1]};
    const size_t count = sizeof jobs / sizeof *jobs;
    sample_set_shards(&rig->sample, 1);
    for (size_t i = 0; i < count; i++) {
        assert_int_equal(rig_save(rig, jobs[i]), 1);
        const char *folder = rig_checkpoint(rig, 0)->location + strlen(rig->folder) + 9;
        assert_string_equal(strchr(folder, '/'), "/00000001" WRITER);
        assert_int_not_equal(folder[0], '.');
    }
    assert_int_equal(rig_run(rig, KIND(LIST), "", 0), CODE_OK);
    assert_int_equal(rig->answer_count, count);
    for (size_t i = 0; i < count - 2; i++)
        assert_string_equal(rig_checkpoint(rig, i)->job, jobs[i]);
    assert_int_equal(strlen(rig_checkpoint(rig, count - 1)->job) +
                         strlen(rig_checkpoint(rig, count - 2)->job),
                     254 + 255);
    assert_int_equal(rig_read(rig, longest[1], 1, 0), CODE_OK);
    assert_int_equal(rig_run(rig, KIND(BEGIN), "", 0), CODE_INVALID);
    assert_int_equal(rig_run(rig, KIND(OPEN), "\xff", 0), CODE_INVALID);
}

static void requests_on_an_empty_storage_create_nothing(void **state)
{
    struct storage_rig *rig = *state;
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_NOT_FOUND);
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 1), CODE_NOT_FOUND);
    assert_int_equal(rig_run(rig, KIND(LIST), "job", 1), CODE_NOT_FOUND);
    assert_int_equal(rig_run(rig, KIND(VERIFY), "", 1), CODE_NOT_FOUND);
    assert_int_equal(rig_run(rig, KIND(RETIRE), "job", 0), CODE_OK);
    assert_int_equal(rig_run(rig, KIND(ABANDON), "job", 1), CODE_OK);
    assert_string_equal(rig_list(rig, ""), "");
    assert_false(file_exists("storage"));
}

static void the_probe_makes_the_folder_and_leaves_only_its_mark(void **state)
{
    struct storage_rig *rig = *state;
    uint64_t id;
    uint64_t again;
    rig_open(rig, "a/b//c/");
    assert_true(rig_probe(rig, &id));
    assert_true(rig_probe(rig, &again));
    assert_int_equal(id, again);
    Wire__StorageRequest request = make_request(KIND(IDENTIFY), "", 0);
    request.storage_id = id;
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_OK);
    assert_int_equal(unlink(layout_join("a/b/c", layout_storage_mark(id).text).text), 0);
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_NOT_FOUND);
    assert_int_equal(rmdir("a/b/c"), 0);
    file_write("a/b/c", "a file");
    assert_false(rig_probe(rig, &id));
    assert_contains(rig->status.message, "cannot create");
    assert_contains(rig->status.message, storage_service_location(rig->service));
}

static uint64_t begin(struct storage_rig *rig, uint64_t after)
{
    return rig_begin(rig, "job", after);
}

static void ids_only_grow(void **state)
{
    struct storage_rig *rig = *state;
    assert_int_equal(begin(rig, 0), 1);
    assert_int_equal(begin(rig, 0), 2);
    assert_int_equal(begin(rig, 99999998), 99999999);
    assert_int_equal(rig_save(rig, "job"), 100000000);
    assert_int_equal(rig_save(rig, "job"), 100000001);
    assert_string_equal(rig_list(rig, "job"), "job:100000000 job:100000001");
    assert_int_equal(rig_run(rig, KIND(BEGIN), "job", UINT64_MAX), CODE_OUT_OF_RANGE);
}

static void open_takes_the_newest_that_is_not_retired(void **state)
{
    struct storage_rig *rig = *state;
    rig_set_retention(rig, 0, 0, 9);
    rig_save(rig, "job");
    assert_int_equal(rig_run(rig, KIND(RETIRE), "job", 0), CODE_OK);
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_NOT_FOUND);
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 1), CODE_OK);
    assert_true(rig_checkpoint(rig, 0)->retired);
    rig_save(rig, "job");
    rig_save(rig, "job");
    assert_int_equal(rig_write(rig, "job", begin(rig, 0), 0), CODE_OK);
    assert_string_equal(rig_list(rig, "job"), "job:1r job:2 job:3");
    Wire__StorageRequest request = make_request(KIND(OPEN), "job", 0);
    Wire__CheckpointName damaged = WIRE__CHECKPOINT_NAME__INIT;
    damaged.writer = 1;
    request.after = &damaged;
    for (uint64_t id = 3; id > 1; damaged.id = id--) {
        assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_OK);
        assert_int_equal(rig_checkpoint(rig, 0)->id, id);
    }
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_NOT_FOUND);
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 4), CODE_NOT_FOUND);
}

static void a_copied_job_opens_under_its_new_name(void **state)
{
    struct storage_rig *rig = *state;
    rig_save(rig, "job");
    assert_int_equal(rename("storage/job", "storage/fork"), 0);
    assert_int_equal(rig_run(rig, KIND(OPEN), "fork", 0), CODE_OK);
    assert_string_equal(message_frame(rig->answers[1])->record->job, "fork");
    rig_resume(rig, "fork", 0);
    for (int i = 0; i < 3; i++)
        rig_save(rig, "fork");
    assert_string_equal(rig_list(rig, ""), "fork:1 fork:3 fork:4");
}

static void a_renamed_checkpoint_does_not_hide_its_descendants(void **state)
{
    struct storage_rig *rig = *state;
    rig_save(rig, "job");
    rig->sample.record.step++;
    rig_save(rig, "job");
    assert_int_equal(rename("storage/job/00000001" WRITER, "storage/job/00000003" WRITER), 0);
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_OK);
    assert_int_equal(rig_checkpoint(rig, 0)->id, 2);
}

static void abandoning_removes_only_what_is_unfinished(void **state)
{
    struct storage_rig *rig = *state;
    rig_save(rig, "job");
    assert_int_equal(rig_write(rig, "job", 2, 0), CODE_OK);
    assert_int_equal(rig_run(rig, KIND(ABANDON), "job", 2), CODE_OK);
    assert_false(file_exists("storage/job/00000002" WRITER));
    assert_int_equal(rig_run(rig, KIND(ABANDON), "job", 1), CODE_OK);
    assert_int_equal(rig_read(rig, "job", 1, 0), CODE_OK);
}

static void a_commit_needs_its_claim_and_every_file(void **state)
{
    struct storage_rig *rig = *state;
    sample_set_shards(&rig->sample, 1);
    assert_int_equal(rig_write(rig, "job", begin(rig, 0), 0), CODE_OK);
    struct message *written = rig->answers[--rig->answer_count];
    Wire__StorageRequest request = make_request(KIND(COMMIT), "job", 1);
    request.record = &rig->sample.record;
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_INVALID);
    request.receipts = (Wire__Receipt *[]){message_frame(written)->receipt};
    request.n_receipts = 1;
    request.receipts[0]->n_checksums--;
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_INVALID);
    request.receipts[0]->n_checksums++;

    rig_open(rig, "elsewhere");
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_ABORTED);
    begin(rig, 0);
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_PRECONDITION);
    assert_contains(rig->status.message, "shard-0.safetensors is missing; every shard");
    rig_open(rig, "storage");
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_OK);
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_EXISTS);
    message_free(written);
}

static void a_full_disk_is_named_and_the_last_checkpoint_survives(void **state)
{
    struct storage_rig *rig = *state;
    sample_make(&rig->sample, 600000, 1);
    rig_save(rig, "job");
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000001, before.rlim_max});
    enum code code = rig_write_and_commit(rig, "job", 2);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_int_equal(code, CODE_EXHAUSTED);
    assert_contains(rig->status.message, "cannot write");
    assert_contains(rig->status.message, "storage/job/00000002" WRITER "/shard-0.safetensors");
    assert_int_equal(rmdir("storage/job/00000002" WRITER), 0);
    assert_int_equal(rig_read(rig, "job", 1, 0), CODE_OK);
}

static void frames_out_of_place_end_the_request(void **state)
{
    struct storage_rig *rig = *state;
    struct span_iter iter;
    struct link *link = rig_start_write(rig, "job", 1, 0, &iter);
    span_iter_advance(&iter, 1);
    rig_send_span(rig, link, &iter, 1);
    assert_int_equal(rig_finish(rig, link), CODE_INVALID);
    link = storage_service_call(rig->service);
    rig_send_span(rig, link, &iter, 1);
    assert_int_equal(rig_finish(rig, link), CODE_INVALID);
    assert_contains(rig->status.message, "in place of a StorageRequest");
    assert_int_equal(rig_run(rig, KIND(UNSPECIFIED), "job", 1), CODE_INVALID);
    assert_int_equal(rig_run(rig, KIND(WRITE), "job", 1), CODE_INVALID);
    assert_int_equal(rig_run(rig, KIND(COMMIT), "job", 1), CODE_INVALID);
}

/* While a test holds this lock, no request can create a file. */
static pthread_mutex_t create_lock = PTHREAD_MUTEX_INITIALIZER;

__typeof__(blob_store_create) __real_blob_store_create, __wrap_blob_store_create;

struct blob_stream *__wrap_blob_store_create(const struct blob_store *blobs, const char *path,
                                             uint64_t bytes, struct status *status)
{
    pthread_mutex_lock(&create_lock);
    pthread_mutex_unlock(&create_lock);
    return __real_blob_store_create(blobs, path, bytes, status);
}

static void a_write_applies_backpressure_and_can_be_cancelled(void **state)
{
    struct storage_rig *rig = *state;
    sample_make(&rig->sample, 2000000, 1);
    struct span_iter iter;
    struct link *link = rig_start_write(rig, "job", 1, 0, &iter);
    uint64_t total = span_iter_bytes(iter);
    assert_false(link_has_room(link));
    pthread_mutex_lock(&create_lock);
    rig_poll(rig);
    while (link_has_room(link))
        rig_send_span(rig, link, &iter, span_iter_message_elements(&iter));
    pthread_mutex_unlock(&create_lock);
    assert_in_range(total - span_iter_bytes(iter), 4 << 20, 10 << 20);
    while (!link_has_room(link))
        rig_poll(rig);
    assert_true(file_exists("storage/job/00000001" WRITER "/shard-0.safetensors.partial"));
    link_close(link, NULL);
    assert_int_equal(rig_run(rig, KIND(ABANDON), "job", 1), CODE_OK);
    assert_false(file_exists("storage/job/00000001" WRITER));
    rig_poll_until_idle(rig);
}

static void any_request_can_be_cancelled_at_any_point(void **state)
{
    struct storage_rig *rig = *state;
    sample_make(&rig->sample, 1500000, 1);
    rig_save(rig, "job");
    const Wire__StorageRequest__Kind kinds[] = {KIND(READ), KIND(WRITE), KIND(VERIFY), KIND(OPEN)};
    for (unsigned turn = 0; turn < 40; turn++) {
        Wire__StorageRequest request = make_request(kinds[turn % 4], "job", turn % 4 == 1 ? 2 : 1);
        request.record = &rig->sample.record;
        struct link *link = rig_start(rig, &request);
        for (unsigned polls = 0; polls < turn / 4 && !link->ended; polls++)
            rig_poll(rig);
        link_close(link, NULL);
        if (turn % 3 == 0)
            rig_open(rig, "storage");
        rig_poll_until_idle(rig);
    }
    assert_string_equal(rig_list(rig, "job"), "job:1");
    assert_false(file_exists("storage/job/00000002" WRITER "/shard-0.safetensors.partial"));
}

static void requests_on_one_job_run_in_order(void **state)
{
    struct storage_rig *rig = *state;
    rig_save(rig, "job");
    Wire__StorageRequest retire = make_request(KIND(RETIRE), "job", 0);
    struct link *link = rig_start(rig, &retire);
    assert_int_equal(rig_run(rig, KIND(OPEN), "job", 0), CODE_NOT_FOUND);
    assert_int_equal(rig_finish(rig, link), CODE_OK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(any_shard_count_reads_what_any_other_wrote),
        RIG_TEST(a_reader_may_ask_for_some_arrays_only),
        RIG_TEST(a_reader_cannot_ask_for_what_is_not_there),
        RIG_TEST(the_whole_record_comes_back),
        RIG_TEST(every_job_name_stays_inside_the_storage),
        RIG_TEST(requests_on_an_empty_storage_create_nothing),
        RIG_TEST(the_probe_makes_the_folder_and_leaves_only_its_mark),
        RIG_TEST(ids_only_grow),
        RIG_TEST(open_takes_the_newest_that_is_not_retired),
        RIG_TEST(a_copied_job_opens_under_its_new_name),
        RIG_TEST(a_renamed_checkpoint_does_not_hide_its_descendants),
        RIG_TEST(abandoning_removes_only_what_is_unfinished),
        RIG_TEST(a_commit_needs_its_claim_and_every_file),
        RIG_TEST(a_full_disk_is_named_and_the_last_checkpoint_survives),
        RIG_TEST(frames_out_of_place_end_the_request),
        RIG_TEST(a_write_applies_backpressure_and_can_be_cancelled),
        RIG_TEST(any_request_can_be_cancelled_at_any_point),
        RIG_TEST(requests_on_one_job_run_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
