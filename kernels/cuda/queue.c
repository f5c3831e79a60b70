#include "kernels/cuda/queue.h"

#include <assert.h>
#include <string.h>

#include "common/base/integers.h"
#include "common/base/text.h"
#include "kernels/cuda/memory.h"

enum {
    ITEM_ALIGNMENT = 16,
    /* Copies run fastest from the edges of the bus's packets. */
    STAGING_AREA_ALIGNMENT = 256,
};

/* What to do with one result when its launch completes. It lies in the host's side of the up ring,
 * which the launch occupies for just that long. */
struct delivery {
    const struct delivery *next;
    enum {
        DELIVER_BYTES,
        DELIVER_FLAG,
        DELIVER_NORM,
    } kind;
    enum norm_kind norm_kind;
    void *to;
    const void *from;
    uint64_t bytes;
};

static_assert(sizeof(struct delivery) + ITEM_ALIGNMENT <= ITEM_OVERHEAD_BYTES,
              "an item's overhead covers its delivery and its padding");
static_assert(STAGING_AREA_BYTES % STAGING_AREA_ALIGNMENT == 0,
              "rounding stays within a staging area");

static struct pending_launch *pending_at(struct launch_queue *queue, uint64_t number)
{
    return &queue->pending_launches[number % MAX_PENDING_LAUNCHES];
}

/* ---- Opening and closing */

static bool create_stream(struct gpu *gpu, cudaStream_t *stream)
{
    /* A blocking stream would wait for everything that PyTorch puts on the default one. */
    return gpu_expect(gpu, cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking),
                      "creating a stream");
}

static bool create_event(struct gpu *gpu, cudaEvent_t *event)
{
    return gpu_expect(gpu, cudaEventCreateWithFlags(event, cudaEventDisableTiming),
                      "creating an event");
}

static bool create_streams_and_events(struct launch_queue *queue)
{
    struct gpu *gpu = queue->gpu;
    if (!create_stream(gpu, &queue->up_stream))
        return false;
    if (!create_stream(gpu, &queue->down_stream))
        return false;
    if (!create_stream(gpu, &queue->own_stream))
        return false;
    if (!create_event(gpu, &queue->uploaded))
        return false;
    for (size_t i = 0; i < MAX_PENDING_LAUNCHES; i++)
        if (!create_event(gpu, &queue->pending_launches[i].done))
            return false;
    return true;
}

static bool open_ring(struct launch_queue *queue, struct staging_ring *ring, struct status *status)
{
    void *host;
    cudaError_t error = cudaHostAlloc(&host, STAGING_RING_BYTES, cudaHostAllocDefault);
    if (error != cudaSuccess)
        return fail(status, CODE_EXHAUSTED,
                    "cannot pin %s of host memory for cuda:%d: %s; free some, or raise the memory "
                    "limit",
                    text_bytes(STAGING_RING_BYTES).text, queue->gpu->ordinal,
                    cudaGetErrorString(error));
    ring->host = host;
    ring->device = memory_allocate(queue, STAGING_RING_BYTES, status);
    return ring->device != NULL;
}

bool queue_open(struct launch_queue *queue, struct gpu *gpu, struct status *status)
{
    queue->gpu = gpu;
    if (!create_streams_and_events(queue))
        return gpu_fail_broken(gpu, status);
    queue->stream = queue->own_stream;
    if (!open_ring(queue, &queue->up, status))
        return false;
    return open_ring(queue, &queue->down, status);
}

static void close_stream(cudaStream_t stream)
{
    if (!stream)
        return;
    cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
}

static void close_ring(struct staging_ring *ring)
{
    if (ring->device)
        cudaFree(ring->device);
    if (ring->host)
        cudaFreeHost(ring->host);
}

void queue_close(struct launch_queue *queue)
{
    queue_wait_idle(queue);
    close_stream(queue->up_stream);
    close_stream(queue->own_stream);
    close_stream(queue->down_stream);
    if (queue->uploaded)
        cudaEventDestroy(queue->uploaded);
    for (size_t i = 0; i < MAX_PENDING_LAUNCHES && queue->pending_launches[i].done; i++)
        cudaEventDestroy(queue->pending_launches[i].done);
    close_ring(&queue->up);
    close_ring(&queue->down);
}

void queue_switch(struct launch_queue *queue, cudaStream_t stream)
{
    /* This counts as a switch even if the handle is the same, since the stream may have been
     * destroyed and its handle reused. */
    queue->switched = true;
    queue->stream = stream;
}

/* ---- Building a launch */

/* Returns whether a staging area is free at the ring's head. An area is contiguous, so the head
 * skips the last bytes of the ring if they are too few. */
static bool find_staging_area(struct staging_ring *ring)
{
    if (ring->head % STAGING_RING_BYTES + STAGING_AREA_BYTES > STAGING_RING_BYTES)
        ring->head = round_up(ring->head, STAGING_RING_BYTES);
    return ring->head + STAGING_AREA_BYTES - ring->tail <= STAGING_RING_BYTES;
}

