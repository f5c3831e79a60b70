/* The CPU device, which divides each call's tasks among threads.
 *
 * The tasks' chunks are numbered as if laid end to end, and threads take runs of them from a
 * counter. So a long task is split and short ones are grouped, with no list to build. The blocks of
 * a checksum's ranges, and the items of a whole-tensor update's stages, are divided in the same
 * way. */
#include "kernels/cpu/cpu.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/integers.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "kernels/checksum_block.h"
#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/products.h"
#include "kernels/cpu/thread_pool.h"

enum {
    MAX_THREADS = 4096,
    SLICE_ELEMENTS_PER_THREAD = 2 << 20,
    /* Moving fewer bytes than this takes less time than waking a thread. */
    LEAST_BYTES_PER_THREAD = 2 << 20,
    /* A smaller output may still be in a cache when it is read, so it is not streamed past them. */
    LEAST_STREAMED_BYTES = 2 << 20,
    /* This many runs let the threads finish together, however late one starts. */
    RUNS_PER_THREAD = 16,
};

struct cpu {
    struct device device;
    const struct isa *isa;
    uint32_t threads;
    struct thread_pool *pool;
    struct cpu_memory memory;
    pthread_mutex_t norm_lock;
    struct blas blas; /* zeroed until it is loaded */
};

enum cpu_pass {
    PASS_COMBINE,
    PASS_MEASURE,
    PASS_UPDATE,
};

/* One call of combine, measure or update. It lies on the caller's stack. Threads change only
 * `next_chunk` and, under `norm_lock`, the norm. */
struct cpu_call {
    struct cpu *cpu;
    enum cpu_pass pass;
    const struct task *tasks;
    size_t task_count;
    float scale;
    enum norm_kind norm_kind;
    struct norm *norm;

    bool streaming;
    uint64_t chunk_count;
    uint64_t run_chunks;
    _Atomic uint64_t next_chunk;
};

/* One thread's position in a call, and its part of the norm. The position only moves forward, as
 * `next_chunk` does. */
struct cpu_worker {
    const struct cpu_call *call;
    const struct task *task;
    uint64_t task_first_chunk;
    struct norm norm;
};

static uint64_t chunks_in(const struct task *task)
{
    return (task->count + CHUNK_ELEMENTS - 1) / CHUNK_ELEMENTS;
}

static void run_range(struct cpu_worker *worker, const struct task_range *range)
{
    const struct cpu_call *call = worker->call;
    switch (call->pass) {
    case PASS_COMBINE:
        call->cpu->isa->combine(range);
        break;
    case PASS_MEASURE:
        call->cpu->isa->measure(range, call->norm_kind, &worker->norm);
        break;
    case PASS_UPDATE:
        call->cpu->isa->update(range, call->scale);
        break;
    }
}

static void run_chunks(struct cpu_worker *worker, uint64_t chunk, uint64_t end_chunk)
{
    while (chunk < end_chunk) {
        while (chunk >= worker->task_first_chunk + chunks_in(worker->task))
            worker->task_first_chunk += chunks_in(worker->task++);
        struct task_range range = {
            .task = worker->task,
            .begin = (chunk - worker->task_first_chunk) * CHUNK_ELEMENTS,
            .end =
                least((end_chunk - worker->task_first_chunk) * CHUNK_ELEMENTS, worker->task->count),
            .streaming = worker->call->streaming,
        };
        run_range(worker, &range);
        chunk = worker->task_first_chunk + chunks_in(worker->task);
    }
}

/* Takes runs of chunks until none is left. The caller's thread and each helper run this. */
static void take_runs(void *context)
{
    struct cpu_call *call = context;
    struct cpu_worker worker = {.call = call, .task = call->tasks};
    struct float_mode previous = float_mode_enter();
    uint64_t chunk;
    while ((chunk = atomic_fetch_add(&call->next_chunk, call->run_chunks)) < call->chunk_count)
        run_chunks(&worker, chunk, least(chunk + call->run_chunks, call->chunk_count));
    float_mode_restore(previous);
    if (call->streaming)
        call->cpu->isa->fence();
    if (call->pass == PASS_MEASURE) {
        pthread_mutex_lock(&call->cpu->norm_lock);
        norm_merge(call->norm, &worker.norm, call->norm_kind);
        pthread_mutex_unlock(&call->cpu->norm_lock);
    }
}

static uint64_t bytes_per_element(const struct operand *operands, uint32_t count)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < count; i++)
        bytes += dtype_bytes(operands[i].dtype);
    return bytes;
}

/* Returns how many threads should share a call that reads and writes this many bytes. */
static uint64_t threads_for(const struct cpu *cpu, uint64_t bytes)
{
    uint64_t threads = least(cpu->threads, bytes / LEAST_BYTES_PER_THREAD);
    return threads > 1 ? threads : 1;
}

/* Returns how many of a call's chunks or blocks a thread takes at a time. */
static uint64_t run_length(uint64_t count, uint64_t threads)
{
    return count / (threads > 1 ? threads * RUNS_PER_THREAD : 1) + 1;
}

