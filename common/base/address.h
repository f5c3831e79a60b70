/* Parses network addresses as people write them: HOST:PORT, with an IPv6 host in brackets. Nothing
 * here looks a name up. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/limits.h"
#include "common/base/status.h"

struct address {
    char host[MAX_ADDRESS_BYTES + 1]; /* as written, so an IPv6 host keeps its brackets */
    uint16_t port;
};

/* Parses `text`. Port 0 is allowed, because to a listener it means any free port. */
bool address_parse(const char *text, struct address *address, struct status *status);

/* Checks that `address` can be dialled: it parses, and its port is not 0. */
bool address_check(const char *address, struct status *status);

/* Fills `addresses` with the address of each shard, and checks them all. `given` is the list that
 * the lead sent, which leaves out the lead's own address, so `lead` takes its place. Only the
 * pointers are copied. */
bool addresses_resolve(const char **addresses, const char *const *given, size_t count,
                       const char *lead, struct status *status);

/* Returns whether the host is a loopback address or "localhost". No other name counts, since it
 * could resolve to something else later. */
bool address_is_loopback(const struct address *address);

/* Returns whether the host is 0.0.0.0 or [::]. A listener takes that to mean every interface, but
 * nobody can dial it. */
bool address_is_wildcard(const struct address *address);
