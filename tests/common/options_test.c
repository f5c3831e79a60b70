/* Flags, their variables and their help. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/options.h"

#undef fail /* cmocka has its own */
#include <cmocka.h>

struct values {
    const char *name;
    const char *peer;
    uint32_t count;
    uint64_t wait_ms;
    bool loud;
    bool force;
};

#define FIELD(name) offsetof(struct values, name)

static const struct flag FLAGS[] = {
    {"name", FLAG_TEXT, FIELD(name), "NAME", .help = "A name."},
    {"peer", FLAG_ADDRESS, FIELD(peer), "HOST:PORT", .help = "An address."},
    {"item-count", FLAG_NUMBER, FIELD(count), "N", "3", .least = 1, .most = 9,
     .help = "A number, with so much to say about it that the help cannot fit it all on one line."},
    {"wait", FLAG_SECONDS, FIELD(wait_ms), "SECONDS", "10", .least = 0.5, .most = 60,
     .help = "A time."},
    {"loud", FLAG_SWITCH, FIELD(loud), .help = "A switch."},
    {"force", FLAG_SWITCH, FIELD(force), .no_variable = true, .help = "A dangerous switch."},
    {0},
};

static const struct usage PLAIN = {"tool", "Does a thing.", NULL, FLAGS};
static const struct usage WRAPPER = {"tool", "Runs a thing.", "COMMAND...", FLAGS};

static struct values values;
static struct status status;

static int parse(const struct usage *usage, char **argv)
{
    int argc = 0;
    while (argv[argc])
        argc++;
    values = (struct values){0};
    status = (struct status){0};
    return options_parse(usage, argc, argv, &values, &status);
}

#define PARSE(usage, ...) parse(usage, (char *[]){"tool", __VA_ARGS__, NULL})

static void assert_refused(int result, const char *message)
{
    assert_int_equal(result, 0);
    assert_int_equal(status.code, CODE_INVALID);
    if (!strstr(status.message, message))
        fail_msg("expected <%s> in <%s>", message, status.message);
}

static int forget_variables(void **state)
{
    (void)state;
    return clearenv();
}

static void fallbacks_fill_what_is_not_given(void **state)
{
    (void)state;
    assert_int_equal(PARSE(&PLAIN, NULL), 1);
    assert_int_equal(values.count, 3);
    assert_int_equal(values.wait_ms, 10000);
    assert_null(values.name);
    assert_false(values.loud);
}

static void values_follow_a_space_or_an_equals_sign(void **state)
{
    (void)state;
    assert_int_equal(PARSE(&PLAIN, "--name=a=b", "--peer", "[::1]:9", "--loud", "--wait", "1.001"),
                     7);
    assert_string_equal(values.name, "a=b");
    assert_string_equal(values.peer, "[::1]:9");
    assert_int_equal(values.wait_ms, 1001);
    assert_true(values.loud);
}

static void the_last_flag_beats_others_and_the_variable(void **state)
{
    (void)state;
    setenv("STEPWELL_ITEM_COUNT", "5", true);
    setenv("STEPWELL_LOUD", "Yes", true);
    assert_true(PARSE(&PLAIN, NULL));
    assert_int_equal(values.count, 5);
    assert_true(values.loud);

    setenv("STEPWELL_ITEM_COUNT", "nonsense", true);
    assert_true(PARSE(&PLAIN, "--item-count=1", "--item-count=9", "--loud=false"));
    assert_int_equal(values.count, 9);
    assert_false(values.loud);
}

static void an_empty_variable_is_unset(void **state)
{
    (void)state;
    setenv("STEPWELL_ITEM_COUNT", "", true);
    setenv("STEPWELL_PEER", "", true);
    assert_true(PARSE(&PLAIN, NULL));
    assert_int_equal(values.count, 3);
    assert_null(values.peer);
}

