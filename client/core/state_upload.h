/* The state that a member offers in a load. If it is the lowest rank, it fills the shards with it.
 */
#pragma once

#include "client/core/state_buffers.h"
#include "common/model/state_stream.h"

/* Starts zeroed. */
struct state_upload {
    Wire__Record record; /* as in Ready; it owns the steps, arrays and scalars */
    void **lists[1 + RULE_MAX_MOMENTS];
    struct state_stream stream;
};

/* On failure it is as it was. */
bool state_upload_make(struct state_upload *upload, const struct state_buffers *state_buffers,
                       const struct model *model, const struct rule *rule, struct status *status);
void state_upload_clear(struct state_upload *upload);

/* The map and the addresses must last until state_stream_close(). */
bool state_upload_begin(struct state_upload *upload, const struct model *model,
                        const Wire__Map *map, const struct dialler *dialler,
                        const char *const *addresses, uint64_t ticket, struct status *status);

/* Sets `*active` if there was anything to do. A shard that fails is for the lead to report. */
bool state_upload_poll(struct state_upload *upload, bool *active, struct status *status);
