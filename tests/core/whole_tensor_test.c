/* Tests of steps by rules that need a tensor whole, and of all that goes on during a long one. */
#include <stdlib.h>

#include "kernels/tensor_update.h"
#include "server/lead/job/job.h"
#include "tests/core/test_cluster.h"

enum {
    LARGE,
    ODD,
    /* With slices this short, a step of the large tensor takes thousands of polls. */
    SHORT_SLICE_ELEMENTS = 1000,
    POLL_PERIOD_MS = 100,
    /* This is longer than any of the deadlines of a reader and of a new call. */
    LONG_UPDATE_MS = 70000,
};

static struct test_join_options whole(const char *rule, uint32_t rank, uint32_t world_size)
{
    return (struct test_join_options){rank, world_size, .matrix_rule = rule, .is_patient = true};
}

static void begin_steps(struct test_cluster *cluster, size_t count)
{
    for (size_t i = 0; i < count; i++)
        test_trainer_step(cluster, &cluster->trainers[i]);
}

static void assert_has_stepped(const struct test_trainer *trainer, uint64_t step_count)
{
    if (trainer_failure(trainer->core))
        fail_msg("%s", trainer_failure(trainer->core)->message);
    assert_false(trainer_is_busy(trainer->core));
    assert_int_equal(trainer_result(trainer->core)->step_count, step_count);
}

/* ---- The result */

/* One tensor, which is stepped in one go and with no shard. */
struct serial_tensor {
    const struct rule *rule;
    struct tensor_shape shape;
    uint64_t steps;
    float *weights;
    float *moments[RULE_MAX_MOMENTS];
    float *workspace;
};

static struct serial_tensor serial_new(struct test_cluster *cluster, const char *rule, size_t index)
{
    struct status status;
    const Wire__Tensor *tensor = cluster->trainers[0].spec.model.tensors[index];
    struct serial_tensor serial = {rule_find(rule, &status),
                                   .shape = {tensor->shape, tensor->n_shape}};
    serial.weights = calloc(tensor->elements, sizeof(float));
    memcpy(serial.weights, cluster->trainers[0].weights[index], tensor->elements * sizeof(float));
    for (size_t i = 0; i < RULE_MAX_MOMENTS; i++)
        serial.moments[i] = calloc(tensor->elements, sizeof(float));
    serial.workspace =
        malloc(tensor_update_workspace_bytes(cluster->device, serial.rule, serial.shape));
    assert_true(tensor_update_ready(cluster->device, serial.rule, &status));
    return serial;
}

static void serial_free(struct serial_tensor *serial)
{
    free(serial->weights);
    for (size_t i = 0; i < RULE_MAX_MOMENTS; i++)
        free(serial->moments[i]);
    free(serial->workspace);
}

static void serial_step(struct serial_tensor *serial, struct test_cluster *cluster, size_t index,
                        double scale)
{
    float factor = (float)(1.0 / (double)cluster->trainer_count * scale);
    for (uint64_t k = 0; k < TEST_ELEMENTS[index]; k++) {
        float sum = 0;
        for (size_t rank = 0; rank < cluster->trainer_count; rank++)
            if (cluster->trainers[rank].gradients[index])
                sum += cluster->trainers[rank].gradient_buffers[index][k];
        serial->workspace[k] = factor * sum;
    }
    struct tensor_update update;
    tensor_update_begin(&update, cluster->device, serial->rule,
                        cluster->trainers[0].spec.groups[1]->options,
                        (struct rule_history){.steps = serial->steps++}, serial->shape,
                        serial->weights, serial->moments, serial->workspace);
    while (!tensor_update_advance(&update, &(uint64_t){0}))
        continue;
}

