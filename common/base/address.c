#include "common/base/address.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <arpa/inet.h>

#include "common/base/text.h"

#define DIGITS "0123456789"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" DIGITS ".-_"

static bool consists_of(const char *text, const char *characters)
{
    return text[0] && text[strspn(text, characters)] == '\0';
}

static bool parse_ipv6(const char *host, struct in6_addr *ip)
{
    char bare[INET6_ADDRSTRLEN];
    size_t length = strlen(host);
    if (host[0] != '[' || host[length - 1] != ']' || length - 2 >= sizeof bare)
        return false;
    text_format(bare, sizeof bare, "%.*s", (int)length - 2, host + 1);
    return inet_pton(AF_INET6, bare, ip) == 1;
}

/* Fills `address` and returns NULL, or else returns what is wrong with `text`. */
static const char *parse(const char *text, struct address *address)
{
    if (strstr(text, "://"))
        return "it is a URL";
    const char *colon = strrchr(text, ':');
    if (!colon || strchr(colon, ']'))
        return "it has no port";
    unsigned long port = strtoul(colon + 1, NULL, 10);
    if (!consists_of(colon + 1, DIGITS) || port > UINT16_MAX)
        return "its port is not a number up to 65535";
    if (colon == text)
        return "it has no host";
    text_format(address->host, sizeof address->host, "%.*s", (int)(colon - text), text);
    address->port = (uint16_t)port;
    struct in6_addr ip;
    if (!consists_of(address->host, NAME_CHARACTERS) && !parse_ipv6(address->host, &ip))
        return "its host is not a name, an IPv4 address, or an IPv6 address in brackets";
    return NULL;
}

bool address_parse(const char *text, struct address *address, struct status *status)
{
    char shown[128];
    text_escape(shown, sizeof shown, text);
    if (strlen(text) > MAX_ADDRESS_BYTES)
        return fail(status, CODE_INVALID, "\"%s...\" is longer than an address may be, %u bytes",
                    shown, MAX_ADDRESS_BYTES);
    struct address parsed;
    const char *fault = parse(text, &parsed);
    if (fault)
        return fail(status, CODE_INVALID,
                    "\"%s\" is not an address: %s; write HOST:PORT, such as " DEFAULT_ADDRESS
                    " or [::1]:7470",
                    shown, fault);
    *address = parsed;
    return true;
}

bool address_check(const char *address, struct status *status)
{
    struct address parsed;
    if (!address_parse(address, &parsed, status))
        return false;
    if (parsed.port == 0)
        return fail(status, CODE_INVALID,
                    "\"%s\" cannot be reached on port 0; give the port that the shard listens on",
                    address);
    return true;
}

bool address_is_loopback(const struct address *address)
{
    struct in_addr ipv4;
    struct in6_addr ipv6;
    if (inet_pton(AF_INET, address->host, &ipv4) == 1)
        return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    if (parse_ipv6(address->host, &ipv6))
        return IN6_IS_ADDR_LOOPBACK(&ipv6);
    return strcasecmp(address->host, "localhost") == 0;
}

bool address_is_wildcard(const struct address *address)
{
    struct in6_addr ipv6;
    if (parse_ipv6(address->host, &ipv6))
        return IN6_IS_ADDR_UNSPECIFIED(&ipv6);
    return strcmp(address->host, "0.0.0.0") == 0;
}

bool addresses_resolve(const char **addresses, const char *const *given, size_t count,
                       const char *lead, struct status *status)
{
    for (size_t shard = 0; shard < count; shard++) {
        addresses[shard] = shard == 0 ? lead : given[shard];
        if (!address_check(addresses[shard], status))
            return false;
    }
    return true;
}
