/* Tests of the job's data cursor at the lead, and of the Assignments that it gives out. */
#include <math.h>

#include "server/lead/job/job.h"
#include "tests/core/test_cluster.h"

enum {
    LENGTH = 20,
    BATCH_SIZE = 3,
};

static struct sampler *sampler_of(struct test_cluster *cluster, size_t index)
{
    return trainer_sampler(cluster->trainers[index].core);
}

/* The data is not shuffled, so a sample's index is its position in the epoch. */
static void set_length(struct test_cluster *cluster, size_t index, uint64_t length)
{
    Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
    order.length = length;
    struct status status;
    assert_true(sampler_set(sampler_of(cluster, index), &order, BATCH_SIZE, &status));
}

/* Returns the first index of the trainer's next batch, or -1 if it has none. */
static int64_t draw(struct test_cluster *cluster, size_t index)
{
    uint64_t indices[BATCH_SIZE];
    size_t count;
    struct status status;
    assert_true(sampler_draw(sampler_of(cluster, index), UINT64_MAX, indices, &count, &status));
    return count > 0 ? (int64_t)indices[0] : -1;
}

static void use(struct test_cluster *cluster, size_t index)
{
    struct status status;
    assert_true(sampler_use(sampler_of(cluster, index), &status));
}

static void draw_and_use(struct test_cluster *cluster, size_t index, int64_t expected)
{
    assert_int_equal(draw(cluster, index), expected);
    use(cluster, index);
}

static void sit_out(struct test_cluster *cluster, size_t index)
{
    struct test_trainer *trainer = &cluster->trainers[index];
    struct status status;
    assert_true(trainer_sit_out(trainer->core, &trainer->arrays, cluster->now_ms, &status));
}

static void step_all(struct test_cluster *cluster)
{
    for (size_t i = 0; i < cluster->trainer_count; i++)
        if (cluster->trainers[i].core)
            test_trainer_step(cluster, &cluster->trainers[i]);
    test_cluster_settle(cluster);
}

static size_t join(struct test_cluster *cluster, uint32_t rank, uint64_t length)
{
    test_cluster_join(cluster,
                      (struct test_join_options){rank, 2, .resume = true, .min_trainers = 1});
    size_t index = cluster->trainer_count - 1;
    set_length(cluster, index, length);
    return index;
}

/* Returns an elastic job whose two members have sat out once, and so have their shares. */
static struct test_cluster *two_samplers(void)
{
    struct test_cluster *cluster = test_cluster_new(1, 0);
    join(cluster, 0, LENGTH);
    join(cluster, 1, LENGTH);
    test_cluster_settle(cluster);
    sit_out(cluster, 0);
    sit_out(cluster, 1);
    test_cluster_settle(cluster);
    return cluster;
}

/* The same, after a step that has used positions 0 to 5. */
static struct test_cluster *two_samplers_at_step_one(void)
{
    struct test_cluster *cluster = two_samplers();
    draw_and_use(cluster, 0, 0);
    draw_and_use(cluster, 1, 3);
    step_all(cluster);
    return cluster;
}

static void assert_status_shows(struct test_cluster *cluster, uint64_t data_epoch,
                                uint64_t samples_used)
{
    struct message *message = test_cluster_status(cluster);
    const Wire__DataStatus *data = ((const Wire__GetStatusResponse *)message->body)->jobs[0]->data;
    assert_int_equal(data->data_epoch, data_epoch);
    assert_int_equal(data->samples_used, samples_used);
    message_free(message);
}

static void kill_and_expel(struct test_cluster *cluster, size_t index)
{
    test_trainer_kill(&cluster->trainers[index]);
    test_cluster_pass_time(cluster, TEST_LEASE_MS + 100);
}

static void a_skipped_step_uses_its_samples_too(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_samplers_at_step_one();
    assert_status_shows(cluster, 0, 6);
    draw_and_use(cluster, 0, 6);
    draw_and_use(cluster, 1, 9);
    test_trainer_fill(&cluster->trainers[1], NAN);
    step_all(cluster);
    assert_false(trainer_result(cluster->trainers[0].core)->applied);
    assert_status_shows(cluster, 0, 12);
    test_cluster_free(cluster);
}

static void a_dead_members_batches_go_out_first(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_samplers();
    draw_and_use(cluster, 0, 0);
    draw_and_use(cluster, 1, 3);
    assert_int_equal(draw(cluster, 1), 9);
    step_all(cluster);
    use(cluster, 1);
    kill_and_expel(cluster, 1);
    draw_and_use(cluster, 0, 6);
    step_all(cluster);
    assert_status_shows(cluster, 0, 9);
    draw_and_use(cluster, 0, 9);
    test_cluster_free(cluster);
}

