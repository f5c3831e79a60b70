/* A strict stand-in for the CUDA calls that Stepwell makes, for machines with no GPU. It is for
 * tests alone, and nothing that passes on it counts as a result on a GPU.
 *
 * Code under test sees only NVIDIA's headers. This one is for tests, and for stand-ins of libraries
 * that would launch kernels of their own. Any thread may call anything here. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Queues work on a cudaStream_t, where NULL is the current GPU's legacy default stream. When its
 * turn comes, `poll` is called by whichever thread asks about the stream, until it returns true; a
 * query that finds it unfinished says so and returns. A poll must not block, and may call nothing of
 * CUDA's, only standin_reach() and standin_gpu_uuid(). */
void standin_enqueue(void *stream, bool (*poll)(void *context), void *context);

/* Inside a poll, and until it returns: where the host can use some device memory. Aborts unless the
 * whole range is device memory that the stream's GPU may use. */
void *standin_reach(const void *device_pointer, size_t bytes);

/* The current GPU's, which inside a poll is the stream's. It is the same in every process. */
void standin_gpu_uuid(unsigned char uuid[16]);

/* Over all of this process's GPUs. */
struct standin_counters {
    /* Held now, so all are 0 again once everything has been closed. */
    uint64_t device_bytes;
    uint64_t allocations;   /* from cudaMalloc and cudaHostAlloc */
    uint64_t registrations; /* from cudaHostRegister */
    uint64_t handles;       /* from cuMemCreate and imports */
    uint64_t reservations;  /* from cuMemAddressReserve */
    uint64_t streams;
    uint64_t events;

    /* Since the start. */
    uint64_t device_syncs; /* calls that wait for a whole GPU, cudaFree among them */
    uint64_t launches;
    uint64_t bytes_to_device; /* by copies from the host */
    uint64_t bytes_to_host;
    uint64_t injected_failures;
};

struct standin_counters standin_count(void);
