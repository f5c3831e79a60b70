/* Tests of when a shard sends differences, and of what it does when they cannot serve. */
#include "common/base/text.h"
#include "common/model/difference.h"
#include "server/lead/cluster.h"
#include "server/shard/span_cache.h"
#include "tests/core/test_cluster.h"

#define AUTO WIRE__DIFFERENCE_MODE__DIFFERENCE_MODE_AUTO

/* ---- Trials */

/* Makes `count` transfers that take these times, and returns how many were of differences. */
static unsigned transfer(struct difference_trials *trials, unsigned count, uint64_t whole_ms,
                         uint64_t encoded_ms)
{
    unsigned encoded = 0;
    for (unsigned i = 0; i < count; i++) {
        difference_trials_count(trials);
        bool is_encoded = difference_trials_choose(trials);
        difference_trials_record(trials, is_encoded ? encoded_ms : whole_ms, 1000);
        encoded += is_encoded;
    }
    return encoded;
}

static void a_slow_link_pays_for_one_whole_transfer_in_its_first_fifty(void **state)
{
    (void)state;
    struct difference_trials trials = difference_trials_new(AUTO);
    assert_int_equal(transfer(&trials, 50, 400, 100), 49);
    assert_in_range(transfer(&trials, 10000, 400, 100), 9980, 9999);
}

static void differences_go_off_on_a_fast_link_and_come_back_if_it_slows(void **state)
{
    (void)state;
    struct difference_trials trials = difference_trials_new(AUTO);
    assert_in_range(transfer(&trials, 1000, 50, 48), 1, 6);
    transfer(&trials, 1100, 400, 100);
    assert_true(transfer(&trials, 100, 400, 100) > 95);
}

static void a_hiccup_in_a_trial_costs_only_a_few_transfers(void **state)
{
    (void)state;
    struct difference_trials trials = difference_trials_new(AUTO);
    transfer(&trials, 2, 400, 60000);
    assert_true(transfer(&trials, 50, 400, 100) > 40);
}

/* Makes a read from this address, and returns whether it was to be of differences. */
static bool read_from(struct span_cache *cache, const char *peer, uint64_t whole_ms,
                      uint64_t encoded_ms)
{
    struct link link = {0};
    text_format(link.peer, sizeof link.peer, "%s", peer);
    struct span_read read = {0};
    span_read_begin(&read, cache, &(struct param_store){0}, &link, &(Wire__Fetch){0}, 0);
    bool is_encoded = read.sends_differences;
    read.whole_bytes = read.encoded_bytes = 1000;
    span_read_end(&read, true, is_encoded ? encoded_ms : whole_ms);
    return is_encoded;
}

static void a_reader_on_a_fast_link_does_not_decide_for_one_on_a_slow_link(void **state)
{
    (void)state;
    static struct span_cache cache = {.mode = AUTO};
    unsigned fast = 0;
    unsigned slow = 0;
    for (int i = 0; i < 30; i++) {
        fast += read_from(&cache, i % 2 ? "ipv4:192.0.2.1:5000" : "ipv4:192.0.2.1:5001", 10, 15);
        slow += read_from(&cache, "ipv4:192.0.2.2:5000", 400, 100);
    }
    assert_in_range(fast, 1, 3);
    assert_int_equal(slow, 29);
}

/* ---- A cluster */

static unsigned encodings;

WRAP(difference_encode);

size_t __wrap_difference_encode(struct difference_codec *codec, void *to, const void *base,
                                const void *values, size_t bytes, size_t word_bytes)
{
    encodings++;
    return __real_difference_encode(codec, to, base, values, bytes, word_bytes);
}

/* Bit r of `shared` gives rank r a region. */
static struct test_cluster *start_job_with_regions(uint32_t trainers, unsigned shared)
{
    struct test_cluster *cluster = test_cluster_new(1, trainers);
    /* A lead's first field is its cluster. */
    ((struct cluster *)cluster->lead)->setup.difference_mode =
        WIRE__DIFFERENCE_MODE__DIFFERENCE_MODE_ON;
    test_cluster_join_all(cluster, trainers, shared);
    return cluster;
}

static struct test_cluster *start_job(uint32_t trainers)
{
    return start_job_with_regions(trainers, 0);
}

/* Begins a step that takes 1 from each weight. */
static void begin_step(struct test_cluster *cluster)
{
    for (size_t i = 0; i < cluster->trainer_count; i++) {
        /* A factor keeps the early weights from standing, in this step and the next. */
        test_trainer_scale(&cluster->trainers[i], ALL_TENSORS, 0.5);
        test_trainer_fill(&cluster->trainers[i], 2);
        test_trainer_step(cluster, &cluster->trainers[i]);
    }
}

/* Makes such a step, and returns the bytes that the shard sent for it. */
static uint64_t step(struct test_cluster *cluster)
{
    uint64_t before =
        shard_get_counts(cluster->shards[0]).sent_bytes[WIRE__TRANSPORT__TRANSPORT_GRPC];
    uint64_t count = trainer_result(cluster->trainers[0].core)->step_count + 1;
    begin_step(cluster);
    test_cluster_settle(cluster);
    for (size_t i = 0; i < cluster->trainer_count; i++)
        assert_trainer_has(&cluster->trainers[i], count, 100 - (float)count);
    return shard_get_counts(cluster->shards[0]).sent_bytes[WIRE__TRANSPORT__TRANSPORT_GRPC] -
           before;
}