static void a_dead_members_samples_count_if_they_are_in_a_reduced_mean(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_samplers();
    for (size_t i = 0; i < 2; i++) {
        draw_and_use(cluster, i, (int64_t)i * BATCH_SIZE);
        test_trainer_reduce(cluster, &cluster->trainers[i], ALL_TENSORS);
    }
    test_cluster_settle(cluster);
    assert_status_shows(cluster, 0, 0);
    kill_and_expel(cluster, 1);
    step_all(cluster);
    assert_status_shows(cluster, 0, 6);
    test_cluster_free(cluster);
}

static void a_newcomer_sits_out_one_step_and_works_in_the_next(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_samplers_at_step_one();
    kill_and_expel(cluster, 1);
    size_t newcomer = join(cluster, 1, LENGTH);
    test_cluster_settle(cluster);
    assert_int_equal(draw(cluster, newcomer), -1);
    sit_out(cluster, newcomer);
    draw_and_use(cluster, 0, 6);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    draw_and_use(cluster, 0, 9);
    draw_and_use(cluster, newcomer, 12);
    step_all(cluster);
    assert_int_equal(trainer_result(cluster->trainers[0].core)->rank_count, 2);
    assert_status_shows(cluster, 0, 15);
    test_cluster_free(cluster);
}

static void a_member_that_sits_out_keeps_the_batch_that_it_has_used(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_samplers();
    draw_and_use(cluster, 0, 0);
    draw_and_use(cluster, 1, 3);
    sit_out(cluster, 1);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    assert_status_shows(cluster, 0, 3);
    draw_and_use(cluster, 0, 6);
    step_all(cluster);
    assert_status_shows(cluster, 0, 9);
    test_cluster_free(cluster);
}

static void begin_load(struct test_cluster *cluster, size_t index, const Wire__DataCursor *cursor)
{
    static uint64_t step = 1;
    struct test_trainer *trainer = &cluster->trainers[index];
    struct state_buffers buffers = {.step_count = &step, .cursor = cursor};
    struct status status;
    assert_true(trainer_load(trainer->core, &trainer->arrays, &buffers, cluster->now_ms, &status));
}

static void load_on_both(struct test_cluster *cluster, const Wire__DataCursor *cursor)
{
    begin_load(cluster, 0, cursor);
    begin_load(cluster, 1, cursor);
    test_cluster_settle(cluster);
}

static void a_load_replaces_the_cursor_only_if_it_has_one(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_samplers_at_step_one();
    draw_and_use(cluster, 0, 6);
    load_on_both(cluster, NULL);
    draw_and_use(cluster, 1, 9);
    step_all(cluster);
    assert_status_shows(cluster, 0, 12);

    Wire__DataCursor cursor = WIRE__DATA_CURSOR__INIT;
    cursor.order = &sampler_of(cluster, 0)->order;
    cursor.data_epoch = 2;
    cursor.first = 2 * (uint64_t)LENGTH;
    cursor.used = (uint64_t[]){cursor.first, cursor.first + 4};
    cursor.n_used = 2;
    load_on_both(cluster, &cursor);
    assert_status_shows(cluster, 2, 4);
    assert_int_equal(
        message_assignment(test_cluster_job(cluster)->sampling.assignment)->n_batch_sizes, 0);
    step_all(cluster);
    draw_and_use(cluster, 0, 4);

    begin_load(cluster, 0, NULL);
    begin_load(cluster, 1, &cursor);
    test_cluster_settle(cluster);
    assert_status(trainer_failure(cluster->trainers[1].core), CODE_INVALID,
                  "only one of ranks 1 and 0 loads a state that has a sampler's cursor");
    test_cluster_free(cluster);
}

static void the_job_takes_another_data_set_only_between_epochs(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_samplers_at_step_one();
    kill_and_expel(cluster, 1);
    size_t stranger = join(cluster, 1, LENGTH + 1);
    test_cluster_settle(cluster);
    sit_out(cluster, stranger);
    test_trainer_step(cluster, &cluster->trainers[0]);
    test_cluster_settle(cluster);
    assert_status(trainer_failure(cluster->trainers[stranger].core), CODE_PRECONDITION,
                  "the sampler of rank 1 has 21 samples with no shuffle, but the job is in epoch 0 "
                  "of 20 samples");
    test_trainer_kill(&cluster->trainers[stranger]);

    for (int64_t first = 6; first < LENGTH; first += BATCH_SIZE)
        draw_and_use(cluster, 0, first);
    step_all(cluster);
    set_length(cluster, 0, BATCH_SIZE);
    step_all(cluster);
    draw_and_use(cluster, 0, 0);
    step_all(cluster);
    assert_status_shows(cluster, 2, 0);
    assert_int_equal(sampling_cursor(&test_cluster_job(cluster)->sampling)->first,
                     LENGTH + BATCH_SIZE);
    test_cluster_free(cluster);
}

