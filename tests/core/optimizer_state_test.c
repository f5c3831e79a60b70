/* Tests of the trainers' optimizer state: that it is committed with its step or not at all, and
 * what bad lists and a lack of memory lead to. */
#include <math.h>
#include <stdlib.h>

#include "client/core/query.h"
#include "tests/core/test_cluster.h"

enum {
    STATE_TENSORS = 4,
    SMALL_ELEMENTS = 300000,
    RING_FILLING_ELEMENTS = 6 << 20, /* two shards' shares each go round a ring more than once */
};

/* A state whose every byte follows from its seed, and which has every kind of shape. */
struct test_state {
    uint64_t shapes[STATE_TENSORS][2];
    struct state_tensor tensors[STATE_TENSORS];
    size_t count;
};

static uint64_t bytes_of(const struct state_tensor *tensor)
{
    uint64_t bytes = dtype_bytes(tensor->dtype);
    for (size_t i = 0; i < tensor->dimensions; i++)
        bytes *= tensor->shape[i];
    return bytes;
}

static struct test_state *state_new(uint64_t seed, uint64_t elements)
{
    struct test_state *state = malloc(sizeof *state);
    assert_non_null(state);
    *state = (struct test_state){
        {{3 + seed}, {elements / 4, 4}, {0}, {0}},
        {{"text", state->shapes[0], 1, DTYPE_U8, false, NULL},
         {"moment", state->shapes[1], 2, DTYPE_F32, false, NULL},
         {"nothing", state->shapes[2], 1, DTYPE_BF16, false, NULL},
         {"count", NULL, 0, DTYPE_F64, false, NULL}},
        STATE_TENSORS - seed % 2,
    };
    /* Random bytes include NaNs and infinities, which must pass like any other value. */
    for (size_t i = 0; i < STATE_TENSORS; i++) {
        uint64_t words = bytes_of(&state->tensors[i]) / 8 + 1;
        uint64_t *data = state->tensors[i].data = malloc(words * 8);
        assert_non_null(data);
        for (uint64_t k = 0; k < words; k++)
            data[k] = next_random(&seed);
    }
    return state;
}

static void state_free(struct test_state *state)
{
    for (size_t i = 0; i < STATE_TENSORS; i++)
        free(state->tensors[i].data);
    free(state);
}

static void give(struct test_trainer *trainer, const struct test_state *state)
{
    trainer->arrays.optimizer_state = state ? state->tensors : NULL;
    trainer->arrays.optimizer_state_count = state ? state->count : 0;
}

static void step_with(struct test_cluster *cluster, size_t index, const struct test_state *state)
{
    give(&cluster->trainers[index], state);
    test_trainer_fill(&cluster->trainers[index], 1);
    test_trainer_step(cluster, &cluster->trainers[index]);
}

/* ---- Fetching */

struct fetch {
    struct query *query;
    const struct state_tensor *tensors;
    size_t count;
    struct shm *memory;
};

static void fetch_begin(struct fetch *fetch, struct test_cluster *cluster)
{
    struct query_setup setup = {"job", "s:1", TEST_TIMEOUT_MS,
                                .dialler = test_cluster_dialler(cluster)};
    struct query_read_setup request = {
        .model = &cluster->trainers[0].spec.model,
        .optimizer = {&fetch->tensors, &fetch->count, &fetch->memory}};
    struct status status;
    *fetch = (struct fetch){query_read(&setup, &request, cluster->now_ms, &status), NULL, 0, NULL};
    assert_non_null(fetch->query);
}

/* Begins a fetch, and polls it only until it has its snapshot and the first spans. */
static void fetch_and_stall(struct fetch *fetch, struct test_cluster *cluster)
{
    fetch_begin(fetch, cluster);
    for (int i = 0; i < 3; i++) {
        query_poll(fetch->query, cluster->now_ms);
        test_cluster_settle(cluster);
    }
}

/* Finishes the fetch, and asserts what it has found. `expected` is NULL for no state. */
static void assert_fetches(struct fetch *fetch, struct test_cluster *cluster, uint64_t step,
                           const struct test_state *expected)
{
    for (int pass = 0; !fetch->query->over; pass++) {
        assert_true(pass < 10000);
        cluster->now_ms += !query_poll(fetch->query, cluster->now_ms);
        test_cluster_poll(cluster);
    }
    assert_string_equal(fetch->query->failure.message, "");
    assert_int_equal(fetch->query->answer, step);
    assert_int_equal(fetch->count, expected ? expected->count : 0);
    for (size_t i = 0; expected && i < fetch->count; i++) {
        const struct state_tensor *ours = &expected->tensors[i];
        assert_string_equal(fetch->tensors[i].name, ours->name);
        assert_int_equal(fetch->tensors[i].dtype, ours->dtype);
        assert_int_equal(fetch->tensors[i].dimensions, ours->dimensions);
        assert_int_equal(bytes_of(&fetch->tensors[i]), bytes_of(ours));
        assert_int_equal(memcmp(fetch->tensors[i].data, ours->data, bytes_of(ours)), 0);
    }
    shm_release(fetch->memory);
    query_free(fetch->query);
    test_cluster_settle(cluster);
}