/* The gradients are whole numbers, so that a team's order of adding makes no difference. */
static void draw_gradients(struct test_trainer *trainer, uint64_t *random)
{
    for (size_t i = 0; i < TEST_TENSOR_COUNT; i++) {
        trainer->gradients[i] = trainer->gradient_buffers[i];
        for (uint64_t k = 0; k < TEST_ELEMENTS[i]; k++)
            trainer->gradient_buffers[i][k] = (float)(int8_t)(next_random(random) >> 32);
    }
}

static void any_shards_transports_and_scales_give_the_serial_bits(void **state)
{
    (void)state;
    static const double scales[][2] = {{1, 1}, {0.25, 0.3}, {0, 1}};
    for (unsigned seed = 0; seed < 10; seed++) {
        const char *rule = seed % 2 ? "muon" : "adafactor";
        struct test_cluster *cluster = test_cluster_new(1 + seed % TEST_MAX_SHARDS, seed);
        for (uint32_t rank = 0; rank < 3; rank++) {
            struct test_join_options options = whole(rule, rank, 3);
            options.shared = seed >> rank & 1;
            options.place = seed % 3 == 2 && rank > 0 ? "a" : NULL;
            test_cluster_join(cluster, options);
        }
        test_cluster_settle(cluster);
        struct serial_tensor serial[] = {serial_new(cluster, rule, LARGE),
                                         serial_new(cluster, rule, ODD)};
        float scalar = 100;
        for (size_t step = 0; step < 3; step++) {
            float scalar_sum = 0;
            for (size_t rank = 0; rank < 3; rank++) {
                struct test_trainer *trainer = &cluster->trainers[rank];
                draw_gradients(trainer, &cluster->random);
                if (rank == step)
                    trainer->gradients[ODD] = NULL;
                scalar_sum += trainer->gradient_buffers[2][0];
                for (size_t i = LARGE; step > 0 && i <= ODD; i++)
                    test_trainer_scale(trainer, 1U << i, scales[step][i]);
            }
            begin_steps(cluster, 3);
            test_cluster_settle(cluster);
            scalar -= (float)(1.0 / 3) * scalar_sum;
            for (size_t i = LARGE; i <= ODD; i++)
                serial_step(&serial[i], cluster, i, scales[step][i]);
            for (const struct test_trainer *trainer = cluster->trainers;
                 trainer < cluster->trainers + 3; trainer++) {
                assert_has_stepped(trainer, step + 1);
                assert_all_equal(trainer->weights[2], 1, scalar);
                for (size_t i = LARGE; i <= ODD; i++)
                    assert_true(memcmp(trainer->weights[i], serial[i].weights,
                                       TEST_ELEMENTS[i] * sizeof(float)) == 0);
            }
        }
        assert_true(serial[LARGE].weights[0] != 100);
        serial_free(&serial[LARGE]);
        serial_free(&serial[ODD]);
        test_cluster_free(cluster);
    }
}

/* ---- Refusals */

static void assert_all_are_refused(struct test_cluster *cluster, enum code code, const char *text)
{
    for (size_t i = 0; i < cluster->trainer_count; i++) {
        assert_status(trainer_failure(cluster->trainers[i].core), code, text);
        assert_all_equal(cluster->trainers[i].weights[LARGE], TEST_ELEMENTS[LARGE], 100);
    }
}

static void a_striped_tensor_is_not_stepped_as_a_whole(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    for (uint32_t rank = 0; rank < 2; rank++)
        test_cluster_join(cluster, whole("sgd", rank, 2));
    test_cluster_settle(cluster);
    struct status status;
    for (size_t rank = 0; rank < 2; rank++)
        assert_true(optimizer_spec_set_rule(&cluster->trainers[rank].spec, 1, "muon", &status));
    begin_steps(cluster, 2);
    test_cluster_settle(cluster);
    assert_all_are_refused(cluster, CODE_PRECONDITION, "muon needs 'large' whole on one shard");
    test_cluster_free(cluster);
}

