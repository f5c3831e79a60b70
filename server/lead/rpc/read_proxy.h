/* The calls that read a job's state. Each takes the link, whose request is waiting, if it succeeds.
 */
#pragma once

#include "common/model/state_stream.h"
#include "server/lead/job/job.h"
#include "server/lead/rpc/pending_rpc.h"
#include "server/lead/state/manifest_fetch.h"

/* pin_rpc.c: libstepwell fetches from the shards itself, so the lead only holds the state for it.
 */
bool pin_rpc_accept(struct job *job, struct link *link, struct status *status);

/* read_tensor.c and consolidate.c: anyone else gets it through the lead, as a reading. */
bool read_tensor_accept(struct job *job, struct link *link, struct status *status);
bool consolidate_accept(struct cluster *cluster, struct link *link, struct status *status);

/* A reading passes spans on, from the shards or from a checkpoint, as fast as its caller takes them
 * and no faster. Its request stays in the link. */
struct read_proxy {
    struct pending_rpc pending;
    const struct read_proxy_style *style;
    struct snapshot_pin pin; /* its first fields say what to read, from a checkpoint too */
    uint32_t tensor;         /* for the hold's `only` */
    uint64_t first;
    uint64_t count;
    struct manifest_fetch fetch;
    const Wire__Record *record; /* NULL until it has begun */
    const struct rule *rule;
    uint8_t *arrays;
    struct state_stream stream;
    uint64_t deadline_ms;
};

struct read_proxy_style {
    void (*begin)(const struct read_proxy *proxy);
    /* Sends the payload, which is the start of the walk's `next`. */
    void (*pass)(const struct read_proxy *proxy, const struct payload *payload);
};

/* The caller goes on to begin the hold or the opening. */
struct read_proxy *read_proxy_new(struct cluster *cluster, const struct read_proxy_style *style,
                                  struct link *link, struct status *status);
