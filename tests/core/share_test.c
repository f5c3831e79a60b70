/* Property tests of the order of a data epoch, and of the members' shares of an Assignment. */
#include <stdlib.h>

#include "client/core/permutation.h"
#include "client/core/share.h"

#include "tests/check.h"

static Wire__DataOrder shuffled(uint64_t length, uint64_t seed)
{
    Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
    order.length = length;
    order.shuffle = true;
    order.seed = seed;
    return order;
}

/* ---- The permutation */

static void the_permutation_is_the_one_that_checkpoints_rely_on(void **state)
{
    (void)state;
    static const struct {
        uint64_t length;
        uint64_t seed;
        uint64_t data_epoch;
        uint64_t first_indices[4];
    } pinned[] = {
        {10, 0, 0, {9, 8, 7, 0}},
        {10, 0, 1, {4, 5, 8, 6}},
        {2400, 7, 0, {1701, 361, 1511, 2050}},
        {65537, UINT64_MAX, 1000, {31048, 14107, 6224, 62928}},
        {MAX_DATA_LENGTH, 1, 2, {202243416625871, 57096876380198, 68892766339129, 280937335973017}},
    };
    for (size_t i = 0; i < sizeof pinned / sizeof *pinned; i++) {
        Wire__DataOrder order = shuffled(pinned[i].length, pinned[i].seed);
        for (uint64_t turn = 0; turn < 4; turn++)
            assert_int_equal(permutation_index(&order, pinned[i].data_epoch, turn),
                             pinned[i].first_indices[turn]);
        order.shuffle = false;
        assert_int_equal(permutation_index(&order, pinned[i].data_epoch, 3), 3);
    }
}

static void a_data_epoch_has_each_index_once(void **state)
{
    (void)state;
    static const uint64_t lengths[] = {1, 2, 3, 17, 255, 256, 257, 1024, 1025, 4097, 16383};
    uint64_t random = 1;
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        Wire__DataOrder order = shuffled(lengths[i], next_random(&random));
        uint64_t data_epoch = next_random(&random) % 100;
        bool *seen = calloc(order.length, sizeof *seen);
        assert_non_null(seen);
        for (uint64_t turn = 0; turn < order.length; turn++) {
            uint64_t index = permutation_index(&order, data_epoch, turn);
            assert_true(index < order.length && !seen[index]);
            seen[index] = true;
        }
        free(seen);
    }
}

static void no_pair_of_neighbours_is_favoured(void **state)
{
    (void)state;
    enum {
        LENGTH = 12,
        PER_PAIR = 30
    };
    unsigned counts[LENGTH][LENGTH] = {{0}};
    Wire__DataOrder order = shuffled(LENGTH, 0);
    for (uint64_t epoch = 0; epoch < (uint64_t)PER_PAIR * LENGTH * (LENGTH - 1); epoch++)
        counts[permutation_index(&order, epoch, 0)][permutation_index(&order, epoch, 1)]++;
    double chi_square = 0;
    for (size_t first = 0; first < LENGTH; first++) {
        for (size_t second = 0; second < LENGTH; second++) {
            double excess = (double)counts[first][second] - PER_PAIR;
            chi_square += first == second ? 0 : excess * excess / PER_PAIR;
        }
    }
    /* With 131 degrees of freedom, a fair shuffle falls outside this range once in 1,000 tries. */
    assert_true(chi_square > 84 && chi_square < 191);
}

/* ---- Shares */

enum {
    EPOCHS = 3,
    MAX_LENGTH = 40,
    MAX_RANKS = 5,
    MAX_BATCH = 6,
    NOBODY = -1,
};

/* An Assignment, with the storage that it points to. */
struct example {
    Wire__DataOrder order;
    Wire__DataCursor cursor;
    Wire__Assignment assignment;
    uint64_t batch_sizes[MAX_RANKS];
    bool is_taken[EPOCHS * MAX_LENGTH]; /* by position, from the cursor's first */
};