static void assert_job_has_state(struct test_cluster *cluster, uint64_t step,
                                 const struct test_state *expected)
{
    struct fetch fetch;
    fetch_begin(&fetch, cluster);
    assert_fetches(&fetch, cluster, step, expected);
}

/* ---- Steps */

static void each_step_replaces_the_state_with_the_lowest_ranks(void **unused)
{
    (void)unused;
    for (uint32_t shards = 1; shards <= TEST_MAX_SHARDS; shards += 2) {
        struct test_cluster *cluster = test_cluster_new(shards, shards);
        test_cluster_join_all(cluster, 2, shards / 2);
        assert_job_has_state(cluster, 0, NULL);
        struct test_state *other = state_new(99, 8);
        const uint64_t sizes[] = {SMALL_ELEMENTS, 4, 0, SMALL_ELEMENTS + 4};
        for (uint64_t step = 1; step <= 4; step++) {
            struct test_state *state = state_new(step, sizes[step - 1]);
            step_with(cluster, 0, state);
            step_with(cluster, 1, other);
            test_cluster_settle(cluster);
            assert_trainer_has(&cluster->trainers[1], step, 100 - (float)step);
            assert_job_has_state(cluster, step, state);
            state_free(state);
        }
        state_free(other);
        test_cluster_free(cluster);
    }
}

static void no_list_and_a_skipped_step_keep_the_state_and_an_empty_list_clears_it(void **unused)
{
    (void)unused;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    struct test_trainer *trainer = &cluster->trainers[0];
    test_cluster_join_all(cluster, 1, 0);
    struct test_state *first = state_new(1, 5000);
    struct test_state *second = state_new(2, 7000);
    step_with(cluster, 0, first);
    test_cluster_settle(cluster);
    step_with(cluster, 0, NULL);
    test_cluster_settle(cluster);
    give(trainer, second);
    test_trainer_fill(trainer, INFINITY);
    test_trainer_step(cluster, trainer);
    test_cluster_settle(cluster);
    assert_trainer_has(trainer, 3, 98);
    assert_job_has_state(cluster, 3, first);
    second->count = 0;
    step_with(cluster, 0, second);
    test_cluster_settle(cluster);
    assert_job_has_state(cluster, 4, NULL);
    state_free(first);
    state_free(second);
    test_cluster_free(cluster);
}

static void a_state_follows_a_clip_and_a_teams_sum(void **unused)
{
    (void)unused;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    struct test_state *state = state_new(1, SMALL_ELEMENTS);
    for (uint32_t rank = 0; rank < 2; rank++)
        test_cluster_join(cluster, (struct test_join_options){rank, 2, .place = "here"});
    test_cluster_settle(cluster);
    for (size_t rank = 0; rank < 2; rank++) {
        test_trainer_fill(&cluster->trainers[rank], 1);
        test_trainer_clip(cluster, &cluster->trainers[rank], 2, INFINITY);
    }
    test_cluster_settle(cluster);
    for (uint64_t step = 1; step <= 2; step++) {
        for (size_t rank = 0; rank < 2; rank++)
            step_with(cluster, rank, state);
        test_cluster_settle(cluster);
        assert_trainer_has(&cluster->trainers[1], step, 100 - (float)step);
        assert_job_has_state(cluster, step, state);
    }
    state_free(state);
    test_cluster_free(cluster);
}

static uint64_t shared_bytes(const struct test_cluster *cluster)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < cluster->shard_count; i++)
        bytes += shard_get_counts(cluster->shards[i])
                     .received_bytes[WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY];
    return bytes;
}

