/* What a team of co-located GPU trainers needs of NCCL, as a table, so that the core does no I/O.
 *
 * No call blocks on a peer. After form(), reduce_scatter() or all_gather(), poll progress() until
 * it answers DEVICE_REACHED before calling anything else but abort(), or queueing anything on the
 * stream. That answer means the work is queued, not that it is done: take a device mark for that,
 * and once it is reached ask progress() again, for errors. Even then the data may be garbage, if a
 * peer has aborted. Everything runs on the thread that has borrowed the device, and on the stream
 * that it lent. */
#pragma once

#include "common/base/limits.h"
#include "kernels/device.h"

struct rendezvous {
    uint8_t bytes[RENDEZVOUS_BYTES];
};

struct collective {
    const struct collective_ops *ops;
};

struct collective_ops {
    /* The first member makes the rendezvous, and all form the team with it. */
    bool (*invite)(struct collective *collective, struct rendezvous *rendezvous,
                   struct status *status);
    bool (*form)(struct collective *collective, const struct rendezvous *rendezvous, uint32_t size,
                 uint32_t index, struct status *status);

    /* Member i receives the sum of every member's i-th run of `count` floats. */
    bool (*reduce_scatter)(struct collective *collective, const float *send, float *receive,
                           uint64_t count, void *stream, struct status *status);
    /* Every member receives each one's `bytes`, in order. */
    bool (*all_gather)(struct collective *collective, const void *send, void *receive,
                       uint64_t bytes, void *stream, struct status *status);

    enum device_progress (*progress)(struct collective *collective, struct status *status);

    /* Ends the team, if there is one, and frees the stream of its unfinished work. The collective
     * can then form another. */
    void (*abort)(struct collective *collective);
    void (*close)(struct collective *collective);
};
