/* Reads one step's weights in order, from the lead or from the storage. */
#pragma once

#include "client/cli/endpoint.h"
#include "common/model/span_iter.h"

/* A reader starts zeroed. */
struct weight_reader {
    char job[MAX_JOB_NAME_BYTES + 1];
    uint64_t step;
    struct model model;
    uint8_t *arrays;       /* which tensors have weights; the job may lack a buffer's */
    struct span_iter iter; /* the next read starts at `iter.next` */
};

/* Starts the call and reads the list of tensors. A NULL checkpoint means the live job. The caller
 * closes the reader even if this fails. */
bool weight_reader_open(struct weight_reader *reader, struct cli_endpoint *endpoint,
                        const Wire__Checkpoint *checkpoint, struct status *status);

/* Reads the next span; call it until `iter` is over. Returns a message for the caller to free, or
 * NULL on failure. The payload has the elements that `span` describes, as float32 or in a buffer's
 * own type. */
struct message *weight_reader_next(struct weight_reader *reader, struct cli_endpoint *endpoint,
                                   struct span *span, struct status *status);

/* Waits for the call to end, after the last span. Nothing that was read may be trusted unless this
 * succeeds, since damage may be reported only at the end. */
bool weight_reader_finish(struct cli_endpoint *endpoint, struct status *status);

void weight_reader_close(struct weight_reader *reader);