static void a_matrix_that_does_not_fit_is_refused_by_name(void **state)
{
    (void)state;
    /* The weights fit at first. The moment then does not, or else the workspace does not. */
    for (uint64_t arrays = 0; arrays < 2; arrays++) {
        struct test_cluster *cluster = test_cluster_new(3, arrays);
        for (uint32_t rank = 0; rank < 2; rank++) {
            struct test_join_options options = whole("muon", rank, 2);
            options.shared = true;
            test_cluster_join(cluster, options);
        }
        test_cluster_settle(cluster);
        cluster->budget.limit_bytes =
            cluster->budget.spent_bytes + 100000 + arrays * TEST_ELEMENTS[LARGE] * sizeof(float);
        begin_steps(cluster, 2);
        test_cluster_settle(cluster);
        assert_all_are_refused(cluster, CODE_EXHAUSTED, "'large' alone needs 4.6 MiB");
        assert_all_are_refused(cluster, CODE_EXHAUSTED, "is needed, but only");
        assert_int_equal(cluster->budget.spent_bytes, 0);
        test_cluster_free(cluster);
    }
}

static void the_workspace_grows_for_a_larger_tensor(void **state)
{
    (void)state;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_trainer *trainer = test_cluster_join(cluster, whole("adafactor", 0, 1));
    test_cluster_settle(cluster);
    struct serial_tensor serial = serial_new(cluster, "adafactor", LARGE);
    for (uint64_t step = 1; step <= 2; step++) {
        draw_gradients(trainer, &cluster->random);
        if (step == 1)
            trainer->gradients[LARGE] = NULL;
        begin_steps(cluster, 1);
        test_cluster_settle(cluster);
        assert_has_stepped(trainer, step);
    }
    serial_step(&serial, cluster, LARGE, 1);
    assert_memory_equal(trainer->weights[LARGE], serial.weights,
                        TEST_ELEMENTS[LARGE] * sizeof(float));
    serial_free(&serial);
    test_cluster_free(cluster);
}

/* ---- A restore that gives a tensor a rule with a longer moment */

static struct link *read_row_variance(struct test_cluster *cluster)
{
    Wire__ReadTensorRequest request = WIRE__READ_TENSOR_REQUEST__INIT;
    request.tensor = "large";
    request.moment = "row_var";
    return test_cluster_call_lead(cluster, &METHOD_READ_TENSOR, &request.base);
}

/* Returns a cluster whose one trainer has stepped by Adafactor, which leaves row variances of 9. */
static struct test_cluster *cluster_with_variances(void)
{
    struct test_cluster *cluster = test_cluster_new(2, 0);
    struct test_trainer *trainer = test_cluster_join(cluster, whole("adafactor", 0, 1));
    test_cluster_settle(cluster);
    test_trainer_fill(trainer, 3);
    begin_steps(cluster, 1);
    test_cluster_settle(cluster);
    assert_has_stepped(trainer, 1);
    return cluster;
}

/* The momentum is the trainer's gradients, and takes the place of the row variances. */
static void begin_restore_under_muon(struct test_cluster *cluster)
{
    static uint64_t step_count = 5;
    static void *momentum[TEST_TENSOR_COUNT];
    struct test_trainer *trainer = &cluster->trainers[0];
    momentum[LARGE] = trainer->gradient_buffers[LARGE];
    struct state_buffers buffers = {&step_count, .moment_count = 1,
                                    .moments = {{"momentum_buffer", momentum}}};
    struct status status;
    assert_true(optimizer_spec_set_rule(&trainer->spec, 1, "muon", &status));
    assert_true(trainer_load(trainer->core, &trainer->arrays, &buffers, cluster->now_ms, &status));
}

