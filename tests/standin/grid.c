/* Each thread of a block is a fiber, which runs until it must wait for other threads. A warp goes
 * as far as it can before the next one starts, and successive launches run in opposite orders. So a
 * missing barrier shows, and so does a result that depends on order.
 *
 * Sanitizers cannot follow a change of stack, so this file is built without them. */
#include "tests/standin/grid.h"

#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "kernels/cpu/float_mode.h"
#include "tests/standin/address_space.h"
#include "tests/standin/settings.h"

enum {
    STACK_BYTES = 256 << 10,
    /* Keeps the tops of the stacks out of each other's cache sets. */
    STAGGER_BYTES = 192,
};

enum fiber_state {
    READY,
    AT_SHUFFLE,
    AT_BARRIER,
    EXITED,
};

/* The buffer of __builtin_setjmp(), which unlike swapcontext() makes no system call. */
struct jump_buffer {
    void *words[5];
};

struct fiber {
    struct jump_buffer resume_at;
    struct address_extent stack;
    uint3 thread;
    enum fiber_state state;
    unsigned mask;
    unsigned source;
    uint64_t given;
    uint64_t taken;
};

struct grid grid;
static struct fiber fibers[MAX_BLOCK_THREADS];
static struct fiber *running;
static struct jump_buffer scheduler;
static bool backwards;

/* Tells the compiler that anything may change during a call, though the body does not show it. */
#if __has_attribute(noipa)
#define OPAQUE __attribute__((noipa))
#else
#define OPAQUE __attribute__((noinline))
#endif

OPAQUE static void jump(struct jump_buffer *to)
{
    __builtin_longjmp(to->words, 1);
}

OPAQUE static void switch_to(struct jump_buffer *from, struct jump_buffer *to)
{
    if (!__builtin_setjmp(from->words))
        jump(to);
}

static void yield(enum fiber_state state)
{
    running->state = state;
    switch_to(&running->resume_at, &scheduler);
}

static void fiber_main(void)
{
    for (;;) {
        yield(EXITED);
        grid.kernel->call(grid.parameter);
    }
}

static void start_fiber(size_t number)
{
    static ucontext_t context;
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, page_bytes(), PROT_NONE) != 0)
        misuse("the host cannot spare a stack");
    running = &fibers[number];
    running->stack = (struct address_extent){(uintptr_t)stack, STACK_BYTES};
    getcontext(&context);
    context.uc_stack =
        (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES - number % 256 * STAGGER_BYTES};
    makecontext(&context, fiber_main, 0);
    if (!__builtin_setjmp(scheduler.words))
        setcontext(&context);
}

void grid_barrier(void)
{
    yield(AT_BARRIER);
}

uint64_t grid_shuffle(unsigned mask, uint64_t value, unsigned source)
{
    if (!(mask >> grid.lane & 1))
        misuse("kernel %s shuffled in lane %u, which its mask omits", grid.kernel->name, grid.lane);
    running->mask = mask;
    running->given = value;
    running->source = source;
    yield(AT_SHUFFLE);
    return running->taken;
}

static uint64_t in_order(uint64_t index, uint64_t count)
{
    return backwards ? count - 1 - index : index;
}

static uint3 coordinates(uint64_t number, uint3 size)
{
    return (uint3){(unsigned)(number % size.x), (unsigned)(number / size.x % size.y),
                   (unsigned)(number / size.x / size.y)};
}

/* Finishes the shuffle among the lanes in `mask`, if all that have not exited have reached it.
 * Returns whether it did. */
static bool finish_shuffle(struct fiber *warp, unsigned lanes, unsigned mask)
{
    unsigned present = 0;
    for (unsigned lane = 0; lane < lanes; lane++) {
        if (!(mask >> lane & 1) || warp[lane].state == EXITED)
            continue;
        if (warp[lane].state != AT_SHUFFLE || warp[lane].mask != mask)
            return false;
        present |= 1U << lane;
    }
    for (unsigned lane = 0; lane < lanes; lane++) {
        if (!(present >> lane & 1))
            continue;
        unsigned source = warp[lane].source;
        warp[lane].taken = present >> source & 1 ? warp[source].given : UINT64_MAX / 255 * GARBAGE;
        warp[lane].state = READY;
    }
    return true;
}

static void run_ready_lanes(struct fiber *warp, unsigned lanes)
{
    for (unsigned index = 0; index < lanes; index++) {
        grid.lane = (unsigned)in_order(index, lanes);
        running = &warp[grid.lane];
        if (running->state != READY)
            continue;
        grid.thread = running->thread;
        grid.stack = running->stack;
        switch_to(&scheduler, &running->resume_at);
    }
}

/* Runs a warp until each lane is at a barrier or has exited. */
static void run_warp(struct fiber *warp, unsigned lanes)
{
    for (bool waiting = true; waiting;) {
        run_ready_lanes(warp, lanes);
        bool moved = false;
        waiting = false;
        for (unsigned lane = 0; lane < lanes; lane++) {
            if (warp[lane].state == AT_SHUFFLE) {
                waiting = true;
                moved |= finish_shuffle(warp, lanes, warp[lane].mask);
            }
        }
        if (waiting && !moved)
            misuse("kernel %s shuffled with a lane that never came", grid.kernel->name);
    }
}

static bool wake(unsigned threads, enum fiber_state state)
{
    bool any = false;
    for (struct fiber *fiber = fibers; fiber < fibers + threads; fiber++) {
        if (fiber->state == state) {
            fiber->state = READY;
            any = true;
        }
    }
    return any;
}

static void run_block(unsigned threads)
{
    const struct grid_kernel *kernel = grid.kernel;
    if (kernel->shared_start)
        memset(kernel->shared_start, GARBAGE, (size_t)(kernel->shared_end - kernel->shared_start));
    unsigned warps = (threads + WARP_LANES - 1) / WARP_LANES;
    wake(threads, EXITED);
    do {
        for (unsigned index = 0; index < warps; index++) {
            unsigned first = (unsigned)in_order(index, warps) * WARP_LANES;
            run_warp(&fibers[first], threads - first < WARP_LANES ? threads - first : WARP_LANES);
        }
    } while (wake(threads, AT_BARRIER));
}

void grid_run(const struct grid_kernel *kernel, const void *parameter, dim3 blocks, dim3 threads)
{
    grid = (struct grid){.kernel = kernel,
                         .parameter = parameter,
                         .blocks = {blocks.x, blocks.y, blocks.z},
                         .threads = {threads.x, threads.y, threads.z}};
    unsigned thread_count = threads.x * threads.y * threads.z;
    for (unsigned number = 0; number < thread_count; number++) {
        if (!fibers[number].stack.bytes)
            start_fiber(number);
        fibers[number].thread = coordinates(number, grid.threads);
    }

    struct float_mode previous = float_mode_enter();
    uint64_t block_count = (uint64_t)blocks.x * blocks.y * blocks.z;
    for (uint64_t index = 0; index < block_count; index++) {
        grid.block = coordinates(in_order(index, block_count), grid.blocks);
        run_block(thread_count);
    }
    float_mode_restore(previous);
    backwards = !backwards;
}
