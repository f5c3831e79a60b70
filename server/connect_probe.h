/* Finds out why a shard has not reached its lead, and logs the reason.
 *
 * The shard's own call waits for the lead to come up, so it would wait in silence behind a wrong
 * name, a wrong certificate or a firewall. The probe makes calls that fail at once instead. */
#pragma once

#include "common/base/log.h"
#include "common/grpc/rpc.h"

/* Starts zeroed. */
struct connect_probe {
    struct link *link; /* the probe's call, if one is under way */
    uint64_t due_ms;   /* when to make the next; 0 while the shard is not waiting */
    uint64_t pause_ms;
};

/* Call this regularly while the shard waits for the lead. The pause between reports doubles each
 * time, up to a limit. */
void connect_probe_poll(struct connect_probe *probe, struct rpc *rpc, const char *lead,
                        const struct log *log, uint64_t now_ms);

/* Cancels any call and resets the probe, because the shard is no longer waiting. */
void connect_probe_stop(struct connect_probe *probe);
