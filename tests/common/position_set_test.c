/* Compares sets of positions, and the data cursor, with a plain bit for each position. */
#include <stdlib.h>

#include "common/base/limits.h"
#include "common/model/data_cursor.h"
#include "tests/check.h"

/* Returns the set of a word's bits. It borrows `bounds`. */
static struct position_set set_of_bits(uint64_t bits, uint64_t bounds[static 65])
{
    struct position_set set = {bounds, 0};
    for (uint64_t position = 0; position <= 64; position++) {
        bool inside = position < 64 && bits >> position & 1;
        if (inside != (set.bound_count % 2 == 1))
            bounds[set.bound_count++] = position;
    }
    return set;
}

static void assert_set_is(struct position_set set, uint64_t bits)
{
    uint64_t bounds[65] = {0};
    struct position_set expected = set_of_bits(bits, bounds);
    assert_int_equal(set.bound_count, expected.bound_count);
    for (size_t i = 0; i < set.bound_count; i++)
        assert_int_equal(set.bounds[i], bounds[i]);
}

static uint64_t bits_below(uint64_t end)
{
    return end >= 64 ? UINT64_MAX : (UINT64_C(1) << end) - 1;
}

/* Returns a word with few or many bits, and sometimes none. */
static uint64_t random_bits(uint64_t *random)
{
    uint64_t bits = UINT64_MAX;
    for (uint64_t rounds = next_random(random) % 8; rounds > 0; rounds--)
        bits &= next_random(random);
    return bits;
}

static void every_operation_agrees_with_the_bits(void **state)
{
    (void)state;
    uint64_t random = 1;
    for (int trial = 0; trial < 2000; trial++) {
        uint64_t bits = random_bits(&random);
        uint64_t other_bits = random_bits(&random);
        uint64_t bounds[2][65];
        struct position_set base = set_of_bits(bits, bounds[0]);
        struct position_set other = set_of_bits(other_bits, bounds[1]);
        uint64_t first = next_random(&random) % 65;
        uint64_t end = next_random(&random) % 65;
        uint64_t range = bits_below(end) & ~bits_below(first);

        uint64_t lowest = 64;
        assert_int_equal(position_set_overlap(base, other, &lowest), (bits & other_bits) != 0);
        assert_int_equal(lowest, bits & other_bits ? __builtin_ctzll(bits & other_bits) : 64);
        assert_int_equal(position_set_count(base, first, end), __builtin_popcountll(bits & range));

        struct position_set set = {0};
        assert_true(position_set_copy(&set, base));
        assert_true(position_set_add(&set, other));
        assert_set_is(set, bits | other_bits);
        assert_true(position_set_remove_range(&set, first, end));
        assert_set_is(set, (bits | other_bits) & ~range);
        assert_true(position_set_copy(&set, base));
        assert_true(position_set_remove(&set, other));
        assert_set_is(set, bits & ~other_bits);
        assert_true(position_set_add_range(&set, first, end));
        assert_set_is(set, (bits & ~other_bits) | range);
        assert_true(position_set_remove(&set, set));
        assert_set_is(set, 0);
        position_set_free(&set);
    }
}

static void assert_list_refused(uint64_t *bounds, size_t count, enum code code, const char *words)
{
    struct status status;
    assert_false(position_set_check((struct position_set){bounds, count}, "drawn", &status));
    assert_status(&status, code, words);
}

static void a_peers_list_is_checked(void **state)
{
    (void)state;
    const char *unsound = "the drawn positions are unsound";
    assert_list_refused((uint64_t[]){1, 2, 3}, 3, CODE_INVALID, unsound);
    assert_list_refused((uint64_t[]){2, 2}, 2, CODE_INVALID, unsound);
    assert_list_refused((uint64_t[]){1, 2, 2, 3}, 4, CODE_INVALID, unsound);
    assert_list_refused((uint64_t[]){5, 6, 1, 2}, 4, CODE_INVALID, unsound);
    assert_list_refused((uint64_t[]){0, MAX_POSITION + 1}, 2, CODE_OUT_OF_RANGE, "limit of 2^55");

    size_t most = 2 * (size_t)MAX_POSITION_RANGES;
    uint64_t *bounds = calloc(most + 2, sizeof *bounds);
    for (size_t i = 0; i < most + 2; i++)
        bounds[i] = i;
    struct status status;
    assert_true(position_set_check((struct position_set){bounds, most}, "drawn", &status));
    assert_list_refused(bounds, most + 2, CODE_OUT_OF_RANGE, "32769 ranges");
    free(bounds);
}

static void the_cursor_moves_past_each_complete_epoch(void **state)
{
    (void)state;
    uint64_t random = 2;
    for (int trial = 0; trial < 200; trial++) {
        Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
        order.length = 1 + next_random(&random) % 20;
        struct data_cursor cursor = {0};
        data_cursor_set_order(&cursor, &order);
        for (uint64_t used = 0; used != UINT64_MAX;) {
            uint64_t bounds[65];
            uint64_t more = random_bits(&random);
            struct position_set positions = set_of_bits(more, bounds);
            assert_int_equal(data_cursor_has_used(&cursor.wire, positions, NULL),
                             (used & more) != 0);
            assert_true(data_cursor_advance(&cursor, positions));
            used |= more;

            uint64_t epochs = (uint64_t)(~used ? __builtin_ctzll(~used) : 64) / order.length;
            uint64_t later = used & ~bits_below(epochs * order.length);
            assert_int_equal(cursor.wire.data_epoch, epochs);
            assert_int_equal(cursor.wire.first, epochs * order.length);
            assert_set_is(POSITIONS(&cursor.wire, used), later);
            assert_int_equal(data_cursor_samples_used(&cursor.wire),
                             __builtin_popcountll(later & bits_below((epochs + 1) * order.length)));
            struct status status;
            assert_true(data_cursor_check(data_cursor_wire(&cursor), &status));
        }
        data_cursor_free(&cursor);
        assert_null(data_cursor_wire(&cursor));
    }
}

static void a_peers_cursor_is_checked(void **state)
{
    (void)state;
    struct {
        uint64_t length, data_epoch, first, used[2];
        const char *words;
    } cases[] = {
        {0, 1, 10, {10, 11}, "has 0 samples"},
        {MAX_DATA_LENGTH + 1, 1, 10, {10, 11}, "from 1 to 2^48"},
        {10, 11, 10, {10, 11}, "11 epochs end at position 10"},
        {10, 1, UINT64_MAX, {10, 11}, "the limit is 2^55"},
        {10, 1, 10, {12, 11}, "unsound"},
        {10, 1, 10, {9, 11}, "lists position 9 as used"},
        {10, 1, 10, {10, 20}, "has used all of epoch 1"},
    };
    struct status status;
    Wire__DataCursor cursor = WIRE__DATA_CURSOR__INIT;
    assert_false(data_cursor_check(&cursor, &status));
    assert_status(&status, CODE_INVALID, "no order");
    Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        order.length = cases[i].length;
        cursor.order = &order;
        cursor.data_epoch = cases[i].data_epoch;
        cursor.first = cases[i].first;
        cursor.used = cases[i].used;
        cursor.n_used = 2;
        assert_false(data_cursor_check(&cursor, &status));
        assert_status(&status, CODE_INVALID, cases[i].words);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operation_agrees_with_the_bits),
        cmocka_unit_test(a_peers_list_is_checked),
        cmocka_unit_test(the_cursor_moves_past_each_complete_epoch),
        cmocka_unit_test(a_peers_cursor_is_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