static void a_colocated_trainer_pushes_through_a_ring_which_outlasts_an_attempt(void **unused)
{
    (void)unused;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    struct test_state *state = state_new(1, RING_FILLING_ELEMENTS);
    for (uint32_t rank = 0; rank < 2; rank++)
        test_cluster_join(cluster, (struct test_join_options){rank, 2, true, .min_trainers = 1});
    test_cluster_settle(cluster);
    /* The ring is full of the first attempt's messages when that attempt is given up. */
    step_with(cluster, 0, state);
    test_cluster_settle(cluster);
    test_trainer_kill(&cluster->trainers[1]);
    test_cluster_pass_time(cluster, TEST_LEASE_MS);
    assert_trainer_has(&cluster->trainers[0], 1, 99);
    assert_job_has_state(cluster, 1, state);
    assert_true(shared_bytes(cluster) > RING_FILLING_ELEMENTS * sizeof(float));
    state_free(state);
    test_cluster_free(cluster);
}

/* Rank 0 dies after each number of polls in turn. Its gradient is 3 and rank 1's is 1, so the
 * weights show whose step was committed. */
static void a_step_has_the_state_of_its_lowest_member_whenever_that_dies(void **unused)
{
    (void)unused;
    struct test_state *states[] = {state_new(0, 4 * SMALL_ELEMENTS), state_new(1, 5000)};
    bool is_committed = false;
    int polls = 0;
    for (; !is_committed; polls += 2) {
        struct test_cluster *cluster = test_cluster_new(2, (uint64_t)polls);
        for (uint32_t rank = 0; rank < 2; rank++)
            test_cluster_join(cluster, (struct test_join_options){rank, 2, .min_trainers = 1});
        test_cluster_settle(cluster);
        step_with(cluster, 0, states[0]);
        step_with(cluster, 1, states[1]);
        test_trainer_fill(&cluster->trainers[0], 3);
        for (int i = 0; i < polls; i++)
            test_cluster_poll(cluster);
        test_trainer_kill(&cluster->trainers[0]);
        test_cluster_pass_time(cluster, TEST_LEASE_MS);
        is_committed = trainer_result(cluster->trainers[1].core)->rank_count == 2;
        assert_trainer_has(&cluster->trainers[1], 1, is_committed ? 98 : 99);
        assert_job_has_state(cluster, 1, states[!is_committed]);
        test_cluster_free(cluster);
    }
    assert_true(polls > 8);
    state_free(states[0]);
    state_free(states[1]);
}

/* ---- Loads and snapshots */

static void load_with(struct test_cluster *cluster, uint64_t step, const struct test_state *state)
{
    struct test_trainer *trainer = &cluster->trainers[0];
    struct state_buffers buffers = {.step_count = &step};
    struct status status;
    give(trainer, state);
    assert_true(trainer_load(trainer->core, &trainer->arrays, &buffers, cluster->now_ms, &status));
    test_cluster_settle(cluster);
    assert_trainer_has(trainer, step, 100);
}

static void a_load_replaces_the_state_unless_it_has_no_list(void **unused)
{
    (void)unused;
    struct test_cluster *cluster = test_cluster_new(3, 0);
    struct test_state *state = state_new(2, SMALL_ELEMENTS);
    test_cluster_join_all(cluster, 1, 0);
    load_with(cluster, 7, state);
    assert_job_has_state(cluster, 7, state);
    load_with(cluster, 9, NULL);
    assert_job_has_state(cluster, 9, state);
    state_free(state);
    test_cluster_free(cluster);
}

enum shortage {
    SHORT_OF_NOTHING,
    SHORT_OF_BUDGET,
    SHORT_OF_PAGES, /* the memory can be mapped, but not backed */
};

static bool refuse_to_back(struct device *device, void *memory, uint64_t bytes,
                           uint64_t *backed_bytes, struct status *status)
{
    (void)device, (void)memory, (void)bytes, (void)backed_bytes;
    status_set(status, CODE_EXHAUSTED, "the machine is full");
    return false;
}

/* A reader stalls in step 1's state while two more steps are made. With a shortage, there is then
 * no memory for a third share, so the reader loses its snapshot and the steps go on. */
