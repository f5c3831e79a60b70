/* Stream work that is the caller's own code: host functions, and the polls of standin.h. */
#include "tests/standin/address_space.h"
#include "tests/standin/call.h"
#include "tests/standin/context.h"
#include "tests/standin/stream.h"

struct callback {
    struct work work;
    cudaHostFn_t function;
    bool (*poll)(void *context);
    void *context;
};

static bool run_callback(struct work *work)
{
    struct callback *callback = (struct callback *)work;
    if (callback->poll)
        return callback->poll(callback->context);
    callback->function(callback->context);
    return true;
}

static int add_callback(cudaStream_t handle, struct callback callback)
{
    if (!callback.function && !callback.poll)
        return cudaErrorInvalidValue;
    struct callback *kept = calloc_or_abort(sizeof *kept);
    *kept = callback;
    kept->work.run = run_callback;
    stream_add(stream_of(handle), &kept->work);
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorLaunchFailure,
                 add_callback(stream, (struct callback){.function = fn, .context = userData}));
}

void standin_enqueue(void *stream, bool (*poll)(void *context), void *context)
{
    call_lock();
    if (context_gpu() == NO_GPU)
        context_set(0);
    add_callback(stream, (struct callback){.poll = poll, .context = context});
    call_unlock();
}

void *standin_reach(const void *device_pointer, size_t bytes)
{
    int gpu = stream_running_gpu();
    if (gpu == NO_GPU)
        misuse("standin_reach() was called outside a poll");
    if (bytes && !range_on_device(space_use("a poll", gpu, device_pointer, bytes, false)))
        misuse("a poll reached for %p, which is the host's memory", device_pointer);
    return (void *)device_pointer;
}