static bool begin_launch(struct launch_queue *queue)
{
    if (queue->launched - queue->completed == MAX_PENDING_LAUNCHES)
        queue_complete(queue, queue->completed + 1, true);
    if (gpu_is_broken(queue->gpu))
        return false;
    struct pending_launch *pending = pending_at(queue, queue->launched);
    *pending = (struct pending_launch){.done = pending->done, .sinks_begin = UINTPTR_MAX};
    return true;
}

bool queue_begin(struct launch_queue *queue)
{
    if (queue->completed == queue->launched)
        queue->up.head = queue->up.tail = queue->down.head = queue->down.tail = 0;
    while (!find_staging_area(&queue->up) || !find_staging_area(&queue->down)) {
        if (!queue_complete(queue, queue->completed + 1, true))
            return false;
    }
    return begin_launch(queue);
}

static void *take(struct staging_ring *ring, uint64_t bytes, void **host)
{
    uint64_t offset = ring->head % STAGING_RING_BYTES + ring->used;
    ring->used += round_up(bytes, ITEM_ALIGNMENT);
    *host = ring->host + offset;
    return ring->device + offset;
}

void *queue_reserve(struct launch_queue *queue, uint64_t bytes, void **host)
{
    return take(&queue->up, bytes, host);
}

void *queue_upload(struct launch_queue *queue, const void *from, uint64_t bytes)
{
    void *host;
    void *device = take(&queue->up, bytes, &host);
    memcpy(host, from, bytes);
    return device;
}

static void *add_delivery(struct launch_queue *queue, struct delivery delivery)
{
    struct pending_launch *pending = pending_at(queue, queue->launched);
    void *from;
    void *device = take(&queue->down, delivery.bytes, &from);
    delivery.from = from;
    delivery.next = pending->deliveries;
    void *kept;
    take(&queue->up, sizeof delivery, &kept);
    pending->deliveries = memcpy(kept, &delivery, sizeof delivery);
    return device;
}

void *queue_download(struct launch_queue *queue, void *to, uint64_t bytes)
{
    struct pending_launch *pending = pending_at(queue, queue->launched);
    if ((uintptr_t)to < pending->sinks_begin)
        pending->sinks_begin = (uintptr_t)to;
    if ((uintptr_t)to + bytes > pending->sinks_end)
        pending->sinks_end = (uintptr_t)to + bytes;
    return add_delivery(queue, (struct delivery){.kind = DELIVER_BYTES, .to = to, .bytes = bytes});
}

/* Zeroes a result that a kernel only adds to. */
static void *clear_result(struct launch_queue *queue, void *device, uint64_t bytes)
{
    gpu_expect(queue->gpu, cudaMemsetAsync(device, 0, bytes, queue->up_stream),
               "clearing a result");
    return device;
}

static void *add_zeroed_delivery(struct launch_queue *queue, struct delivery delivery)
{
    return clear_result(queue, add_delivery(queue, delivery), delivery.bytes);
}

uint64_t *queue_sums(struct launch_queue *queue, uint64_t *to, size_t count)
{
    uint64_t bytes = count * sizeof *to;
    return clear_result(queue, queue_download(queue, to, bytes), bytes);
}

bool *queue_flag(struct launch_queue *queue, bool *to)
{
    return add_zeroed_delivery(
        queue, (struct delivery){.kind = DELIVER_FLAG, .to = to, .bytes = sizeof *to});
}

struct norm *queue_norm(struct launch_queue *queue, struct norm *to, enum norm_kind kind)
{
    return add_zeroed_delivery(
        queue,
        (struct delivery){.kind = DELIVER_NORM, .norm_kind = kind, .to = to, .bytes = sizeof *to});
}

/* ---- Launching */

static bool record_event(struct launch_queue *queue, cudaEvent_t event, cudaStream_t stream)
{
    return gpu_expect(queue->gpu, cudaEventRecord(event, stream), "recording an event");
}

/* Makes a stream wait for an event as it was last recorded, so the event may be recorded again at
 * once. */
static bool stream_wait(struct launch_queue *queue, cudaStream_t stream, cudaEvent_t event)
{
    return gpu_expect(queue->gpu, cudaStreamWaitEvent(stream, event, cudaEventWaitDefault),
                      "ordering its streams");
}

static bool copy_to_gpu(struct launch_queue *queue)
{
    const struct staging_ring *ring = &queue->up;
    uint64_t offset = ring->head % STAGING_RING_BYTES;
    cudaError_t error = cudaMemcpyAsync(ring->device + offset, ring->host + offset, ring->used,
                                        cudaMemcpyHostToDevice, queue->up_stream);
    if (!gpu_expect(queue->gpu, error, "copying from the host"))
        return false;
    if (!record_event(queue, queue->uploaded, queue->up_stream))
        return false;
    return stream_wait(queue, queue->stream, queue->uploaded);
}

/* Keeps the launches in order across a switch of streams. */
static bool wait_for_earlier_launches(struct launch_queue *queue)
{
    bool on_other_stream = queue->switched && queue->completed < queue->launched;
    queue->switched = false;
    if (!on_other_stream)
        return true;
    return stream_wait(queue, queue->stream, pending_at(queue, queue->launched - 1)->done);
}