/* Asserts that rank 1 is expelled from the second step, which rank 0 then makes alone. */
static void assert_second_rank_expelled(struct test_cluster *cluster, enum code code,
                                        const char *words, uint64_t samples_used)
{
    step_all(cluster);
    assert_status(trainer_failure(cluster->trainers[1].core), code, words);
    assert_null(trainer_failure(cluster->trainers[0].core));
    assert_status_shows(cluster, 0, samples_used);
    test_cluster_free(cluster);
}

static void members_that_differ_in_their_data_are_both_named(void **state)
{
    (void)state;
    struct test_cluster *cluster = two_samplers();
    set_length(cluster, 1, 7);
    assert_second_rank_expelled(cluster, CODE_INVALID,
                                "rank 1 has 7 samples with no shuffle, but that of rank 0 has 20",
                                0);

    /* A batch that is only drawn holds the job to its data set too. */
    cluster = two_samplers();
    assert_int_equal(draw(cluster, 0), 0);
    set_length(cluster, 1, 7);
    assert_second_rank_expelled(cluster, CODE_PRECONDITION, "finish that epoch", 0);
}

static void a_member_that_claims_positions_which_are_not_its_own_is_expelled(void **state)
{
    (void)state;
    const struct {
        uint64_t used, drawn, reduced; /* one position each, or 0 for none */
        const char *words;
    } cases[] = {
        {5, 0, 0, "position 5 is listed as used, but an earlier step has used it"},
        {0, 5, 0, "position 5 is listed as drawn, but an earlier step"},
        {0, 0, 5, "position 5 is listed as reduced, but an earlier step"},
        {10, 10, 0, "position 10 is listed as both used and drawn"},
        {8, 0, 0, "ranks 0 and 1 have both drawn position 8"},
        {0, 12, 0, "ranks 0 and 1 have both drawn position 12"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct test_cluster *cluster = two_samplers_at_step_one();
        draw_and_use(cluster, 0, 6);
        assert_int_equal(draw(cluster, 0), 12);
        struct sampler *sampler = sampler_of(cluster, 1);
        struct position_set *sets[] = {&sampler->used, &sampler->drawn, &sampler->reduced};
        uint64_t positions[] = {cases[i].used, cases[i].drawn, cases[i].reduced};
        for (size_t set = 0; set < 3; set++)
            if (positions[set])
                assert_true(position_set_add_range(sets[set], positions[set], positions[set] + 1));
        assert_second_rank_expelled(cluster, CODE_INVALID, cases[i].words, 9);
    }
}

/* Each member's list is within the limit, and only their union is not. */
static void too_many_ranges_fail_the_members_and_leave_the_cursor(void **state)
{
    (void)state;
    static uint64_t bounds[2 * MAX_POSITION_RANGES];
    struct test_cluster *cluster = two_samplers_at_step_one();
    for (size_t index = 0; index < 2; index++) {
        for (size_t i = 0; i < 2 * (size_t)MAX_POSITION_RANGES; i++)
            bounds[i] = ((index + 1) << 20) + i;
        assert_true(
            position_set_copy(&sampler_of(cluster, index)->drawn,
                              (struct position_set){bounds, sizeof bounds / sizeof *bounds}));
    }
    step_all(cluster);
    assert_status(trainer_failure(cluster->trainers[0].core), CODE_OUT_OF_RANGE,
                  "the members' drawn positions make 65536 ranges");
    assert_status_shows(cluster, 0, 6);
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_skipped_step_uses_its_samples_too),
        cmocka_unit_test(a_dead_members_batches_go_out_first),
        cmocka_unit_test(a_dead_members_samples_count_if_they_are_in_a_reduced_mean),
        cmocka_unit_test(a_newcomer_sits_out_one_step_and_works_in_the_next),
        cmocka_unit_test(a_member_that_sits_out_keeps_the_batch_that_it_has_used),
        cmocka_unit_test(a_load_replaces_the_cursor_only_if_it_has_one),
        cmocka_unit_test(the_job_takes_another_data_set_only_between_epochs),
        cmocka_unit_test(members_that_differ_in_their_data_are_both_named),
        cmocka_unit_test(a_member_that_claims_positions_which_are_not_its_own_is_expelled),
        cmocka_unit_test(too_many_ranges_fail_the_members_and_leave_the_cursor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
