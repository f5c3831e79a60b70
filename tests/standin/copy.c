/* Copies and fills. A pageable source is read at the call; all else happens in the stream's turn.
 */
#include <string.h>

#include "tests/standin/call.h"
#include "tests/standin/space.h"
#include "tests/standin/stream.h"

enum place {
    PAGEABLE,
    PINNED,
    ON_DEVICE,
    /* Across the edge of an allocation or a registration, which CUDA refuses. */
    ASTRIDE,
};

struct copy {
    struct work work;
    void *to;
    const void *from; /* NULL for a fill */
    int value;
    size_t bytes;
    enum place to_place;
    enum place from_place;
};

static enum place place_of(const void *start, size_t bytes)
{
    const struct range *range = space_find(start, bytes);
    if (!range)
        return start ? PAGEABLE : ASTRIDE;
    if (!range_holds(range, start, bytes) || !range->readers)
        return ASTRIDE;
    return range_on_device(range) ? ON_DEVICE : PINNED;
}

/* Unlike a kernel, a copy may use any GPU's memory. */
static void open_place(const void *start, size_t bytes, enum place place)
{
    if (place == PAGEABLE)
        return;
    if (place_of(start, bytes) != place)
        misuse("%zu bytes at %p were released with a copy still to come", bytes, start);
    space_open(space_find(start, bytes));
}

static bool run_copy(struct work *work)
{
    const struct copy *copy = (struct copy *)work;
    open_place(copy->to, copy->bytes, copy->to_place);
    open_place(copy->from, copy->bytes, copy->from_place);
    if (copy->from)
        memcpy(copy->to, copy->from, copy->bytes);
    else
        memset(copy->to, copy->value, copy->bytes);
    return true;
}

static struct point add(cudaStream_t stream, struct copy copy)
{
    bool staged = copy.from && copy.from_place == PAGEABLE;
    struct copy *kept = zeroed(sizeof *kept + (staged ? copy.bytes : 0));
    *kept = copy;
    kept->work.run = run_copy;
    if (staged)
        kept->from = memcpy(kept + 1, copy.from, copy.bytes);
    return stream_add(stream, &kept->work);
}

static void check_copy(const struct copy *copy, enum cudaMemcpyKind kind)
{
    static const enum cudaMemcpyKind kinds[2][2] = {
        {cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
        {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice},
    };
    enum cudaMemcpyKind real = kinds[copy->from_place == ON_DEVICE][copy->to_place == ON_DEVICE];
    if (kind != cudaMemcpyDefault && kind != real)
        misuse("a copy of kind %d was given pointers of kind %d", kind, real);
    uintptr_t distance = (uintptr_t)copy->to - (uintptr_t)copy->from;
    if (distance < copy->bytes || -distance < copy->bytes)
        misuse("a copy from %p to %p overlaps itself", copy->from, copy->to);
    counters.bytes_to_device += real == cudaMemcpyHostToDevice ? copy->bytes : 0;
    counters.bytes_to_host += real == cudaMemcpyDeviceToHost ? copy->bytes : 0;
    counters.pageable_copies += copy->from_place == PAGEABLE || copy->to_place == PAGEABLE;
}

static int add_copy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                    cudaStream_t stream, bool synchronous)
{
    if (!bytes)
        return cudaSuccess;
    struct copy copy = {.to = to,
                        .from = from,
                        .bytes = bytes,
                        .to_place = place_of(to, bytes),
                        .from_place = place_of(from, bytes)};
    if (copy.to_place == ASTRIDE || copy.from_place == ASTRIDE)
        return cudaErrorInvalidValue;
    check_copy(&copy, kind);
    struct point done = add(stream, copy);
    /* Even cudaMemcpy may return before device memory is written, unless its source is pinned. */
    bool waits = synchronous && (copy.to_place != ON_DEVICE || copy.from_place == PINNED);
    return waits ? point_wait(done) : cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorIllegalAddress,
                 add_copy(dst, src, count, kind, stream_of(stream), false));
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorIllegalAddress,
                 add_copy(dst, src, count, kind, stream_of(NULL), true));
}

static int add_fill(void *to, int value, size_t bytes, cudaStream_t stream)
{
    if (!bytes)
        return cudaSuccess;
    enum place place = place_of(to, bytes);
    if (place == PAGEABLE || place == ASTRIDE)
        return cudaErrorInvalidValue;
    add(stream, (struct copy){.to = to, .value = value, .bytes = bytes, .to_place = place});
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorIllegalAddress,
                 add_fill(devPtr, value, count, stream_of(stream)));
}
