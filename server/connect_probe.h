/* Finds out why a shard has not reached its lead, and logs it. The shard's own call is patient, so
 * it would wait in silence behind a wrong name, a wrong certificate or a firewall. */
#pragma once

#include "common/base/log.h"
#include "common/grpc/rpc.h"

/* Starts zeroed. */
struct connect_probe {
    struct link *link;
    uint64_t due_ms; /* 0 while the shard is not waiting */
    uint64_t pause_ms;
};

/* To run every so often while the shard waits. Each report comes twice as late as the last. */
void connect_probe_poll(struct connect_probe *probe, struct rpc *rpc, const char *lead,
                        const struct log *log, uint64_t now_ms);

/* The wait is over. */
void connect_probe_recall(struct connect_probe *probe);