static void read_while_training(enum shortage shortage)
{
    struct test_cluster *cluster = test_cluster_new(1, 0);
    const struct device_ops *real_ops = cluster->device->ops;
    struct device_ops full_ops = *real_ops;
    full_ops.back = refuse_to_back;
    test_cluster_join_all(cluster, 1, 0);
    struct test_state *states[3];
    struct fetch fetch;
    for (uint64_t step = 1; step <= 3; step++) {
        states[step - 1] = state_new(step, 4 * SMALL_ELEMENTS);
        if (step == 3 && shortage == SHORT_OF_BUDGET)
            cluster->budget.limit_bytes = cluster->budget.spent_bytes;
        if (step == 3 && shortage == SHORT_OF_PAGES)
            cluster->device->ops = &full_ops;
        step_with(cluster, 0, states[step - 1]);
        test_cluster_settle(cluster);
        assert_trainer_has(&cluster->trainers[0], step, 100 - (float)step);
        if (step == 1)
            fetch_and_stall(&fetch, cluster);
    }
    cluster->device->ops = real_ops;
    if (shortage == SHORT_OF_NOTHING) {
        assert_fetches(&fetch, cluster, 1, states[0]);
    } else {
        for (int i = 0; i < 100; i++) {
            query_poll(fetch.query, cluster->now_ms);
            test_cluster_settle(cluster);
        }
        assert_status(&fetch.query->failure, CODE_EXHAUSTED, "no room to keep the snapshot's");
        query_free(fetch.query);
    }
    assert_job_has_state(cluster, 3, states[2]);
    for (size_t i = 0; i < 3; i++)
        state_free(states[i]);
    test_cluster_free(cluster);
}

static void a_snapshot_keeps_its_state_unless_a_step_needs_the_memory(void **unused)
{
    (void)unused;
    read_while_training(SHORT_OF_NOTHING);
    read_while_training(SHORT_OF_BUDGET);
    read_while_training(SHORT_OF_PAGES);
}

static void a_snapshot_of_the_state_alone_needs_no_copy_of_the_weights(void **unused)
{
    (void)unused;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_state *state = state_new(1, 4 * SMALL_ELEMENTS);
    test_cluster_join_all(cluster, 1, 0);
    step_with(cluster, 0, state);
    test_cluster_settle(cluster);
    struct fetch fetch;
    fetch_and_stall(&fetch, cluster);
    cluster->budget.limit_bytes = cluster->budget.spent_bytes;
    step_with(cluster, 0, NULL);
    test_cluster_settle(cluster);
    assert_trainer_has(&cluster->trainers[0], 2, 98);
    assert_fetches(&fetch, cluster, 1, state);
    state_free(state);
    test_cluster_free(cluster);
}

/* ---- Refusals */

static void a_state_that_does_not_fit_is_refused_and_changes_nothing(void **unused)
{
    (void)unused;
    struct test_cluster *cluster = test_cluster_new(2, 0);
    struct test_state *small = state_new(2, SMALL_ELEMENTS);
    struct test_state *large = state_new(2, 2 * SMALL_ELEMENTS);
    test_cluster_join_all(cluster, 1, 0);
    for (int step = 0; step < 4; step++) {
        /* From the third step on, the shards reuse their memory. */
        if (step == 2)
            cluster->budget.limit_bytes = cluster->budget.spent_bytes;
        step_with(cluster, 0, small);
        test_cluster_settle(cluster);
    }
    step_with(cluster, 0, large);
    test_cluster_settle(cluster);
    const struct status *failure = trainer_failure(cluster->trainers[0].core);
    assert_status(failure, CODE_EXHAUSTED, "the trainers' optimizer state needs");
    assert_contains(failure->message, "--max-memory-mib");
    assert_job_has(cluster, 4, 96);
    assert_job_has_state(cluster, 4, small);
    state_free(small);
    state_free(large);
    test_cluster_free(cluster);
}

static void a_callers_bad_list_is_refused_and_the_trainer_goes_on(void **unused)
{
    (void)unused;
    static float value;
    static const uint64_t huge[] = {UINT64_C(1) << 32, UINT64_C(1) << 32};
    static const struct {
        struct state_tensor tensor;
        const char *message;
    } cases[] = {
        {{.data = &value}, "has no name"},
        {{"good", .data = &value}, "two tensors are named 'good'"},
        {{"large", .data = &value}, "two tensors are named 'large'"},
        {{"x", .dimensions = 1, .data = &value}, "dimensions but no shape"},
        {{"x", huge, 2, .data = &value}, "past the limit"},
        {{"x", .dtype = (enum dtype)11, .data = &value}, "unknown type"},
        {{"x", .data = NULL}, "are NULL"},
        {{"x", .on_device = true, .data = &value}, "the trainer is on the CPU"},
    };
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_trainer *trainer = &cluster->trainers[0];
    test_cluster_join_all(cluster, 1, 0);
    struct status status;
    struct arrays arrays = trainer->arrays;
    arrays.optimizer_state_count = 2;
    assert_false(trainer_step(trainer->core, &arrays, cluster->now_ms, &status));
    assert_status(&status, CODE_INVALID, "its list is NULL");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const struct state_tensor list[] = {{"good", .data = &value}, cases[i].tensor};
        arrays.optimizer_state = list;
        assert_false(trainer_step(trainer->core, &arrays, cluster->now_ms, &status));
        assert_status(&status, CODE_INVALID, cases[i].message);
    }
    step_with(cluster, 0, NULL);
    test_cluster_settle(cluster);
    assert_trainer_has(trainer, 1, 99);
    test_cluster_free(cluster);
}

