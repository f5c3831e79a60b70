/* Carries launches to the GPU, and their results back.
 *
 * A launch's tables and unpinned sources go up through one ring, and what it writes for unpinned
 * host memory comes down through another. The contiguous part of a ring that one launch may fill is
 * its *staging area*. Each ring is pinned memory with a mirror on the GPU, so a launch is one copy,
 * one kernel and at most one copy back. These run on three streams, and so overlap with those of
 * the launches before and after.
 *
 * A launch is pending until the host *completes* it: the host sees that the GPU has finished,
 * delivers the results, and frees the launch's part of the rings. Launches complete in order, and a
 * mark is a count of them.
 *
 * The GPU must be current for all of this. */
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/launch.h"

enum {
    /* The most that a launch takes of each ring: a chunk from every trainer has to fit. */
    STAGING_AREA_BYTES = 5 << 20,
    /* A ring holds one staging area for each stream, and one for the host. */
    STAGING_RING_BYTES = 4 * STAGING_AREA_BYTES,
    /* The most that an item takes of either ring, beyond its own bytes. */
    ITEM_OVERHEAD_BYTES = 64,
    MAX_PENDING_LAUNCHES = 128,
};

/* Positions count bytes since the queue was last empty, and so do not wrap. */
struct staging_ring {
    char *host;
    char *device;
    uint64_t tail; /* pending launches occupy the ring from here to `head` */
    uint64_t head;
    uint64_t used; /* past `head`, by the launch being built */
};

struct pending_launch {
    cudaEvent_t done;
    uint64_t up_end; /* where each ring's tail goes when the launch completes */
    uint64_t down_end;
    const struct delivery *deliveries;
    uintptr_t sinks_begin; /* its host sinks all lie in here */
    uintptr_t sinks_end;
};

struct launch_queue {
    struct gpu *gpu;
    struct staging_ring up;
    struct staging_ring down;
    cudaStream_t up_stream;
    cudaStream_t down_stream;
    cudaStream_t own_stream;
    cudaStream_t stream; /* where kernels go: `own_stream`, or a caller's */
    bool switched;       /* the last kernel may have gone elsewhere */
    cudaEvent_t uploaded;
    uint64_t launched;
    uint64_t completed;
    struct pending_launch pending_launches[MAX_PENDING_LAUNCHES];
};

/* Opens a queue that starts zeroed. The caller closes it even if this fails. Closing delivers no
 * results. */
bool queue_open(struct launch_queue *queue, struct gpu *gpu, struct status *status);
void queue_close(struct launch_queue *queue);

/* Later kernels go to `stream`, and still run after the earlier ones. */
void queue_switch(struct launch_queue *queue, cudaStream_t stream);

/* ---- Building a launch. The addresses returned are the GPU's. */

/* Starts a launch, waiting if need be until a staging area is free in each ring. Returns false if
 * the GPU is broken. */
bool queue_begin(struct launch_queue *queue);

static inline uint64_t ring_room(const struct staging_ring *ring)
{
    return STAGING_AREA_BYTES - ring->used;
}

/* These add input to the launch. After queue_reserve(), the caller fills `*host` before
 * launching. */
void *queue_reserve(struct launch_queue *queue, uint64_t bytes, void **host);
void *queue_upload(struct launch_queue *queue, const void *from, uint64_t bytes);

/* These add a result to the launch. On completion, what the kernel left there is copied to, set in,
 * or merged into `to`. */
void *queue_download(struct launch_queue *queue, void *to, uint64_t bytes);
bool *queue_flag(struct launch_queue *queue, bool *to);
struct norm *queue_norm(struct launch_queue *queue, struct norm *to, enum norm_kind kind);

/* As queue_download(), for sums that start at zero and that the kernel adds to. */
uint64_t *queue_sums(struct launch_queue *queue, uint64_t *to, size_t count);

void queue_launch(struct launch_queue *queue, enum kernel kernel, uint32_t blocks,
                  struct kernel_launch launch);

/* Queues a launch with no kernel, which is done when all that the stream holds now is done. */
void queue_fence(struct launch_queue *queue);

/* ---- Waiting */

/* Completes as many of the first `count` launches as the GPU has finished or, with `wait`, all of
 * them. Returns whether all of them are complete. */
bool queue_complete(struct launch_queue *queue, uint64_t count, bool wait);

/* Completes the launches that may still have something to deliver to these bytes. */
void queue_complete_overlapping(struct launch_queue *queue, const void *host, uint64_t bytes);

/* Waits until no kernel is left to touch any memory, even on a broken GPU. Delivers nothing. */
void queue_wait_idle(struct launch_queue *queue);

/* Zeroes new memory before it returns, without waiting for kernels. */
bool queue_zero(struct launch_queue *queue, void *memory, uint64_t bytes);
