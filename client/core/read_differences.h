/* Lets a reader of weights be sent differences from what its tensors already hold. The reader names
 * each span that it holds by a checksum, so it needs no memory of earlier reads. */
#pragma once

#include "common/model/difference.h"
#include "common/model/payload_io.h"
#include "common/model/state_stream.h"

/* Where the reader's tensors are, and what it decodes with. `codec` starts zeroed. */
struct read_bases {
    /* Returns the reader's elements of the iterator's next span, if it has them in the type that
     * they travel in. Otherwise their data is NULL. */
    struct operand (*locate)(const void *context, const struct span_iter *iter);
    const void *context;
    struct device *device;
    struct difference_codec codec;
};

/* Sends each of the stream's shards the `fetch`, with the checksums of what the reader holds of
 * that shard's spans. The stream has been opened with no request. */
bool read_differences_send_fetches(const struct read_bases *bases,
                                   const struct state_stream *stream, Wire__Fetch fetch,
                                   struct status *status);

/* Gives the stream's waiting Span, whose payload is a difference, the whole payload instead.
 * Returns false if the difference does not apply. */
bool read_differences_decode(struct read_bases *bases, const struct state_stream *stream);