static void begin_example(struct example *example, uint64_t length, size_t ranks)
{
    *example = (struct example){shuffled(length, 0), WIRE__DATA_CURSOR__INIT,
                                .assignment = WIRE__ASSIGNMENT__INIT};
    example->cursor.order = &example->order;
    example->assignment.cursor = &example->cursor;
    example->assignment.batch_sizes = example->batch_sizes;
    example->assignment.n_batch_sizes = ranks;
}

static void make_random_example(struct example *example, uint64_t *random)
{
    uint64_t length = 1 + next_random(random) % MAX_LENGTH;
    begin_example(example, length, 1 + next_random(random) % MAX_RANKS);
    example->cursor.data_epoch = next_random(random) % 4;
    example->cursor.first = example->cursor.data_epoch * (1 + next_random(random) % 50);
    for (size_t rank = 0; rank < MAX_RANKS; rank++)
        example->batch_sizes[rank] = next_random(random) % (MAX_BATCH + 1);

    struct position_set used = {0};
    struct position_set drawn = {0};
    uint64_t taken_in_ten = next_random(random) % 11;
    for (uint64_t i = 0; i < EPOCHS * length; i++) {
        example->is_taken[i] = next_random(random) % 10 < taken_in_ten;
        /* A cursor never has all of its own data epoch used. */
        bool is_used = i > 0 && next_random(random) % 2;
        uint64_t position = example->cursor.first + i;
        if (example->is_taken[i])
            assert_true(position_set_add_range(is_used ? &used : &drawn, position, position + 1));
    }
    example->cursor.used = used.bounds;
    example->cursor.n_used = used.bound_count;
    example->assignment.drawn = drawn.bounds;
    example->assignment.n_drawn = drawn.bound_count;
}

/* The reference. It sizes a row's batches by dealing one sample at a time to each rank that has
 * room. Fills `owners`, by position, with the number of the row times MAX_RANKS plus the rank. */
static void deal_epoch(const struct example *example, uint64_t epoch, int *owners)
{
    size_t ranks = example->assignment.n_batch_sizes;
    uint64_t next = epoch * example->order.length;
    uint64_t left = 0;
    for (uint64_t i = next; i < next + example->order.length; i++) {
        owners[i] = NOBODY;
        left += !example->is_taken[i];
    }
    for (size_t row = epoch * MAX_LENGTH; row < (epoch + 1) * MAX_LENGTH; row++) {
        uint64_t sizes[MAX_RANKS] = {0};
        for (size_t turn = 0; turn < MAX_BATCH; turn++) {
            for (size_t rank = 0; left > 0 && rank < ranks; rank++) {
                bool has_room = sizes[rank] < example->batch_sizes[rank];
                sizes[rank] += has_room;
                left -= has_room;
            }
        }
        for (size_t rank = 0; rank < ranks; rank++) {
            for (; sizes[rank] > 0; next++) {
                if (example->is_taken[next])
                    continue;
                owners[next] = (int)(row * MAX_RANKS + rank);
                sizes[rank]--;
            }
        }
    }
}

/* Asserts that a rank's share is the batches that `owners` gives it, in order. */
static void assert_share(const struct example *example, uint32_t rank, const int *owners)
{
    const Wire__DataCursor *cursor = &example->cursor;
    uint64_t length = example->order.length;
    struct status status;
    struct share share = {0};
    struct sample_batch batch;
    assert_true(share_make(&share, &example->assignment, rank, &status));
    int last_owner = NOBODY;
    for (uint64_t i = 0; i < EPOCHS * length; i++) {
        if (owners[i] == NOBODY || owners[i] % MAX_RANKS != (int)rank || owners[i] == last_owner)
            continue;
        last_owner = owners[i];
        uint64_t data_epoch = cursor->data_epoch + i / length;
        if (data_epoch > 0) {
            assert_true(share_find_batch(&share, data_epoch - 1, &batch, &status));
            assert_int_equal(batch.positions.bound_count, 0);
        }
        assert_true(share_find_batch(&share, data_epoch, &batch, &status));
        share_advance(&share);
        assert_int_equal(batch.data_epoch, data_epoch);
        assert_int_equal(batch.epoch_first, cursor->first + i / length * length);
        for (uint64_t k = 0; k < EPOCHS * length; k++) {
            uint64_t position = cursor->first + k;
            assert_int_equal(position_set_count(batch.positions, position, position + 1),
                             owners[k] == last_owner);
        }
        position_set_free(&batch.positions);
    }
    assert_true(share_find_batch(&share, cursor->data_epoch + EPOCHS - 1, &batch, &status));
    assert_int_equal(batch.positions.bound_count, 0);
    share_free(&share);
}