static void a_moment_that_has_grown_for_a_failed_load_keeps_its_values(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_variances();
    /* The longer moment fits, but the copy in which the load would wait does not. */
    uint64_t grown_bytes = cluster->budget.spent_bytes + TEST_ELEMENTS[LARGE] * sizeof(float);
    cluster->budget.limit_bytes = grown_bytes + 100000;
    begin_restore_under_muon(cluster);
    test_cluster_settle(cluster);
    assert_status(&trainer_result(cluster->trainers[0].core)->refusal, CODE_EXHAUSTED,
                  "a second copy");
    assert_true(cluster->budget.spent_bytes >= grown_bytes);

    struct link *reader = read_row_variance(cluster);
    test_cluster_settle(cluster);
    const Wire__ReadTensorResponse *response = link_peek(reader);
    assert_non_null(response);
    assert_int_equal(response->step, 1);
    assert_int_equal(response->n_values, 20);
    assert_all_equal(response->values, response->n_values, 9);
    link_close(reader, NULL);
    test_cluster_free(cluster);
}

static void a_read_that_waits_for_the_restore_gets_no_other_moment(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_with_variances();
    /* A pin on an earlier step holds the job's one copy, so the reader has to wait its turn. */
    Wire__PinSnapshot pin = WIRE__PIN_SNAPSHOT__INIT;
    pin.protocol = PROTOCOL_VERSION;
    pin.job = "job";
    struct link *holder = test_cluster_call_lead(cluster, &METHOD_CONTROL, NULL);
    frame_send(holder, (struct round_id){0}, &pin.base, NULL);
    test_cluster_settle(cluster);
    begin_steps(cluster, 1);
    test_cluster_settle(cluster);
    struct link *reader = read_row_variance(cluster);
    test_cluster_settle(cluster);

    begin_restore_under_muon(cluster);
    test_cluster_settle(cluster);
    assert_has_stepped(&cluster->trainers[0], 5);
    link_close(holder, NULL);
    test_cluster_settle(cluster);
    assert_null(link_peek(reader));
    assert_status(&reader->status, CODE_ABORTED, "a restore has given 'large' another rule");
    link_close(reader, NULL);
    test_cluster_free(cluster);
}

/* ---- A library that is slow to load */

/* A device that holds its shard's thread while it loads its library. The trainers go on meanwhile,
 * and so does the lead unless it shares that thread. */
static struct {
    struct test_cluster *cluster;
    const struct device_ops *real;
    uint64_t delay_ms;
    bool holds_lead;
} slow;

static bool load_slowly(struct device *device, struct status *status)
{
    struct test_cluster *cluster = slow.cluster;
    for (; slow.delay_ms > 0; slow.delay_ms -= POLL_PERIOD_MS) {
        cluster->now_ms += POLL_PERIOD_MS;
        for (size_t i = 0; i < cluster->trainer_count; i++)
            trainer_poll(cluster->trainers[i].core, cluster->now_ms);
        while (!slow.holds_lead && lead_poll(cluster->lead, cluster->now_ms))
            continue;
    }
    return slow.real->ready_products(device, status);
}

static void loading_a_library_costs_no_member_its_lease(void **state)
{
    (void)state;
    static const uint64_t delays_ms[] = {TEST_LEASE_MS / 2, TEST_LEASE_MS, 10 * TEST_LEASE_MS};
    for (unsigned seed = 0; seed < 6; seed++) {
        struct test_cluster *cluster = test_cluster_new(2, seed);
        for (uint32_t rank = 0; rank < 2; rank++) {
            struct test_join_options options = whole("muon", rank, 2);
            options.min_trainers = 1;
            test_cluster_join(cluster, options);
        }
        test_cluster_pass_time(cluster, TEST_LEASE_MS);
        slow.cluster = cluster;
        slow.real = cluster->device->ops;
        slow.delay_ms = delays_ms[seed / 2];
        slow.holds_lead = seed % 2;
        struct device_ops ops = *slow.real;
        ops.ready_products = load_slowly;
        cluster->device->ops = &ops;
        begin_steps(cluster, 2);
        test_cluster_pass_time(cluster, TEST_LEASE_MS);
        assert_int_equal(slow.delay_ms, 0);
        assert_int_equal(test_cluster_job(cluster)->members.count, 2);
        assert_int_equal(test_cluster_job(cluster)->round.retries, 0);
        for (size_t rank = 0; rank < 2; rank++)
            assert_has_stepped(&cluster->trainers[rank], 1);
        test_cluster_free(cluster);
    }
}

