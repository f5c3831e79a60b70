/* Passes a job's state through the lead to a client that is not libstepwell, such as grpcurl. The
 * spans come from the shards or from a checkpoint, as fast as the client takes them and no faster.
 */
#pragma once

#include "common/model/state_stream.h"
#include "server/lead/job/job.h"
#include "server/lead/rpc/pending_rpc.h"

/* The client's request stays in the link. */
struct read_proxy {
    struct pending_rpc pending;
    const struct read_proxy_format *format;

    /* What to read. The pin's first fields say that even when the source is a checkpoint. */
    struct snapshot_pin pin;
    uint32_t tensor;                /* for the pin's `only_tensor` to point to */
    const struct rule *moment_rule; /* if one moment of it is read: the rule that numbered that */
    uint64_t first;
    uint64_t count;

    struct manifest_fetch fetch; /* used only if the source is a checkpoint */
    const Wire__Record *record;  /* NULL until the pin is granted or the manifest has come */
    uint8_t *arrays;             /* by tensor */
    struct state_stream stream;
    uint64_t deadline_ms;
};

/* How a method puts the state into its own messages. */
struct read_proxy_format {
    /* If not NULL, settles what to read once the record is known. */
    bool (*on_record)(struct read_proxy *proxy, struct status *status);
    /* Sends whatever comes before the elements. */
    void (*send_header)(const struct read_proxy *proxy);
    /* Sends a payload, whose elements are the first of the span iterator's `next`. */
    void (*send_span)(const struct read_proxy *proxy, const struct payload *payload);
};

/* Takes the link if it succeeds. The caller goes on to begin either the pin or the fetch. */
struct read_proxy *read_proxy_new(struct cluster *cluster, const struct read_proxy_format *format,
                                  struct link *link, struct status *status);
