/* A courier moves a job's state to or from its shards, in the order of one walk, on calls of its
 * own. So bulk never stands in the way of a round's messages. */
#pragma once

#include "common/handover.h"
#include "common/rpc.h"
#include "common/walk.h"
#include "common/window.h"

/* Starts zeroed but for `walk`, which is ready to be started. */
struct courier {
    struct walk walk;
    const char *const *addresses;
    struct link **links; /* by shard; NULL for one that has no part in the walk */
    uint32_t link_count;
    struct window *windows; /* by shard */
};

/* Calls the shards, and sends each `opening`: a Fetch or a Fill. The addresses, one for each shard
 * of the walk's map, must outlive the courier. On failure it still needs closing. */
bool courier_open(struct courier *courier, const struct dialler *dialler,
                  const char *const *addresses, const ProtobufCMessage *opening,
                  struct status *status);
void courier_close(struct courier *courier);

/* To the shard whose turn it is. */
static inline struct link *courier_link(const struct courier *courier)
{
    return courier->links[courier->walk.next.shard];
}

/* Fails, naming the shard, if the call whose turn it is has nothing more to give or to take. */
bool courier_check(const struct courier *courier, struct status *status);

/* For a Fetch that asks for a window. Answers an Invitation that is waiting, or else points the
 * waiting Span's payload into the window, if that is where its elements are. */
bool courier_mind_window(struct courier *courier, handover_function *hand_over,
                         struct status *status);

/* Passes over the waiting Span, of `count` elements, which the caller has finished with. */
void courier_advance(struct courier *courier, uint64_t count);

/* Fails, naming the shard, if gRPC has given up any call. A shard that never got its Fill
 * cannot say so. */
bool courier_check_connections(const struct courier *courier, struct status *status);

/* Writes, say, "shard 2 (10.0.0.7:7470)". */
void courier_name_next(const struct courier *courier, char *text, size_t size);