/* ---- A long update */

/* Returns a cluster of one shard, whose one trainer's first step is being applied. */
static struct test_cluster *cluster_in_update(bool shared)
{
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_join_options options = whole("adafactor", 0, 2);
    options.min_trainers = 1;
    options.shared = shared;
    struct test_trainer *trainer = test_cluster_join(cluster, options);
    test_cluster_pass_time(cluster, 10 * TEST_LEASE_MS);
    assert_has_stepped(trainer, 0);
    test_trainer_fill(trainer, 1);
    begin_steps(cluster, 1);
    cluster->device->slice_elements = SHORT_SLICE_ELEMENTS;
    for (int polls = 0; !shard_is_applying(cluster->shards[0]); polls++) {
        assert_true(polls < 10000);
        test_cluster_poll(cluster);
    }
    return cluster;
}

/* Lets time pass in the middle of the update. */
static void pass_time_in_update(struct test_cluster *cluster, uint64_t ms)
{
    for (uint64_t end_ms = cluster->now_ms + ms; cluster->now_ms < end_ms;) {
        cluster->now_ms += POLL_PERIOD_MS;
        test_cluster_poll(cluster);
    }
    assert_true(shard_is_applying(cluster->shards[0]));
}

static void a_finished_tensor_leaves_while_the_next_is_updated(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_update(true);
    const struct test_trainer *trainer = &cluster->trainers[0];
    while (trainer->weights[LARGE][0] == 100) {
        assert_true(shard_is_applying(cluster->shards[0]));
        test_cluster_poll(cluster);
    }
    assert_true(shard_is_applying(cluster->shards[0]));
    assert_true(trainer->weights[ODD][0] == 100);
    test_cluster_free(cluster);
}

static void a_reader_and_a_newcomer_outwait_a_long_update(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_update(false);
    Wire__ReadTensorRequest request = WIRE__READ_TENSOR_REQUEST__INIT;
    request.tensor = "odd";
    struct link *reader = test_cluster_call_lead(cluster, &METHOD_READ_TENSOR, &request.base);
    struct test_join_options options = whole("adafactor", 1, 2);
    options.min_trainers = 1;
    options.resume = true;
    const struct test_trainer *newcomer = test_cluster_join(cluster, options);
    pass_time_in_update(cluster, LONG_UPDATE_MS);
    assert_false(reader->ended);

    test_cluster_settle(cluster);
    const struct test_trainer *trainer = &cluster->trainers[0];
    assert_has_stepped(trainer, 1);
    assert_has_stepped(newcomer, 1);
    float weight = trainer->weights[ODD][0];
    assert_true(weight < 100);
    assert_all_equal(newcomer->weights[ODD], TEST_ELEMENTS[ODD], weight);
    const Wire__ReadTensorResponse *response = link_peek(reader);
    assert_non_null(response);
    assert_int_equal(response->step, 1);
    assert_all_equal(response->values, TEST_ELEMENTS[ODD], weight);
    link_close(reader, NULL);
    test_cluster_free(cluster);
}

static void assert_job_waits_for(struct test_cluster *cluster, const char *expected)
{
    char text[WAITING_TEXT_BYTES];
    uint32_t ranks[MAX_TRAINERS];
    waiting_explain(test_cluster_job(cluster), text, ranks);
    assert_string_equal(text, expected);
}

static void the_lead_names_the_shard_only_while_it_updates(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_update(false);
    pass_time_in_update(cluster, 1000);
    assert_job_waits_for(cluster, "shard 0 (s:1) to finish updating the weights");
    test_cluster_settle(cluster);
    assert_job_waits_for(cluster, "rank 0 to push");
    test_cluster_free(cluster);
}

