/* Streams that run their work as late as CUDA allows. Work runs only when the host asks about it,
 * or about something that waits for it, and then on the thread that asked. So work that was not
 * waited for has not happened. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

/* Whoever queues work allocates a struct that starts with this. The stream frees it. */
struct work {
    bool (*run)(struct work *work); /* returns false to be run again later */
    struct work *next;
};

/* The moment at which a stream has finished its first `count` pieces of work. */
struct point {
    cudaStream_t stream; /* NULL for a point that is always past */
    uint64_t count;
};

/* Returns the stream behind a caller's handle, which may name a default stream. The functions below
 * take that stream, and not the handle. */
cudaStream_t stream_of(cudaStream_t handle);
int stream_gpu(cudaStream_t stream);

/* Both return the point at which that work is done. */
struct point stream_add(cudaStream_t stream, struct work *work);
struct point stream_add_wait(cudaStream_t stream, struct point point);

/* Each of these returns a cudaError_t. The two that wait release the lock meanwhile. */
int point_query(struct point point);
int point_wait(struct point point);
int gpu_wait(int gpu);

/* Returns the GPU of the stream whose work this thread is running, or NO_GPU. */
int stream_running_gpu(void);
