/* What counts as an address, and as loopback. Nothing here opens a socket. */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "common/base/address.h"

#undef fail /* cmocka has its own */
#include <cmocka.h>

static void addresses_are_split_and_classed(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        const char *host;
        uint16_t port;
        bool loopback;
        bool wildcard;
    } cases[] = {
        {"127.0.0.1:7470", "127.0.0.1", 7470, .loopback = true},
        {"127.8.9.10:0", "127.8.9.10", 0, .loopback = true},
        {"LocalHost:65535", "LocalHost", 65535, .loopback = true},
        {"[::1]:1", "[::1]", 1, .loopback = true},
        {"0.0.0.0:1", "0.0.0.0", 1, .wildcard = true},
        {"[::]:1", "[::]", 1, .wildcard = true},
        {"[2001:db8::1]:1", "[2001:db8::1]", .port = 1},
        {"192.0.2.1:1", "192.0.2.1", .port = 1},
        {"127.0.0.1.example:1", "127.0.0.1.example", .port = 1},
        {"shard-0.my_cluster.example.:1", "shard-0.my_cluster.example.", .port = 1},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct address address;
        struct status status;
        assert_true(address_parse(cases[i].text, &address, &status));
        assert_string_equal(address.host, cases[i].host);
        assert_int_equal(address.port, cases[i].port);
        assert_int_equal(address_is_loopback(&address), cases[i].loopback);
        assert_int_equal(address_is_wildcard(&address), cases[i].wildcard);
    }
}

static void each_fault_is_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "no port"},
        {"host", "no port"},
        {"[::1]", "no port"},
        {":7470", "no host"},
        {"host:", "its port"},
        {"host:-1", "its port"},
        {"host:65536", "its port"},
        {"host:18446744073709551617", "its port"},
        {"host:0", "port 0"},
        {"::1:7470", "in brackets"},
        {"[:1", "its host"},
        {"[]:1", "its host"},
        {"[host]:1", "its host"},
        {"a/b:1", "its host"},
        {"a\nb:1", "\"a\\x0ab:1\""},
        {"http://host:1", "URL"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct status status;
        assert_false(address_check(cases[i][0], &status));
        assert_int_equal(status.code, CODE_INVALID);
        if (!strstr(status.message, cases[i][1]))
            fail_msg("expected <%s> in <%s>", cases[i][1], status.message);
    }
}

static void length_is_limited(void **state)
{
    (void)state;
    char text[MAX_ADDRESS_BYTES + 2];
    memset(text, 'a', sizeof text);
    memcpy(text + sizeof text - sizeof ":1", ":1", sizeof ":1");
    struct status status;
    assert_true(address_check(text + 1, &status));
    assert_false(address_check(text, &status));
    assert_non_null(strstr(status.message, "511 bytes"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(addresses_are_split_and_classed),
        cmocka_unit_test(each_fault_is_named),
        cmocka_unit_test(length_is_limited),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
