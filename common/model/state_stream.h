/* A state stream moves a job's state to or from all its shards, in the order of one span iterator.
 * It makes calls of its own, so that bulk data never delays the messages of a round. The "current
 * shard" is the one that owns the iterator's next span. */
#pragma once

#include "common/model/span_iter.h"
#include "common/shm/fd_passing.h"
#include "common/shm/shm_ring.h"
#include "common/wire/methods.h"

/* A stream starts zeroed, except that the caller sets up `iter`. state_stream_open() starts the
 * iterator. */
struct state_stream {
    struct span_iter iter;
    const char *const *addresses;
    struct link **links; /* by shard; NULL for a shard that owns none of the spans */
    uint32_t link_count;
    struct shm_ring *rings; /* by shard */
};

/* Calls the shards that own any of the spans. There is an address for each shard of the iterator's
 * map, and the addresses must outlive the stream. The caller closes the stream even if this fails.
 * Each shard is sent the `request`, which is a Fetch or an Upload. If that is NULL, the caller
 * sends each its own. */
bool state_stream_open(struct state_stream *stream, const struct dialler *dialler,
                       const char *const *addresses, const ProtobufCMessage *request,
                       struct status *status);
void state_stream_close(struct state_stream *stream);

/* Returns the link to the current shard. */
static inline struct link *state_stream_link(const struct state_stream *stream)
{
    return stream->links[stream->iter.next.shard];
}

/* Fails, naming the current shard, if its call has ended and has no message left. */
bool state_stream_check(const struct state_stream *stream, struct status *status);

/* Handles the current shard's waiting message, for a Fetch that asked for a ring. An ShmOffer is
 * answered and consumed. A Span whose elements are in the ring gets a payload that points to
 * them. */
bool state_stream_poll_ring(struct state_stream *stream, fd_send_function *pass_fd,
                            struct status *status);

/* Frees the waiting Span, of `count` elements, once the caller has finished with it, and moves on
 * to the next span. */
void state_stream_advance(struct state_stream *stream, uint64_t count);

/* Fails, naming the shard, if gRPC has given up the call to any shard. The sender has to notice
 * this, because a shard that never got its Upload cannot report it. */
bool state_stream_check_connections(const struct state_stream *stream, struct status *status);

/* Describes the current shard, such as "shard 2 (10.0.0.7:7470)". */
void state_stream_describe_shard(const struct state_stream *stream, char *text, size_t size);
