/* Passes the elements of a Restore call on to the shards that own them. The lead holds only one of
 * the caller's messages at a time. rpc/restore_rpc.c takes the call's header, which comes before
 * them. */
#pragma once

#include "common/model/state_stream.h"
#include "server/lead/cluster.h"

struct job;

/* Starts zeroed. */
struct restore_relay {
    const struct job *job;
    struct state_stream stream;
    uint64_t offset;          /* the bytes of the waiting message that have been passed on */
    uint64_t last_message_ms; /* when the caller last had a message waiting */
};

/* Calls the shards with the ticket of their Load. What `record` points to must outlive the relay.
 */
bool restore_relay_begin(struct restore_relay *relay, const struct job *job,
                         const Wire__Record *record, uint64_t ticket, struct status *status);

/* Passes on one span, if it can. Fails if the caller sends anything but the next elements, ends
 * early or falls silent. Sets `*active` if there was anything to do. */
bool restore_relay_poll(struct restore_relay *relay, struct link *caller, bool *active,
                        struct status *status);

void restore_relay_clear(struct restore_relay *relay);
