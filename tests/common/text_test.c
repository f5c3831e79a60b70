/* Text from the network stays valid and printable when it is cut, escaped or listed. */
#include "common/base/text.h"
#include "tests/check.h"

static void text_that_does_not_fit_is_cut_between_characters(void **state)
{
    (void)state;
    for (size_t size = 1; size < 16; size++) {
        char text[16];
        text_format(text, size, "%s", "aé€😀aé€😀");
        assert_true(text_is_utf8(text));
        assert_true(strlen(text) + 4 >= size);
    }
}

static void controls_and_stray_bytes_are_escaped(void **state)
{
    (void)state;
    char text[64];
    text_escape(text, sizeof text, "é\n\x1b[2J\xff\xc2\x9b\xed\xa0\x80");
    assert_string_equal(text, "é\\x0a\\x1b[2J\\xff\\xc2\\x9b\\xed\\xa0\\x80");
}

static void long_lists_are_counted(void **state)
{
    (void)state;
    char text[64] = "";
    text_append_list(text, sizeof text, "rank", (uint32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, 10);
    assert_string_equal(text, "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 2 more");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_that_does_not_fit_is_cut_between_characters),
        cmocka_unit_test(controls_and_stray_bytes_are_escaped),
        cmocka_unit_test(long_lists_are_counted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
