/* Copies and fills. A pageable source is read during the call, and everything else happens when the
 * stream reaches the work. */
#include <string.h>

#include "tests/standin/address_space.h"
#include "tests/standin/call.h"
#include "tests/standin/stream.h"

enum memory_kind {
    PAGEABLE,
    PINNED,
    ON_DEVICE,
    /* NULL, or across the edge of an allocation or a registration, which CUDA refuses. */
    INVALID_RANGE,
};

struct copy {
    struct work work;
    void *to;
    const void *from; /* NULL for a fill */
    int value;
    size_t bytes;
    enum memory_kind to_kind;
    enum memory_kind from_kind;
};

static enum memory_kind memory_kind_of(const void *start, size_t bytes)
{
    const struct range *range = space_find(start, bytes);
    if (!range)
        return start ? PAGEABLE : INVALID_RANGE;
    if (!range_contains(range, start, bytes) || !range->readers)
        return INVALID_RANGE;
    return range_on_device(range) ? ON_DEVICE : PINNED;
}

/* Unlike a kernel, a copy may use any GPU's memory. */
static void open_memory(const void *start, size_t bytes, enum memory_kind memory_kind)
{
    if (memory_kind == PAGEABLE)
        return;
    if (memory_kind_of(start, bytes) != memory_kind)
        misuse("%zu bytes at %p were released with a copy still to come", bytes, start);
    space_open(space_find(start, bytes), start, bytes);
}

static bool run_copy(struct work *work)
{
    const struct copy *copy = (struct copy *)work;
    open_memory(copy->to, copy->bytes, copy->to_kind);
    open_memory(copy->from, copy->bytes, copy->from_kind);
    if (copy->from)
        memcpy(copy->to, copy->from, copy->bytes);
    else
        memset(copy->to, copy->value, copy->bytes);
    return true;
}

static struct point add(cudaStream_t stream, struct copy copy)
{
    bool staged = copy.from && copy.from_kind == PAGEABLE;
    struct copy *kept = calloc_or_abort(sizeof *kept + (staged ? copy.bytes : 0));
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
    enum cudaMemcpyKind real = kinds[copy->from_kind == ON_DEVICE][copy->to_kind == ON_DEVICE];
    if (kind != cudaMemcpyDefault && kind != real)
        misuse("a copy of kind %d was given pointers of kind %d", kind, real);
    uintptr_t distance = (uintptr_t)copy->to - (uintptr_t)copy->from;
    if (distance < copy->bytes || -distance < copy->bytes)
        misuse("a copy from %p to %p overlaps itself", copy->from, copy->to);
    counters.bytes_to_device += real == cudaMemcpyHostToDevice ? copy->bytes : 0;
    counters.bytes_to_host += real == cudaMemcpyDeviceToHost ? copy->bytes : 0;
    counters.pageable_copies += copy->from_kind == PAGEABLE || copy->to_kind == PAGEABLE;
}

static int add_copy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                    cudaStream_t stream, bool synchronous)
{
    if (!bytes)
        return cudaSuccess;
    struct copy copy = {.to = to,
                        .from = from,
                        .bytes = bytes,
                        .to_kind = memory_kind_of(to, bytes),
                        .from_kind = memory_kind_of(from, bytes)};
    if (copy.to_kind == INVALID_RANGE || copy.from_kind == INVALID_RANGE)
        return cudaErrorInvalidValue;
    check_copy(&copy, kind);
    struct point done = add(stream, copy);
    /* Even cudaMemcpy may return before device memory is written, unless its source is pinned. */
    bool waits = synchronous && (copy.to_kind != ON_DEVICE || copy.from_kind == PINNED);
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
    enum memory_kind memory_kind = memory_kind_of(to, bytes);
    if (memory_kind == PAGEABLE || memory_kind == INVALID_RANGE)
        return cudaErrorInvalidValue;
    add(stream, (struct copy){.to = to, .value = value, .bytes = bytes, .to_kind = memory_kind});
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    RUNTIME_CALL(NEEDS_CONTEXT, cudaErrorIllegalAddress,
                 add_fill(devPtr, value, count, stream_of(stream)));
}
