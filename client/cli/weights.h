/* Reads one step's weights in order, from the lead or from the storage. */
#pragma once

#include "client/cli/call.h"
#include "common/model/span_iter.h"

/* Starts zeroed. */
struct weights {
    char job[MAX_JOB_NAME_BYTES + 1];
    uint64_t step;
    struct model model;
    uint8_t *arrays;       /* the job may lack a buffer */
    struct span_iter iter; /* `next` is what weights_read() will give the start of */
};

/* Reads the model. A NULL checkpoint means the live job. Close it even if this fails. */
bool weights_open(struct weights *weights, struct source *source,
                  const Wire__Checkpoint *checkpoint, struct status *status);

/* Until the walk is over. The payload of the message, which the caller frees, has the elements that
 * `span` tells of: float32, or a buffer's own type. NULL on failure. */
struct message *weights_read(struct weights *weights, struct source *source, struct span *span,
                             struct status *status);

/* Once the walk is over. Nothing that was read may be trusted unless this succeeds. */
bool weights_confirm(struct source *source, struct status *status);

void weights_close(struct weights *weights);
