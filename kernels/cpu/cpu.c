/* Shares each call's tasks among threads.
 *
 * The tasks' chunks are numbered as if laid end to end, and threads take runs of them from a
 * counter. So a long task is split and short ones are grouped, with no list to build. */
#include "kernels/cpu/cpu.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/limits.h"
#include "common/text.h"
#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/thread_pool.h"

enum {
    MAX_THREADS = 4096,
    SLICE_ELEMENTS_PER_THREAD = 2 << 20,
    /* Less traffic than this is over before a sleeping thread has woken. */
    LEAST_BYTES_PER_THREAD = 2 << 20,
    /* Less than this may still be in a cache when its reader comes. */
    LEAST_STREAMED_BYTES = 2 << 20,
    /* Enough that the threads finish together, however late one starts. */
    RUNS_PER_THREAD = 16,
};

struct cpu {
    struct device device;
    const struct isa *isa;
    uint32_t threads;
    struct thread_pool *pool;
    struct cpu_memory memory;
    pthread_mutex_t norm_lock;
};

enum pass {
    PASS_COMBINE,
    PASS_MEASURE,
    PASS_UPDATE,
};

/* On the caller's stack. Threads change only the counter and, under its lock, the norm. */
struct call {
    struct cpu *cpu;
    enum pass pass;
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

/* One thread's way through a call. It only moves forward, as the counter does. */
struct walk {
    const struct call *call;
    const struct task *task;
    uint64_t task_first_chunk;
    struct norm norm;
};

static uint64_t least(uint64_t left, uint64_t right)
{
    return left < right ? left : right;
}

static uint64_t chunks_in(const struct task *task)
{
    return (task->count + CHUNK_ELEMENTS - 1) / CHUNK_ELEMENTS;
}

static void run_span(struct walk *walk, const struct span *span)
{
    const struct call *call = walk->call;
    switch (call->pass) {
    case PASS_COMBINE:
        call->cpu->isa->combine(span);
        break;
    case PASS_MEASURE:
        call->cpu->isa->measure(span, call->norm_kind, &walk->norm);
        break;
    case PASS_UPDATE:
        call->cpu->isa->update(span, call->scale);
        break;
    }
}

static void run_chunks(struct walk *walk, uint64_t chunk, uint64_t end_chunk)
{
    while (chunk < end_chunk) {
        while (chunk >= walk->task_first_chunk + chunks_in(walk->task))
            walk->task_first_chunk += chunks_in(walk->task++);
        struct span span = {
            .task = walk->task,
            .begin = (chunk - walk->task_first_chunk) * CHUNK_ELEMENTS,
            .end = least((end_chunk - walk->task_first_chunk) * CHUNK_ELEMENTS, walk->task->count),
            .streaming = walk->call->streaming,
        };
        run_span(walk, &span);
        chunk = walk->task_first_chunk + chunks_in(walk->task);
    }
}

/* Runs on the caller's thread and on each helper. */
static void take_runs(void *context)
{
    struct call *call = context;
    struct walk walk = {.call = call, .task = call->tasks};
    struct float_mode previous = float_mode_enter();
    uint64_t chunk;
    while ((chunk = atomic_fetch_add(&call->next_chunk, call->run_chunks)) < call->chunk_count)
        run_chunks(&walk, chunk, least(chunk + call->run_chunks, call->chunk_count));
    float_mode_restore(previous);
    if (call->streaming)
        call->cpu->isa->fence();
    if (call->pass == PASS_MEASURE) {
        pthread_mutex_lock(&call->cpu->norm_lock);
        norm_merge(call->norm, &walk.norm, call->norm_kind);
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

static void run_call(struct device *device, struct call *call)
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
    uint64_t threads =
        least(call->cpu->threads, (read_bytes + written_bytes) / LEAST_BYTES_PER_THREAD);
    uint64_t runs = threads > 1 ? threads * RUNS_PER_THREAD : 1;
    call->run_chunks = call->chunk_count / runs + 1;
    thread_pool_run(call->cpu->pool, threads > 1 ? threads - 1 : 0, take_runs, call);
}

static void cpu_combine(struct device *device, const struct task *tasks, size_t count)
{
    struct call call = {.pass = PASS_COMBINE, .tasks = tasks, .task_count = count};
    run_call(device, &call);
}

static void cpu_measure(struct device *device, const struct task *tasks, size_t count,
                        enum norm_kind kind, struct norm *norm)
{
    struct call call = {
        .pass = PASS_MEASURE, .tasks = tasks, .task_count = count, .norm_kind = kind, .norm = norm};
    run_call(device, &call);
}

static void cpu_update(struct device *device, const struct task *tasks, size_t count, float scale)
{
    struct call call = {.pass = PASS_UPDATE, .tasks = tasks, .task_count = count, .scale = scale};
    run_call(device, &call);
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
    .release = cpu_release,
    .combine = cpu_combine,
    .measure = cpu_measure,
    .update = cpu_update,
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
    };
    text_format(cpu->device.description, sizeof cpu->device.description, "cpu (%s, %u thread%s)",
                cpu->isa->name, threads, threads == 1 ? "" : "s");
    return true;
}

struct device *cpu_open(uint32_t threads, struct status *status)
{
    struct cpu *cpu = malloc(sizeof *cpu);
    if (cpu ? cpu_start(cpu, threads, status) : fail_memory(status))
        return &cpu->device;
    free(cpu);
    return NULL;
}