static void an_assignment_and_any_ranks_store_replace_the_state_too(void **unused)
{
    (void)unused;
    for (unsigned colocated = 0; colocated <= 1; colocated++) {
        struct test_cluster *cluster = test_cluster_new(2, 0);
        struct test_trainer *trainers = cluster->trainers;
        struct test_state *lowest = state_new(1, SMALL_ELEMENTS);
        struct test_state *other = state_new(2, SMALL_ELEMENTS + 4);
        struct status status;
        test_cluster_join_all(cluster, 2, colocated);
        give(&trainers[0], lowest);
        give(&trainers[1], other);
        for (size_t i = 0; i < 2; i++)
            assert_true(
                trainer_assign(trainers[i].core, &trainers[i].arrays, cluster->now_ms, &status));
        test_cluster_settle(cluster);
        assert_job_has_state(cluster, 0, lowest);

        /* The store interrupts a step whose state is on its way already. */
        step_with(cluster, 0, lowest);
        test_cluster_settle(cluster);
        test_trainer_store(cluster, &trainers[1], 1, 100);
        test_cluster_settle(cluster);
        assert_job_has_state(cluster, 0, other);
        step_with(cluster, 1, other);
        test_cluster_settle(cluster);
        assert_job_has_state(cluster, 1, lowest);
        state_free(lowest);
        state_free(other);
        test_cluster_free(cluster);
    }
}

static void ranks_must_agree_on_whether_a_step_has_a_state(void **unused)
{
    (void)unused;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_state *state = state_new(1, 8);
    test_cluster_join_all(cluster, 2, 0);
    step_with(cluster, 0, state);
    step_with(cluster, 1, NULL);
    test_cluster_settle(cluster);
    assert_status(trainer_failure(cluster->trainers[1].core), CODE_INVALID,
                  "only one of ranks 1 and 0 gives its call an optimizer state");
    state_free(state);
    test_cluster_free(cluster);
}

static void shrink_the_planned_state(Wire__Frame *frame)
{
    if (frame->body_case != WIRE__FRAME__BODY_PLAN || !frame->plan->ready->optimizer_state)
        return;
    Wire__Tensor *text = frame->plan->ready->optimizer_state->tensors[0];
    text->elements = --text->shape[0];
}

static void a_push_of_more_than_the_planned_state_expels_its_sender(void **unused)
{
    (void)unused;
    struct test_cluster *cluster = test_cluster_new(1, 0);
    struct test_state *state = state_new(1, 8);
    test_cluster_join_all(cluster, 1, 0);
    step_with(cluster, 0, state);
    test_cluster_settle(cluster);
    cluster->tampered_method = &METHOD_FOLLOW;
    cluster->tamper = shrink_the_planned_state;
    step_with(cluster, 0, state);
    test_cluster_settle(cluster);
    assert_status(trainer_failure(cluster->trainers[0].core), CODE_INVALID, "of the wrong size");
    assert_job_has(cluster, 1, 99);
    assert_job_has_state(cluster, 1, state);
    state_free(state);
    test_cluster_free(cluster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_step_replaces_the_state_with_the_lowest_ranks),
        cmocka_unit_test(no_list_and_a_skipped_step_keep_the_state_and_an_empty_list_clears_it),
        cmocka_unit_test(a_state_follows_a_clip_and_a_teams_sum),
        cmocka_unit_test(a_colocated_trainer_pushes_through_a_ring_which_outlasts_an_attempt),
        cmocka_unit_test(a_step_has_the_state_of_its_lowest_member_whenever_that_dies),
        cmocka_unit_test(a_load_replaces_the_state_unless_it_has_no_list),
        cmocka_unit_test(a_snapshot_keeps_its_state_unless_a_step_needs_the_memory),
        cmocka_unit_test(a_snapshot_of_the_state_alone_needs_no_copy_of_the_weights),
        cmocka_unit_test(a_state_that_does_not_fit_is_refused_and_changes_nothing),
        cmocka_unit_test(a_callers_bad_list_is_refused_and_the_trainer_goes_on),
        cmocka_unit_test(an_assignment_and_any_ranks_store_replace_the_state_too),
        cmocka_unit_test(ranks_must_agree_on_whether_a_step_has_a_state),
        cmocka_unit_test(a_push_of_more_than_the_planned_state_expels_its_sender),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
