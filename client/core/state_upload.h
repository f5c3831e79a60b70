/* The state that a member brings to a load. Every member describes its state to the lead, and the
 * one of the lowest rank then uploads the elements to the shards. */
#pragma once

#include "client/core/exchange.h"
#include "client/core/state_buffers.h"
#include "common/model/state_stream.h"

/* An upload starts as zero. */
struct state_upload {
    Wire__Record record; /* sent in the Ready; the upload owns its lists */
    struct state_buffers state_buffers;
    struct message *cursor; /* the copy that `record` points to, or NULL */
    struct message *spans;  /* a Record of all that the stream sends, with any optimizer state */
    struct state_stream stream;
};

/* Checks the caller's state, and makes `upload` describe it. On failure `upload` is unchanged. */
bool state_upload_make(struct state_upload *upload, const struct state_buffers *state_buffers,
                       const struct optimizer_spec *spec, struct status *status);
void state_upload_clear(struct state_upload *upload);

/* Dials the shards. The addresses must last until the stream is closed. */
bool state_upload_begin(struct state_upload *upload, const struct exchange *exchange,
                        const Wire__Map *map, const struct dialler *dialler,
                        const char *const *addresses, uint64_t ticket, struct status *status);

/* Sends the next span if there is room for it, and then sets `*active`. It does not fail when a
 * shard does, because the lead reports that. */
bool state_upload_poll(struct state_upload *upload, const struct exchange *exchange, bool *active,
                       struct status *status);
