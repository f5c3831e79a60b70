/* The lead's side of a Restore call: it builds a record from the first messages, and passes the
 * elements that follow on to the shards that own them, holding one message at a time. */
#pragma once

#include "common/model/state_stream.h"
#include "server/lead/cluster.h"
#include "stepwell/v1/state.pb-c.h"

/* Takes the call if it succeeds. Once it has the record, it hands the call to the job's loading. */
bool restore_relay_accept(struct cluster *cluster, struct link *link, struct status *status);

/* Starts zeroed. */
struct restore_relay {
    const struct job *job;
    struct state_stream stream;
    uint64_t offset;   /* the bytes of the waiting message that have been passed on */
    uint64_t moved_ms; /* when any last were */
};

/* What `record` points to must outlive the upload. */
bool restore_relay_begin(struct restore_relay *relay, const struct job *job,
                         const Wire__Record *record, uint64_t ticket, struct status *status);

/* Sets `*active` if there was anything to do. */
bool restore_relay_poll(struct restore_relay *relay, struct link *caller, bool *active,
                        struct status *status);
void restore_relay_clear(struct restore_relay *relay);
