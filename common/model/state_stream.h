/* A courier moves a job's state to or from its shards, in the order of one walk, on calls of its
 * own. So bulk never stands in the way of a round's messages. */
#pragma once

#include "common/model/span_iter.h"
#include "common/shm/fd_passing.h"
#include "common/shm/shm_ring.h"
#include "common/wire/methods.h"

/* Starts zeroed but for `iter`, which is ready to be started. */
struct state_stream {
    struct span_iter iter;
    const char *const *addresses;
    struct link **links; /* by shard; NULL for one that has no part in the walk */
    uint32_t link_count;
    struct shm_ring *rings; /* by shard */
};

/* Calls the shards, and sends each `opening`: a Fetch or a Upload. The addresses, one for each
 * shard of the walk's map, must outlive the courier. On failure it still needs closing. */
bool state_stream_open(struct state_stream *stream, const struct dialler *dialler,
                       const char *const *addresses, const ProtobufCMessage *opening,
                       struct status *status);
void state_stream_close(struct state_stream *stream);

/* To the shard whose turn it is. */
static inline struct link *state_stream_link(const struct state_stream *stream)
{
    return stream->links[stream->iter.next.shard];
}

/* Fails, naming the shard, if the call whose turn it is has nothing more to give or to take. */
bool state_stream_check(const struct state_stream *stream, struct status *status);

/* For a Fetch that asks for a window. Answers an ShmOffer that is waiting, or else points the
 * waiting Span's payload into the window, if that is where its elements are. */
bool state_stream_poll_ring(struct state_stream *stream, fd_passing_function *pass_fd,
                            struct status *status);

/* Passes over the waiting Span, of `count` elements, which the caller has finished with. */
void state_stream_advance(struct state_stream *stream, uint64_t count);

/* Fails, naming the shard, if gRPC has given up any call. A shard that never got its Upload
 * cannot say so. */
bool state_stream_check_connections(const struct state_stream *stream, struct status *status);

/* Writes, say, "shard 2 (10.0.0.7:7470)". */
void state_stream_name_next(const struct state_stream *stream, char *text, size_t size);