static void run_call(struct device *device, struct cpu_call *call)
{
    uint64_t read_bytes = 0;
    uint64_t written_bytes = 0;
    for (size_t i = 0; i < call->task_count; i++) {
        const struct task *task = &call->tasks[i];
        call->chunk_count += chunks_in(task);
        read_bytes += task->count * bytes_per_element(task->sources, task->source_count);
        if (call->pass == PASS_UPDATE)
            written_bytes += task->count * (1 + (uint64_t)__builtin_popcount(task->step->moments)) *
                             sizeof(float);
        if (call->pass != PASS_MEASURE)
            written_bytes += task->count * bytes_per_element(task->sinks, task->sink_count);
    }
    call->cpu = (struct cpu *)device;
    call->streaming = written_bytes >= LEAST_STREAMED_BYTES;
    uint64_t threads = threads_for(call->cpu, read_bytes + written_bytes);
    call->run_chunks = run_length(call->chunk_count, threads);
    thread_pool_run(call->cpu->pool, threads - 1, take_runs, call);
}

static void cpu_combine(struct device *device, const struct task *tasks, size_t count)
{
    struct cpu_call call = {.pass = PASS_COMBINE, .tasks = tasks, .task_count = count};
    run_call(device, &call);
}

static void cpu_measure(struct device *device, const struct task *tasks, size_t count,
                        enum norm_kind kind, struct norm *norm)
{
    struct cpu_call call = {
        .pass = PASS_MEASURE, .tasks = tasks, .task_count = count, .norm_kind = kind, .norm = norm};
    run_call(device, &call);
}

static void cpu_update(struct device *device, const struct task *tasks, size_t count, float scale)
{
    struct cpu_call call = {
        .pass = PASS_UPDATE, .tasks = tasks, .task_count = count, .scale = scale};
    run_call(device, &call);
}

/* One call of checksum. It lies on the caller's stack. Threads change only `next_block` and the
 * checksums, atomically. */
struct checksum_call {
    alignas(CACHE_LINE_BYTES) uint64_t keys[CHECKSUM_BLOCK_WORDS];
    const struct isa *isa;
    const struct byte_range *ranges;
    uint64_t *checksums;
    uint64_t block_count;
    uint64_t run_blocks;
    _Atomic uint64_t next_block;
};

static uint64_t blocks_in(struct byte_range range)
{
    return (range.bytes + CHECKSUM_BLOCK_BYTES - 1) / CHECKSUM_BLOCK_BYTES;
}

/* As take_runs(), for the blocks of a checksum. */
static void take_checksum_runs(void *context)
{
    struct checksum_call *call = context;
    size_t index = 0;
    uint64_t range_first = 0; /* the number of the first block of the range at `index` */
    uint64_t block;
    while ((block = atomic_fetch_add(&call->next_block, call->run_blocks)) < call->block_count) {
        uint64_t run_end = least(block + call->run_blocks, call->block_count);
        while (block < run_end) {
            while (block >= range_first + blocks_in(call->ranges[index]))
                range_first += blocks_in(call->ranges[index++]);
            struct byte_range range = call->ranges[index];
            uint64_t end = least(run_end, range_first + blocks_in(range));
            uint64_t part =
                call->isa->checksum(range, block - range_first, end - range_first, call->keys);
            __atomic_fetch_add(&call->checksums[index], part, __ATOMIC_RELAXED);
            block = end;
        }
    }
}

static void cpu_checksum(struct device *device, const struct byte_range *ranges, size_t count,
                         uint64_t *checksums)
{
    struct cpu *cpu = (struct cpu *)device;
    struct checksum_call call = {.isa = cpu->isa, .ranges = ranges, .checksums = checksums};
    for (size_t i = 0; i < CHECKSUM_BLOCK_WORDS; i++)
        call.keys[i] = checksum_key(i);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        checksums[i] = 0;
        bytes += ranges[i].bytes;
        call.block_count += blocks_in(ranges[i]);
    }
    uint64_t threads = threads_for(cpu, bytes);
    call.run_blocks = run_length(call.block_count, threads);
    thread_pool_run(cpu->pool, threads - 1, take_checksum_runs, &call);
}

/* One call of elementwise or reduce. It lies on the caller's stack, and threads change only
 * `next`. */
struct stage_call {
    const struct isa *isa;
    const struct elementwise *elementwise; /* one of these two is NULL */
    const struct reduction *reduction;
    uint64_t end;
    uint64_t run_items;
    _Atomic uint64_t next;
};

/* As take_runs(), for a stage's positions or sums. */
static void take_stage_runs(void *context)
{
    struct stage_call *call = context;
    struct float_mode previous = float_mode_enter();
    uint64_t begin;
    while ((begin = atomic_fetch_add(&call->next, call->run_items)) < call->end) {
        uint64_t end = least(begin + call->run_items, call->end);
        if (call->elementwise)
            call->isa->elementwise(call->elementwise, begin, end);
        else
            call->isa->reduce(call->reduction, begin, end);
    }
    float_mode_restore(previous);
}

