#include "kernels/cuda/queue.h"

#include <assert.h>
#include <string.h>

#include "common/base/text.h"
#include "kernels/cuda/memory.h"

enum {
    ITEM_ALIGNMENT = 16,
    /* Copies run fastest from the edges of the bus's packets. */
    WINDOW_ALIGNMENT = 256,
};

/* What to do with one result when its flight lands. It lies in the host's side of the up ring,
 * which the flight holds for just that long. */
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

static_assert(sizeof(struct delivery) + ITEM_ALIGNMENT <= ITEM_OVERHEAD_BYTES, "as promised");
static_assert(WINDOW_BYTES % WINDOW_ALIGNMENT == 0, "rounding stays within a window");

static uint64_t round_up(uint64_t bytes, uint64_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

static struct flight *flight_at(struct queue *queue, uint64_t number)
{
    return &queue->flights[number % MAX_FLIGHTS];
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

static bool open_ring(struct queue *queue, struct ring *ring, struct status *status)
{
    void *host;
    cudaError_t error = cudaHostAlloc(&host, RING_BYTES, cudaHostAllocDefault);
    if (error != cudaSuccess)
        return fail(status, CODE_EXHAUSTED,
                    "cannot pin %s of host memory for cuda:%d: %s; free some, or raise the memory "
                    "limit",
                    text_bytes(RING_BYTES).text, queue->gpu->ordinal, cudaGetErrorString(error));
    ring->host = host;
    ring->device = memory_allocate(queue, RING_BYTES, status);
    return ring->device != NULL;
}

bool queue_open(struct queue *queue, struct gpu *gpu, struct status *status)
{
    queue->gpu = gpu;
    bool created = create_stream(gpu, &queue->up_stream) &&
                   create_stream(gpu, &queue->down_stream) &&
                   create_stream(gpu, &queue->own_stream) && create_event(gpu, &queue->uploaded);
    for (size_t i = 0; created && i < MAX_FLIGHTS; i++)
        created = create_event(gpu, &queue->flights[i].done);
    if (!created)
        return gpu_fail_broken(gpu, status);
    queue->stream = queue->own_stream;
    return open_ring(queue, &queue->up, status) && open_ring(queue, &queue->down, status);
}

static void close_stream(cudaStream_t stream)
{
    if (!stream)
        return;
    cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
}

static void close_ring(struct ring *ring)
{
    if (ring->device)
        cudaFree(ring->device);
    if (ring->host)
        cudaFreeHost(ring->host);
}

void queue_close(struct queue *queue)
{
    queue_wait_idle(queue);
    close_stream(queue->up_stream);
    close_stream(queue->own_stream);
    close_stream(queue->down_stream);
    if (queue->uploaded)
        cudaEventDestroy(queue->uploaded);
    for (size_t i = 0; i < MAX_FLIGHTS && queue->flights[i].done; i++)
        cudaEventDestroy(queue->flights[i].done);
    close_ring(&queue->up);
    close_ring(&queue->down);
}

void queue_switch(struct queue *queue, cudaStream_t stream)
{
    /* Even if the handle is the same: it may have been destroyed and reused since. */
    queue->switched = true;
    queue->stream = stream;
}

/* ---- Building a launch */

/* A window is all in one piece, so the last bytes of a ring may go unused. */
static bool find_window(struct ring *ring)
{
    if (ring->head % RING_BYTES + WINDOW_BYTES > RING_BYTES)
        ring->head = round_up(ring->head, RING_BYTES);
    return ring->head + WINDOW_BYTES - ring->tail <= RING_BYTES;
}

static bool begin_flight(struct queue *queue)
{
    if (queue->launched - queue->landed == MAX_FLIGHTS)
        queue_land(queue, queue->landed + 1, true);
    if (gpu_is_broken(queue->gpu))
        return false;
    struct flight *flight = flight_at(queue, queue->launched);
    *flight = (struct flight){.done = flight->done, .sinks_begin = UINTPTR_MAX};
    return true;
}

bool queue_begin(struct queue *queue)
{
    if (queue->landed == queue->launched)
        queue->up.head = queue->up.tail = queue->down.head = queue->down.tail = 0;
    while (!find_window(&queue->up) || !find_window(&queue->down)) {
        if (!queue_land(queue, queue->landed + 1, true))
            return false;
    }
    return begin_flight(queue);
}

static void *take(struct ring *ring, uint64_t bytes, void **host)
{
    uint64_t offset = ring->head % RING_BYTES + ring->used;
    ring->used += round_up(bytes, ITEM_ALIGNMENT);
    *host = ring->host + offset;
    return ring->device + offset;
}

void *queue_reserve(struct queue *queue, uint64_t bytes, void **host)
{
    return take(&queue->up, bytes, host);
}

void *queue_upload(struct queue *queue, const void *from, uint64_t bytes)
{
    void *host;
    void *device = take(&queue->up, bytes, &host);
    memcpy(host, from, bytes);
    return device;
}

static void *add_delivery(struct queue *queue, struct delivery delivery)
{
    struct flight *flight = flight_at(queue, queue->launched);
    void *from;
    void *device = take(&queue->down, delivery.bytes, &from);
    delivery.from = from;
    delivery.next = flight->deliveries;
    void *kept;
    take(&queue->up, sizeof delivery, &kept);
    flight->deliveries = memcpy(kept, &delivery, sizeof delivery);
    return device;
}

void *queue_download(struct queue *queue, void *to, uint64_t bytes)
{
    struct flight *flight = flight_at(queue, queue->launched);
    if ((uintptr_t)to < flight->sinks_begin)
        flight->sinks_begin = (uintptr_t)to;
    if ((uintptr_t)to + bytes > flight->sinks_end)
        flight->sinks_end = (uintptr_t)to + bytes;
    return add_delivery(queue, (struct delivery){.kind = DELIVER_BYTES, .to = to, .bytes = bytes});
}

/* For results that a kernel only adds to. */
static void *clear_result(struct queue *queue, void *device, uint64_t bytes)
{
    gpu_expect(queue->gpu, cudaMemsetAsync(device, 0, bytes, queue->up_stream),
               "clearing a result");
    return device;
}

static void *add_zeroed_delivery(struct queue *queue, struct delivery delivery)
{
    return clear_result(queue, add_delivery(queue, delivery), delivery.bytes);
}

uint64_t *queue_sums(struct queue *queue, uint64_t *to, size_t count)
{
    uint64_t bytes = count * sizeof *to;
    return clear_result(queue, queue_download(queue, to, bytes), bytes);
}

bool *queue_flag(struct queue *queue, bool *to)
{
    return add_zeroed_delivery(
        queue, (struct delivery){.kind = DELIVER_FLAG, .to = to, .bytes = sizeof *to});
}

struct norm *queue_norm(struct queue *queue, struct norm *to, enum norm_kind kind)
{
    return add_zeroed_delivery(
        queue,
        (struct delivery){.kind = DELIVER_NORM, .norm_kind = kind, .to = to, .bytes = sizeof *to});
}

/* ---- Launching */

static bool record(struct queue *queue, cudaEvent_t event, cudaStream_t stream)
{
    return gpu_expect(queue->gpu, cudaEventRecord(event, stream), "recording an event");
}

/* This waits for the event as last recorded, so it may be recorded again at once. */
static bool follow(struct queue *queue, cudaStream_t stream, cudaEvent_t event)
{
    return gpu_expect(queue->gpu, cudaStreamWaitEvent(stream, event, cudaEventWaitDefault),
                      "ordering its streams");
}

static bool send_up(struct queue *queue)
{
    const struct ring *ring = &queue->up;
    uint64_t offset = ring->head % RING_BYTES;
    cudaError_t error = cudaMemcpyAsync(ring->device + offset, ring->host + offset, ring->used,
                                        cudaMemcpyHostToDevice, queue->up_stream);
    return gpu_expect(queue->gpu, error, "copying from the host") &&
           record(queue, queue->uploaded, queue->up_stream) &&
           follow(queue, queue->stream, queue->uploaded);
}

static bool follow_earlier_flights(struct queue *queue)
{
    bool apart = queue->switched && queue->landed < queue->launched;
    queue->switched = false;
    return !apart || follow(queue, queue->stream, flight_at(queue, queue->launched - 1)->done);
}

static bool run_kernel(struct queue *queue, enum kernel kernel, uint32_t blocks,
                       struct launch *launch)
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

static bool bring_down(struct queue *queue, cudaEvent_t done)
{
    const struct ring *ring = &queue->down;
    uint64_t offset = ring->head % RING_BYTES;
    if (!follow(queue, queue->down_stream, done))
        return false;
    cudaError_t error = cudaMemcpyAsync(ring->host + offset, ring->device + offset, ring->used,
                                        cudaMemcpyDeviceToHost, queue->down_stream);
    return gpu_expect(queue->gpu, error, "copying to the host") &&
           record(queue, done, queue->down_stream);
}

static uint64_t close_window(struct ring *ring)
{
    ring->head += round_up(ring->used, WINDOW_ALIGNMENT);
    ring->used = 0;
    return ring->head;
}

static void end_flight(struct queue *queue)
{
    struct flight *flight = flight_at(queue, queue->launched++);
    bool watched = record(queue, flight->done, queue->stream) &&
                   (!flight->deliveries || bring_down(queue, flight->done));
    /* With no event to wait on later, this is the last chance to see the kernel out. */
    if (!watched)
        cudaStreamSynchronize(queue->stream);
    flight->up_end = close_window(&queue->up);
    flight->down_end = close_window(&queue->down);
}

void queue_launch(struct queue *queue, enum kernel kernel, uint32_t blocks, struct launch launch)
{
    if (!gpu_is_broken(queue->gpu) && send_up(queue) && follow_earlier_flights(queue) &&
        run_kernel(queue, kernel, blocks, &launch))
        end_flight(queue);
}

void queue_fence(struct queue *queue)
{
    if (begin_flight(queue) && follow_earlier_flights(queue))
        end_flight(queue);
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

bool queue_land(struct queue *queue, uint64_t count, bool wait)
{
    while (queue->landed < count && !gpu_is_broken(queue->gpu)) {
        const struct flight *flight = flight_at(queue, queue->landed);
        cudaError_t error =
            wait ? cudaEventSynchronize(flight->done) : cudaEventQuery(flight->done);
        if (error == cudaErrorNotReady || !gpu_expect(queue->gpu, error, "running a kernel"))
            break;
        for (const struct delivery *each = flight->deliveries; each; each = each->next)
            deliver(each);
        queue->up.tail = flight->up_end;
        queue->down.tail = flight->down_end;
        queue->landed++;
    }
    return queue->landed >= count;
}

void queue_land_over(struct queue *queue, const void *host, uint64_t bytes)
{
    for (uint64_t number = queue->landed; number < queue->launched; number++) {
        const struct flight *flight = flight_at(queue, number);
        if ((uintptr_t)host < flight->sinks_end && (uintptr_t)host + bytes > flight->sinks_begin)
            queue_land(queue, number + 1, true);
    }
}

void queue_wait_idle(struct queue *queue)
{
    for (uint64_t number = queue->landed; number < queue->launched; number++)
        gpu_expect(queue->gpu, cudaEventSynchronize(flight_at(queue, number)->done),
                   "running a kernel");
}

bool queue_zero(struct queue *queue, void *memory, uint64_t bytes)
{
    const char *doing = "clearing new memory";
    return gpu_expect(queue->gpu, cudaMemsetAsync(memory, 0, bytes, queue->up_stream), doing) &&
           gpu_expect(queue->gpu, cudaStreamSynchronize(queue->up_stream), doing);
}