static uint64_t count_refusals(const struct test_cluster *cluster)
{
    return shard_get_counts(cluster->shards[0]).refused_differences;
}

static void a_bucket_is_encoded_once_however_many_members_get_it(void **state)
{
    (void)state;
    unsigned counts[2];
    for (uint32_t i = 0; i < 2; i++) {
        struct test_cluster *cluster = start_job(1 + 2 * i);
        encodings = 0;
        step(cluster);
        counts[i] = encodings;
        assert_true(step(cluster) < TEST_ELEMENTS[0]);
        test_cluster_free(cluster);
    }
    assert_true(counts[0] > 1);
    assert_int_equal(counts[1], counts[0]);
}

static void a_member_with_other_weights_gets_them_whole_and_is_tried_less_often(void **state)
{
    (void)state;
    struct test_cluster *cluster = start_job(2);
    for (int i = 0; i < 16; i++) {
        cluster->trainers[1].weights[0][TEST_ELEMENTS[0] / 2] = -1;
        step(cluster);
    }
    assert_int_equal(count_refusals(cluster), 5);
    for (int i = 0; i < 15; i++)
        step(cluster);
    assert_true(step(cluster) < TEST_ELEMENTS[0]);
    assert_int_equal(count_refusals(cluster), 5);
    test_cluster_free(cluster);
}

static void a_store_does_not_wait_for_a_member_that_may_yet_refuse_its_differences(void **state)
{
    (void)state;
    struct test_cluster *cluster = start_job(2);
    struct test_trainer *storer = &cluster->trainers[0];
    struct test_trainer *late = &cluster->trainers[1];
    step(cluster);
    late->weights[0][0] = -1;
    begin_step(cluster);
    while (trainer_result(late->core)->step_count < 2)
        test_cluster_poll(cluster);
    late->frozen = true;
    test_cluster_settle(cluster);
    test_trainer_store(cluster, storer, ODD_TENSOR, 7);
    test_cluster_pass_time(cluster, TEST_LEASE_MS * 7 / 10);
    assert_false(trainer_is_busy(storer->core));

    late->frozen = false;
    test_cluster_pass_time(cluster, 200);
    assert_int_equal(count_refusals(cluster), 1);
    assert_null(trainer_failure(late->core));
    assert_false(trainer_is_busy(late->core));
    assert_all_equal(late->weights[0], TEST_ELEMENTS[0], 98);
    test_cluster_free(cluster);
}

static void early_differences_are_encoded_once_too(void **state)
{
    (void)state;
    unsigned counts[2];
    for (uint32_t i = 0; i < 2; i++) {
        struct test_cluster *cluster = start_job_with_regions(2 + 2 * i, 1);
        encodings = 0;
        for (int steps = 0; steps < 8; steps++) {
            for (size_t rank = 0; rank < cluster->trainer_count; rank++)
                test_trainer_step(cluster, &cluster->trainers[rank]);
            test_cluster_settle(cluster);
        }
        counts[i] = encodings;
        test_cluster_free(cluster);
    }
    assert_true(counts[0] > 8);
    assert_in_range(counts[1], counts[0], counts[0] + 8);
}

static void weights_go_whole_while_there_is_no_room_for_their_bases(void **state)
{
    (void)state;
    struct test_cluster *cluster = start_job(1);
    cluster->budget.limit_bytes = cluster->budget.spent_bytes + TEST_ELEMENTS[0];
    step(cluster);
    assert_true(step(cluster) >= TEST_ELEMENTS[0] * sizeof(float));
    assert_contains(cluster->log, "no room for their differences");
    cluster->budget.limit_bytes = UINT64_MAX;
    assert_true(step(cluster) < TEST_ELEMENTS[0]);
    test_cluster_free(cluster);
}

static void the_bases_give_way_to_what_a_job_needs(void **state)
{
    (void)state;
    struct test_cluster *cluster = start_job(1);
    step(cluster);
    assert_true(step(cluster) < TEST_ELEMENTS[0]);
    cluster->budget.limit_bytes = cluster->budget.spent_bytes;
    /* A first momentum is the gradient, so the step is the same, but it needs a new array. */
    struct status status;
    assert_true(optimizer_spec_set_option(&cluster->trainers[0].spec, 0, "momentum", 0.5, &status));
    assert_true(step(cluster) >= TEST_ELEMENTS[0] * sizeof(float));
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slow_link_pays_for_one_whole_transfer_in_its_first_fifty),
        cmocka_unit_test(differences_go_off_on_a_fast_link_and_come_back_if_it_slows),
        cmocka_unit_test(a_hiccup_in_a_trial_costs_only_a_few_transfers),
        cmocka_unit_test(a_reader_on_a_fast_link_does_not_decide_for_one_on_a_slow_link),
        cmocka_unit_test(a_bucket_is_encoded_once_however_many_members_get_it),
        cmocka_unit_test(a_member_with_other_weights_gets_them_whole_and_is_tried_less_often),
        cmocka_unit_test(a_store_does_not_wait_for_a_member_that_may_yet_refuse_its_differences),
        cmocka_unit_test(early_differences_are_encoded_once_too),
        cmocka_unit_test(weights_go_whole_while_there_is_no_room_for_their_bases),
        cmocka_unit_test(the_bases_give_way_to_what_a_job_needs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
