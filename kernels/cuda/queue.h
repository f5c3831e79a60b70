/* Carries launches to the GPU, and their results back.
 *
 * A launch's tables and unpinned sources go up through one ring, and what it writes for unpinned
 * host memory comes down through another. Each ring is pinned memory with a twin on the GPU, so a
 * launch is one copy, one kernel and at most one copy back. These run on three streams, and so
 * overlap with those of the launches before and after.
 *
 * A launch is a *flight* until it *lands*: the host sees that it is done, delivers its results, and
 * takes its part of the rings back. Flights land in order, and a mark is a count of them.
 *
 * The GPU must be current for all of this. */
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/launch.h"

enum {
    /* The most that a launch takes of each ring: a chunk from every trainer has to fit. */
    WINDOW_BYTES = 5 << 20,
    /* One window for each stream, and one for the host. */
    RING_BYTES = 4 * WINDOW_BYTES,
    /* The most that an item takes of either ring, beyond its own bytes. */
    ITEM_OVERHEAD_BYTES = 64,
    MAX_FLIGHTS = 128,
};

/* Positions count bytes since the queue was last empty, and so do not wrap. */
struct ring {
    char *host;
    char *device;
    uint64_t tail; /* flights hold from here to `head` */
    uint64_t head;
    uint64_t used; /* past `head`, by the launch being built */
};

struct flight {
    cudaEvent_t done;
    uint64_t up_end;
    uint64_t down_end;
    const struct delivery *deliveries;
    uintptr_t sinks_begin; /* its host sinks all lie in here */
    uintptr_t sinks_end;
};

struct queue {
    struct gpu *gpu;
    struct ring up;
    struct ring down;
    cudaStream_t up_stream;
    cudaStream_t down_stream;
    cudaStream_t own_stream;
    cudaStream_t stream; /* where kernels go: `own_stream`, or a caller's */
    bool switched;       /* the last kernel may have gone elsewhere */
    cudaEvent_t uploaded;
    uint64_t launched;
    uint64_t landed;
    struct flight flights[MAX_FLIGHTS];
};

/* `queue` starts zeroed, and needs closing even if this fails. Closing delivers nothing. */
bool queue_open(struct queue *queue, struct gpu *gpu, struct status *status);
void queue_close(struct queue *queue);

/* Later kernels go to `stream`, and still run after the earlier ones. */
void queue_switch(struct queue *queue, cudaStream_t stream);

/* ---- Building a launch. The addresses returned are the GPU's. */

/* Waits, if it must, until a window of each ring is free. False if the GPU is broken. */
bool queue_begin(struct queue *queue);

static inline uint64_t ring_room(const struct ring *ring)
{
    return WINDOW_BYTES - ring->used;
}

/* The caller fills `*host` before the launch. */
void *queue_reserve(struct queue *queue, uint64_t bytes, void **host);
void *queue_upload(struct queue *queue, const void *from, uint64_t bytes);

/* On landing, what the kernel left there is copied to, set in, or merged into `to`. */
void *queue_download(struct queue *queue, void *to, uint64_t bytes);
bool *queue_flag(struct queue *queue, bool *to);
struct norm *queue_norm(struct queue *queue, struct norm *to, enum norm_kind kind);

/* As queue_download(), for sums that start at zero and that the kernel adds to. */
uint64_t *queue_sums(struct queue *queue, uint64_t *to, size_t count);

void queue_launch(struct queue *queue, enum kernel kernel, uint32_t blocks, struct launch launch);

/* A flight with no kernel, which is done when all that the stream holds now is. */
void queue_fence(struct queue *queue);

/* ---- Waiting */

/* Whether the first `count` flights have landed, once all that can have. */
bool queue_land(struct queue *queue, uint64_t count, bool wait);

/* Lands the flights that may still have something to deliver to these bytes. */
void queue_land_over(struct queue *queue, const void *host, uint64_t bytes);

/* Waits until no kernel is left to touch any memory, even on a broken GPU. Delivers nothing. */
void queue_wait_idle(struct queue *queue);

/* Zeroes new memory before it returns, without waiting for kernels. */
bool queue_zero(struct queue *queue, void *memory, uint64_t bytes);
