/* Guards the checkpoint format against accidental change. In stored/, checkpoint 1 is in version 1,
 * and checkpoint 2 is the same state in version 2. Never write those again; for each new version,
 * add another beside them. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "storage/layout.h"
#include "tests/storage/rig.h"

#define JOB "tiny/é"

static const Wire__Record *open_stored(struct storage_rig *rig, uint32_t version)
{
    rig_open(rig, HERE "/stored");
    assert_int_equal(rig_run(rig, KIND(OPEN), JOB, version), CODE_OK);
    assert_int_equal(rig_checkpoint(rig, 0)->version, version);
    assert_int_equal(rig->answer_count, 2);
    return message_frame(rig->answers[1])->record;
}

static void assert_describes_job(const Wire__Record *record)
{
    assert_string_equal(record_first_rule(record)->name, "sgd");
    assert_int_equal(record->step, 7);
    assert_int_equal(record->map->shards, 2);

    assert_int_equal(record->n_tensors, 4);
    assert_memory_equal(record->steps, ((uint64_t[]){7, 0, 0, 5}), 32);
    assert_memory_equal(record->arrays.data, ((uint8_t[]){3, 1, 1, 3}), 4);
    const Wire__Tensor *tied = record->tensors[0];
    assert_string_equal(tied->name, "embedding.weight");
    assert_string_equal(tied->aliases[0], "head.weight");
    assert_int_equal(tied->dtype, DTYPE_F16);
    assert_memory_equal(tied->shape, ((uint64_t[]){2, 3}), 16);
    assert_true(record->tensors[2]->buffer && record->tensors[2]->n_shape == 0);

    const Wire__Progress *progress = record->progress;
    assert_string_equal(progress->experiment, "sweep");
    assert_string_equal(progress->trial, "seven");
    assert_int_equal(progress->batches, 28);
    assert_string_equal(progress->metrics[0]->name, "loss");
    assert_true(progress->metrics[0]->value == 0.1 && progress->metrics[1]->value == INFINITY);
    assert_int_equal(progress->extra.len, 6);
    assert_memory_equal(progress->extra.data, "\0state", 6);
}

static void the_stored_checkpoints_describe_their_job(void **state)
{
    const Wire__Record *record = open_stored(*state, 1);
    assert_describes_job(record);
    assert_int_equal(record->last->epoch, 0x41958f0d583eee56);
    assert_string_equal(rig_checkpoint(*state, 0)->time, "2026-12-25T16:07:36.068Z");
    assert_int_equal(rig_checkpoint(*state, 0)->bytes, 4790);
    uint64_t history = record->lineage->history;

    record = open_stored(*state, 2);
    assert_describes_job(record);
    assert_int_equal(record->lineage->history, history);
    assert_int_equal(rig_checkpoint(*state, 0)->parent, 1);
}

static void assert_span(const struct message *message, const void *expected, size_t bytes)
{
    assert_int_equal(message->payload.bytes, bytes);
    assert_memory_equal(message->payload.parts[0].iov_base, expected, bytes);
}

static void assert_gives_elements(struct storage_rig *rig, uint32_t version)
{
    Wire__Record record = *open_stored(rig, version);
    record.map = NULL;
    Wire__StorageRequest request = make_request(KIND(READ), JOB, version);
    request.writer = record.source->writer;
    request.record = &record;
    assert_int_equal(rig_finish(rig, rig_start(rig, &request)), CODE_OK);
    assert_int_equal(rig->answer_count, 7);
    float counting[1026];
    for (int i = 0; i < 1026; i++)
        counting[i] = (float)i;
    assert_span(rig->answers[0], (float[]){1, -2, 0.5F, 0.25F, 3, -0.125F}, 24);
    assert_span(rig->answers[1], (float[]){6, 5, 4, 3, 2, 1}, 24);
    assert_span(rig->answers[2], counting, 4096);
    assert_span(rig->answers[3], counting + 1024, 8);
    assert_span(rig->answers[4], (int64_t[]){1099511627776}, 8);
    assert_span(rig->answers[5], (float[]){-1, 1}, 8);
    assert_span(rig->answers[6], (float[]){0.75F, -0.75F}, 8);
}

static void the_stored_checkpoints_give_their_elements(void **state)
{
    assert_gives_elements(*state, 1);
    assert_gives_elements(*state, 2);
}

/* The stored checkpoints are too small to show this. */
static void long_runs_are_cut_where_they_always_were(void **state)
{
    struct storage_rig *rig = *state;
    sample_make(&rig->sample, 262145, 1);
    rig_save(rig, "job");
    char header[2048] = "";
    FILE *file = fopen("storage/job/00000001" WRITER "/shard-0.safetensors", "re");
    assert_int_equal(fread(header, 1, sizeof header - 1, file), sizeof header - 1);
    fclose(file);
    assert_contains(header + 8, "\"weights/large/262144\":{\"dtype\":\"F32\",\"shape\":[1],"
                                "\"data_offsets\":[1048579,1048583]},\"exp_avg/large/0\"");
}

static void a_long_name_has_the_folder_that_it_always_had(void **state)
{
    (void)state;
    char job[101] = "";
    memset(job, '/', 100);
    struct label folder = layout_job_folder(job);
    assert_int_equal(strlen(folder.text), 253);
    assert_string_equal(folder.text + 216, "=2F==3c2faa50d713b5cf99b44b0eecd8705d");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(the_stored_checkpoints_describe_their_job),
        RIG_TEST(the_stored_checkpoints_give_their_elements),
        RIG_TEST(long_runs_are_cut_where_they_always_were),
        cmocka_unit_test(a_long_name_has_the_folder_that_it_always_had),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