static void run_stage(struct cpu *cpu, struct stage_call *call, uint64_t item_bytes)
{
    uint64_t items = call->end - call->next;
    uint64_t threads = threads_for(cpu, items * item_bytes);
    call->isa = cpu->isa;
    call->run_items = run_length(items, threads);
    thread_pool_run(cpu->pool, threads - 1, take_stage_runs, call);
}

static void cpu_elementwise(struct device *device, const struct elementwise *stage, uint64_t begin,
                            uint64_t end)
{
    /* Most such stages read two floats and write one. */
    struct stage_call call = {.elementwise = stage, .next = begin, .end = end};
    run_stage((struct cpu *)device, &call, 3 * sizeof(float));
}

static void cpu_reduce(struct device *device, const struct reduction *stage, uint64_t begin,
                       uint64_t end)
{
    struct stage_call call = {.reduction = stage, .next = begin, .end = end};
    run_stage((struct cpu *)device, &call, stage->length / stage->lanes * sizeof(float));
}

static bool cpu_ready_products(struct device *device, struct status *status)
{
    struct cpu *cpu = (struct cpu *)device;
    if (cpu->blas.sgemm)
        return true;
    return products_load(&cpu->blas, cpu->pool, status);
}

static bool cpu_multiply(struct device *device, const struct matrix_product *product,
                         uint64_t *position, uint64_t *queued_elements)
{
    struct cpu *cpu = (struct cpu *)device;
    return products_multiply(&cpu->blas, cpu->pool, product, position, queued_elements);
}

static uint64_t cpu_mark(struct device *device)
{
    (void)device;
    return 0;
}

static enum device_progress cpu_progress(struct device *device, uint64_t mark, bool wait,
                                         struct status *status)
{
    (void)device, (void)mark, (void)wait, (void)status;
    return DEVICE_REACHED;
}

static void *cpu_allocate(struct device *device, uint64_t bytes, struct status *status)
{
    return cpu_memory_allocate(&((struct cpu *)device)->memory, bytes, status);
}

static void *cpu_map(struct device *device, uint64_t bytes, struct status *status)
{
    return cpu_memory_map(&((struct cpu *)device)->memory, bytes, status);
}

static bool cpu_back(struct device *device, void *memory, uint64_t bytes, uint64_t *backed_bytes,
                     struct status *status)
{
    return cpu_memory_back(&((struct cpu *)device)->memory, memory, bytes, backed_bytes, status);
}

static void cpu_release(struct device *device, void *memory, uint64_t bytes)
{
    (void)device;
    cpu_memory_release(memory, bytes);
}

static void cpu_close(struct device *device)
{
    struct cpu *cpu = (struct cpu *)device;
    pthread_mutex_destroy(&cpu->norm_lock);
    thread_pool_close(cpu->pool);
    free(cpu);
}

static const struct device_ops cpu_ops = {
    .close = cpu_close,
    .allocate = cpu_allocate,
    .map = cpu_map,
    .back = cpu_back,
    .release = cpu_release,
    .combine = cpu_combine,
    .measure = cpu_measure,
    .update = cpu_update,
    .checksum = cpu_checksum,
    .elementwise = cpu_elementwise,
    .reduce = cpu_reduce,
    .ready_products = cpu_ready_products,
    .multiply = cpu_multiply,
    .mark = cpu_mark,
    .progress = cpu_progress,
};

static bool cpu_start(struct cpu *cpu, uint32_t threads, struct status *status)
{
    if (threads > MAX_THREADS)
        return fail(status, CODE_INVALID, "%u threads are too many; ask for at most %d", threads,
                    MAX_THREADS);
    cpu->isa = isa_choose(status);
    if (!cpu->isa)
        return false;
    cpu->pool = thread_pool_open(threads - 1, status);
    if (!cpu->pool)
        return false;
    cpu->threads = threads;
    cpu->memory = (struct cpu_memory){.root = HOST_ROOT, .pool = cpu->pool};
    pthread_mutex_init(&cpu->norm_lock, NULL);
    cpu->device = (struct device){
        .ops = &cpu_ops,
        .host_memory = true,
        .slice_elements = (uint64_t)threads * SLICE_ELEMENTS_PER_THREAD,
        .product_dtype = DTYPE_F32,
    };
    text_format(cpu->device.description, sizeof cpu->device.description, "cpu (%s, %u thread%s)",
                cpu->isa->name, threads, threads == 1 ? "" : "s");
    return true;
}

struct device *cpu_open(uint32_t threads, struct status *status)
{
    struct cpu *cpu = calloc(1, sizeof *cpu);
    if (!cpu) {
        status_set_memory(status);
        return NULL;
    }
    if (!cpu_start(cpu, threads, status)) {
        free(cpu);
        return NULL;
    }
    return &cpu->device;
}
