/* Addresses as people write them: HOST:PORT, with an IPv6 host in brackets. No name is looked up.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/limits.h"
#include "common/base/status.h"

struct address {
    char host[MAX_ADDRESS_BYTES + 1]; /* as written, so an IPv6 host keeps its brackets */
    uint16_t port;
};

/* Port 0 is allowed: to a listener it means any free port. */
bool address_parse(const char *text, struct address *address, struct status *status);

/* Whether `address` can be dialled: it parses, and its port is not 0. */
bool address_check(const char *address, struct status *status);

/* Checks and copies the shards' addresses as the lead gives them, with `lead` in place of its own.
 */
bool addresses_resolve(const char **addresses, const char *const *given, size_t count,
                       const char *lead, struct status *status);

/* Of all names only "localhost" counts, since any other may come to mean something else. */
bool address_is_loopback(const struct address *address);

/* 0.0.0.0 or [::]: every interface to a listener, and nowhere to anyone else. */
bool address_is_wildcard(const struct address *address);