static void a_flag_can_do_without_a_variable(void **state)
{
    (void)state;
    setenv("STEPWELL_FORCE", "1", true);
    assert_true(PARSE(&PLAIN, NULL));
    assert_false(values.force);
}

static void a_bad_value_is_named_with_its_source(void **state)
{
    (void)state;
    assert_refused(PARSE(&PLAIN, "--item-count", "10"),
                   "--item-count: \"10\" will not do; give a whole number from 1 to 9");
    assert_refused(PARSE(&PLAIN, "--peer", "host"), "--peer: \"host\" is not an address");
    assert_refused(PARSE(&PLAIN, "--name", "\xff\x1b"), "--name: \"\\xff\\x1b\" will not do");
    setenv("STEPWELL_LOUD", "maybe", true);
    assert_refused(PARSE(&PLAIN, NULL), "STEPWELL_LOUD: \"maybe\" will not do; give true or false");
}

static void numbers_are_plain_decimals_in_range(void **state)
{
    (void)state;
    char *counts[] = {"0", "-1", "+2", " 2", "2 ", "2x", "0x2", "2.0", "1e0", "4294967298"};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
        assert_refused(PARSE(&PLAIN, "--item-count", counts[i]), "from 1 to 9");
    char *times[] = {"0.49", "60.1", "nan", "inf", ".", "1.2.3", "5s"};
    for (size_t i = 0; i < sizeof times / sizeof *times; i++)
        assert_refused(PARSE(&PLAIN, "--wait", times[i]), "seconds from 0.5 to 60");
}

static void a_missing_value_is_not_taken_from_the_next_flag(void **state)
{
    (void)state;
    const char *message = "--name needs a value; write --name NAME";
    assert_refused(PARSE(&PLAIN, "--name"), message);
    assert_refused(PARSE(&PLAIN, "--name="), message);
    assert_refused(PARSE(&PLAIN, "--name", "--loud"), message);
}

static void anything_else_is_refused(void **state)
{
    (void)state;
    char *not_flags[] = {"--nam", "--names=a", "-name", "--=a", "-", "word"};
    for (size_t i = 0; i < sizeof not_flags / sizeof *not_flags; i++) {
        assert_refused(PARSE(&PLAIN, not_flags[i]), "is not a flag; `tool --help` lists them");
        assert_non_null(strstr(status.message, not_flags[i]));
    }
}

static void operands_keep_their_own_flags(void **state)
{
    (void)state;
    assert_int_equal(PARSE(&WRAPPER, "--loud", "--", "--help"), 3);
    assert_int_equal(PARSE(&WRAPPER, "program", "--loud"), 1);
    assert_false(values.loud);
}

static void help_shows_variables_and_fallbacks(void **state)
{
    (void)state;
    char help[1024] = "";
    FILE *stream = fmemopen(help, sizeof help, "w");
    options_print_help(&WRAPPER, stream);
    fclose(stream);
    assert_non_null(strstr(help, "Usage: tool [FLAG]... -- COMMAND...\n\nRuns a thing.\n"));
    assert_non_null(strstr(
        help, "  --item-count N  [STEPWELL_ITEM_COUNT]  (default: 3)\n"
              "      A number, with so much to say about it that the help cannot fit it all on\n"
              "      one line.\n"));
    assert_non_null(strstr(help, "  --force\n"));
}

#define TEST(name) cmocka_unit_test_setup(name, forget_variables)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(fallbacks_fill_what_is_not_given),
        TEST(values_follow_a_space_or_an_equals_sign),
        TEST(the_last_flag_beats_others_and_the_variable),
        TEST(an_empty_variable_is_unset),
        TEST(a_flag_can_do_without_a_variable),
        TEST(a_bad_value_is_named_with_its_source),
        TEST(numbers_are_plain_decimals_in_range),
        TEST(a_missing_value_is_not_taken_from_the_next_flag),
        TEST(anything_else_is_refused),
        TEST(operands_keep_their_own_flags),
        TEST(help_shows_variables_and_fallbacks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