/* The trainers can set their progress only once the update is over. */
static void a_due_checkpoint_and_a_transfer_outwait_a_long_update(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_update(false);
    struct job *job = test_cluster_job(cluster);
    save_schedule_owe(job);
    for (int i = 0; i < 5; i++) {
        pass_time_in_update(cluster, 500);
        assert_false(save_schedule_poll(job));
    }
    struct transfer_tracker transfer = {.last_progress_ms = 1};
    assert_true(transfer_tracker_check_stall(&transfer, job));

    test_cluster_settle(cluster);
    assert_false(save_schedule_poll(job));
    job->cluster->now_ms += 1000;
    assert_true(save_schedule_poll(job));
    transfer.last_progress_ms = 1;
    assert_false(transfer_tracker_check_stall(&transfer, job));
    test_cluster_free(cluster);
}

static void a_frozen_shard_stops_no_deadline(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_update(false);
    pass_time_in_update(cluster, 1000);
    assert_true(partitions_are_applying(test_cluster_job(cluster)));
    struct shard *frozen = cluster->shards[0];
    cluster->shards[0] = NULL;
    test_cluster_pass_time(cluster, 6000);
    assert_false(partitions_are_applying(test_cluster_job(cluster)));
    cluster->shards[0] = frozen;
    test_cluster_free(cluster);
}

/* A device that, like a busy GPU, never finishes unless it is waited for. */
static struct {
    uint64_t marks;
    struct device_ops ops;
} busy;

static uint64_t count_mark(struct device *device)
{
    (void)device;
    return ++busy.marks;
}

static enum device_progress stay_busy(struct device *device, uint64_t mark, bool wait,
                                      struct status *status)
{
    (void)device, (void)mark, (void)status;
    return wait ? DEVICE_REACHED : DEVICE_WORKING;
}

static void a_shard_sleeps_only_through_a_long_wait_for_its_device(void **state)
{
    (void)state;
    struct test_cluster *cluster = cluster_in_update(true);
    struct shard *shard = cluster->shards[0];
    const struct device_ops *real = cluster->device->ops;
    busy.ops = *real;
    busy.ops.mark = count_mark;
    busy.ops.progress = stay_busy;
    cluster->device->ops = &busy.ops;
    for (int polls = 0; polls < 10; polls++)
        assert_true(shard_poll(shard, cluster->now_ms));
    uint64_t marks = busy.marks;
    cluster->now_ms += 500;
    assert_false(shard_poll(shard, cluster->now_ms));
    assert_true(shard_is_applying(shard));
    assert_int_equal(busy.marks, marks);

    cluster->device->ops = real;
    test_cluster_settle(cluster);
    assert_has_stepped(&cluster->trainers[0], 1);
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_shards_transports_and_scales_give_the_serial_bits),
        cmocka_unit_test(a_striped_tensor_is_not_stepped_as_a_whole),
        cmocka_unit_test(a_matrix_that_does_not_fit_is_refused_by_name),
        cmocka_unit_test(the_workspace_grows_for_a_larger_tensor),
        cmocka_unit_test(a_moment_that_has_grown_for_a_failed_load_keeps_its_values),
        cmocka_unit_test(a_read_that_waits_for_the_restore_gets_no_other_moment),
        cmocka_unit_test(loading_a_library_costs_no_member_its_lease),
        cmocka_unit_test(a_finished_tensor_leaves_while_the_next_is_updated),
        cmocka_unit_test(a_reader_and_a_newcomer_outwait_a_long_update),
        cmocka_unit_test(the_lead_names_the_shard_only_while_it_updates),
        cmocka_unit_test(a_due_checkpoint_and_a_transfer_outwait_a_long_update),
        cmocka_unit_test(a_frozen_shard_stops_no_deadline),
        cmocka_unit_test(a_shard_sleeps_only_through_a_long_wait_for_its_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