static bool run_kernel(struct launch_queue *queue, enum kernel kernel, uint32_t blocks,
                       struct kernel_launch *launch)
{
    cudaError_t error =
        cudaLaunchKernel(cuda_kernel_address(kernel), (dim3){blocks, 1, 1},
                         (dim3){BLOCK_THREADS, 1, 1}, (void *[]){launch}, 0, queue->stream);
    if (error == cudaErrorInvalidResourceHandle)
        return fail(&queue->gpu->failure, CODE_INVALID,
                    "the stream is not one of cuda:%d's; start again, with a stream of the GPU "
                    "that holds the tensors",
                    queue->gpu->ordinal);
    return gpu_expect(queue->gpu, error, "launching a kernel");
}

static bool copy_to_host(struct launch_queue *queue, cudaEvent_t done)
{
    const struct staging_ring *ring = &queue->down;
    uint64_t offset = ring->head % STAGING_RING_BYTES;
    if (!stream_wait(queue, queue->down_stream, done))
        return false;
    cudaError_t error = cudaMemcpyAsync(ring->host + offset, ring->device + offset, ring->used,
                                        cudaMemcpyDeviceToHost, queue->down_stream);
    if (!gpu_expect(queue->gpu, error, "copying to the host"))
        return false;
    return record_event(queue, done, queue->down_stream);
}

static uint64_t close_staging_area(struct staging_ring *ring)
{
    ring->head += round_up(ring->used, STAGING_AREA_ALIGNMENT);
    ring->used = 0;
    return ring->head;
}

static void end_launch(struct launch_queue *queue)
{
    struct pending_launch *pending = pending_at(queue, queue->launched++);
    bool recorded = record_event(queue, pending->done, queue->stream);
    if (recorded && pending->deliveries)
        recorded = copy_to_host(queue, pending->done);
    /* With no event to wait on later, this is the last chance to wait for the kernel. */
    if (!recorded)
        cudaStreamSynchronize(queue->stream);
    pending->up_end = close_staging_area(&queue->up);
    pending->down_end = close_staging_area(&queue->down);
}

void queue_launch(struct launch_queue *queue, enum kernel kernel, uint32_t blocks,
                  struct kernel_launch launch)
{
    if (gpu_is_broken(queue->gpu))
        return;
    if (!copy_to_gpu(queue))
        return;
    if (!wait_for_earlier_launches(queue))
        return;
    if (!run_kernel(queue, kernel, blocks, &launch))
        return;
    end_launch(queue);
}

void queue_fence(struct launch_queue *queue)
{
    if (!begin_launch(queue))
        return;
    if (!wait_for_earlier_launches(queue))
        return;
    end_launch(queue);
}

/* ---- Waiting */

static void deliver(const struct delivery *delivery)
{
    switch (delivery->kind) {
    case DELIVER_BYTES:
        memcpy(delivery->to, delivery->from, delivery->bytes);
        break;
    case DELIVER_FLAG:
        if (*(const bool *)delivery->from)
            *(bool *)delivery->to = true;
        break;
    case DELIVER_NORM:
        norm_merge(delivery->to, delivery->from, delivery->norm_kind);
        break;
    }
}

bool queue_complete(struct launch_queue *queue, uint64_t count, bool wait)
{
    while (queue->completed < count && !gpu_is_broken(queue->gpu)) {
        const struct pending_launch *pending = pending_at(queue, queue->completed);
        cudaError_t error =
            wait ? cudaEventSynchronize(pending->done) : cudaEventQuery(pending->done);
        if (error == cudaErrorNotReady || !gpu_expect(queue->gpu, error, "running a kernel"))
            break;
        for (const struct delivery *each = pending->deliveries; each; each = each->next)
            deliver(each);
        queue->up.tail = pending->up_end;
        queue->down.tail = pending->down_end;
        queue->completed++;
    }
    return queue->completed >= count;
}

void queue_complete_overlapping(struct launch_queue *queue, const void *host, uint64_t bytes)
{
    for (uint64_t number = queue->completed; number < queue->launched; number++) {
        const struct pending_launch *pending = pending_at(queue, number);
        if ((uintptr_t)host < pending->sinks_end && (uintptr_t)host + bytes > pending->sinks_begin)
            queue_complete(queue, number + 1, true);
    }
}

void queue_wait_idle(struct launch_queue *queue)
{
    for (uint64_t number = queue->completed; number < queue->launched; number++)
        gpu_expect(queue->gpu, cudaEventSynchronize(pending_at(queue, number)->done),
                   "running a kernel");
}

bool queue_zero(struct launch_queue *queue, void *memory, uint64_t bytes)
{
    const char *activity = "clearing new memory";
    if (!gpu_expect(queue->gpu, cudaMemsetAsync(memory, 0, bytes, queue->up_stream), activity))
        return false;
    return gpu_expect(queue->gpu, cudaStreamSynchronize(queue->up_stream), activity);
}