static void shares_are_what_dealing_the_free_samples_gives(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 1000; seed++) {
        uint64_t random = seed;
        struct example example;
        struct status status;
        int owners[EPOCHS * MAX_LENGTH] = {0};
        make_random_example(&example, &random);
        assert_true(assignment_check(&example.assignment, &status));
        for (uint64_t epoch = 0; epoch < EPOCHS; epoch++)
            deal_epoch(&example, epoch, owners);
        for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
            assert_share(&example, rank, owners);
        free(example.cursor.used);
        free(example.assignment.drawn);
    }
}

/* Returns a rank's first batch in any data epoch, as its first position, or else UINT64_MAX. */
static uint64_t find_first_position(const struct example *example, uint32_t rank)
{
    struct status status;
    struct share share = {0};
    struct sample_batch batch;
    assert_true(assignment_check(&example->assignment, &status));
    assert_true(share_make(&share, &example->assignment, rank, &status));
    assert_true(share_find_batch(&share, UINT64_MAX, &batch, &status));
    uint64_t first = batch.positions.bound_count > 0 ? batch.positions.bounds[0] : UINT64_MAX;
    position_set_free(&batch.positions);
    share_free(&share);
    return first;
}

static void the_search_for_a_batch_ends_however_many_data_epochs_have_none(void **state)
{
    (void)state;
    struct example example;
    begin_example(&example, 2, 3);
    example.batch_sizes[0] = example.batch_sizes[1] = example.batch_sizes[2] = MAX_BATCH_SIZE;
    example.cursor.used = (uint64_t[]){1, MAX_POSITION / 2};
    example.cursor.n_used = 2;
    assert_int_equal(find_first_position(&example, 0), 0);
    assert_int_equal(find_first_position(&example, 1), MAX_POSITION / 2 + 1);
    assert_int_equal(find_first_position(&example, 2), UINT64_MAX);
}

static void an_assignment_beyond_the_limits_is_refused(void **state)
{
    (void)state;
    struct example example;
    struct status status;
    begin_example(&example, 10, 1);
    example.batch_sizes[0] = MAX_BATCH_SIZE + 1;
    assert_false(assignment_check(&example.assignment, &status));
    example.batch_sizes[0] = 1;
    example.assignment.drawn = (uint64_t[]){5, 3};
    example.assignment.n_drawn = 2;
    assert_false(assignment_check(&example.assignment, &status));
    example.assignment.n_drawn = 0;

    struct share share = {0};
    struct sample_batch batch;
    example.cursor.first = MAX_POSITION - 9;
    assert_true(share_make(&share, &example.assignment, 0, &status));
    assert_false(share_find_batch(&share, 0, &batch, &status));
    assert_status(&status, CODE_EXHAUSTED, "2^55 samples");
    share_free(&share);

    example.assignment.cursor = NULL;
    assert_false(assignment_check(&example.assignment, &status));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_permutation_is_the_one_that_checkpoints_rely_on),
        cmocka_unit_test(a_data_epoch_has_each_index_once),
        cmocka_unit_test(no_pair_of_neighbours_is_favoured),
        cmocka_unit_test(shares_are_what_dealing_the_free_samples_gives),
        cmocka_unit_test(the_search_for_a_batch_ends_however_many_data_epochs_have_none),
        cmocka_unit_test(an_assignment_beyond_the_limits_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
