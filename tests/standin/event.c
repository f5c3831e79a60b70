/* Events, each of which names a point in a stream. */
#include <stdlib.h>
#include <sys/queue.h>

#include "tests/standin/address_space.h"
#include "tests/standin/call.h"
#include "tests/standin/context.h"
#include "tests/standin/stream.h"

struct CUevent_st {
    int gpu;
    struct point point;
    LIST_ENTRY(CUevent_st) link;
};

static LIST_HEAD(, CUevent_st) events;

static cudaEvent_t event_of(cudaEvent_t handle)
{
    cudaEvent_t event;
    LIST_FOREACH (event, &events, link)
        if (event == handle)
            return event;
    misuse("%p is not an event, or has been destroyed", (void *)handle);
}

static int create(cudaEvent_t *event, unsigned flags)
{
    if (!event || flags & ~(unsigned)(cudaEventBlockingSync | cudaEventDisableTiming))
        return cudaErrorInvalidValue;
    *event = calloc_or_abort(sizeof **event);
    (*event)->gpu = context_gpu();
    LIST_INSERT_HEAD(&events, *event, link);
    counters.events++;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorMemoryAllocation, create(event, flags));
}

static int destroy(cudaEvent_t event)
{
    LIST_REMOVE(event, link);
    free(event);
    counters.events--;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    RELEASING_CALL(destroy(event_of(event)));
}

static int record(cudaEvent_t event, cudaStream_t stream)
{
    if (event->gpu != stream_gpu(stream))
        return cudaErrorInvalidResourceHandle;
    /* A record is queued like any work, so even on an idle stream it is not done at once. */
    event->point = stream_add_wait(stream, (struct point){0});
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorLaunchFailure, record(event_of(event), stream_of(stream)));
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorIllegalAddress, point_query(event_of(event)->point));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorIllegalAddress, point_wait(event_of(event)->point));
}

static int await(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    if (flags != cudaEventWaitDefault)
        return cudaErrorInvalidValue;
    stream_add_wait(stream, event->point);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorLaunchFailure,
                 await(stream_of(stream), event_of(event), flags));
}
