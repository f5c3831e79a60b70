/* cmocka, and the assertions that tests share. Include it after the code under test. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "common/base/status.h"

#undef fail /* cmocka has its own */
#include <cmocka.h>

#define assert_contains(text, part) assert_contains_at(text, part, __FILE__, __LINE__)

static inline void assert_contains_at(const char *text, const char *part, const char *file,
                                      int line)
{
    if (!strstr(text, part))
        _assert_string_equal(text, part, file, line);
}

#define assert_status(status, expected_code, part)       \
    do {                                                 \
        assert_non_null(status);                         \
        assert_contains((status)->message, part);        \
        assert_int_equal((status)->code, expected_code); \
    } while (0)

/* Returns the next number of a small seeded generator (SplitMix64). */
static inline uint64_t next_random(uint64_t *state)
{
    uint64_t value = *state += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* Declares the two names that the linker's --wrap gives a function. */
#define WRAP(function) __typeof__(function) __real_##function, __wrap_##function
