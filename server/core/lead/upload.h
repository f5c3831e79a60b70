/* The lead's side of a Restore call: it builds a record from the first messages, and passes the
 * elements that follow on to the shards that own them, holding one message at a time. */
#pragma once

#include "common/courier.h"
#include "server/core/lead/cluster.h"
#include "stepwell/v1/state.pb-c.h"

/* Takes the call if it succeeds. Once it has the record, it hands the call to the job's loading. */
bool upload_accept(struct cluster *cluster, struct link *link, struct status *status);

/* Starts zeroed. */
struct upload {
    const struct job *job;
    struct courier courier;
    uint64_t offset;   /* the bytes of the waiting message that have been passed on */
    uint64_t moved_ms; /* when any last were */
};

/* What `record` points to must outlive the upload. */
bool upload_begin(struct upload *upload, const struct job *job, const Wire__Record *record,
                  uint64_t ticket, struct status *status);

/* Sets `*active` if there was anything to do. */
bool upload_poll(struct upload *upload, struct link *caller, bool *active, struct status *status);
void upload_clear(struct upload *upload);
