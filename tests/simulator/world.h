/* One run of the simulator: the real cores of a cluster and its trainers, in one thread, on a fake
 * clock. Everything that happens follows from the seed. There is one world at a time.
 *
 *   world.c      draws the setting, runs the processes, and requires progress once faults stop
 *   network.c    carries links as gRPC does
 *   servers.c    runs a shard, and the lead, as server/server.c does
 *   trainers.c   a trainer's process, with its lease thread
 *   script.c     the calls that it makes, from schedule.c; returns.c checks what each returns
 *   callers.c    readers, and an operator who saves, restores and deletes
 *   vault.c      a checkpoint storage in memory
 *   faults.c     what goes wrong, and when
 *   reference.c  the serial model that all of them are checked against, which works from pledges.c
 *                with gradients.c; answers.c does the same for the answers that change no state */
#pragma once

#include "common/base/log.h"
#include "common/wire/frame.h"
#include "common/wire/methods.h"
#include "kernels/device.h"
#include "tests/simulator/events.h"

#define NEVER UINT64_MAX
#define JOB "job"
#define LEAD_ADDRESS "lead:1"

enum {
    SHARDS = 3,
    RANKS = 4,
    PROCESSES = 16,
    LEASE_MS = 1000,
    TICK_MS = 100,
};

struct process {
    char name[16];
    /* Returns when it is next due, if no link changes before then. */
    uint64_t (*poll)(struct process *process);
    /* These three may be NULL. The last two watch what its cores say, and to whom. */
    void (*accept)(struct process *process, struct link *link, const struct rpc_method *method);
    void (*sent)(struct process *process, const Wire__Frame *frame);
    void (*hung_up)(struct process *caller, const struct rpc_method *method,
                    const struct status *status);
    char address[16]; /* empty unless it is listening */
    size_t index;
    uint64_t wake_ms;
    uint64_t frozen_until_ms;
};

/* What a seed decides at the outset. */
struct setting {
    uint32_t shards;
    uint32_t world_size;
    uint32_t min_trainers;
    bool storage;
    uint64_t save_every_steps;
    uint64_t timeout_ms;
    bool hasty;   /* that timeout is shorter than some faults last */
    bool regions; /* some trainers share memory with some shards */
    bool large;   /* a share has several buckets */
    bool narrow;  /* a link has room for one payload */
    bool repeats; /* stale frames come again */
    bool momentum;
    uint32_t latency_ms;
    uint32_t variety;     /* one call in this many is of each unusual kind */
    uint32_t call_kinds;  /* as in schedule.h */
    bool ends;            /* the trainers finish and leave, if the run has not been rough */
    uint32_t fault_kinds; /* a bit for each event that is a fault */
    uint32_t fault_count;
    const enum event *course; /* if not NULL, the faults in order, one after each step */
};

struct world {
    uint64_t seed;
    uint64_t random;
    uint64_t now_ms;
    bool tracing;
    struct setting setting;
    struct device *device;
    struct process *processes[PROCESSES];
    size_t process_count;
    uint64_t last_step;   /* at which the trainers leave; 0 until they are to */
    bool rough;           /* something has happened that may cost a trainer an error */
    bool short_of_memory; /* an allocation has been failed */
    bool staging;         /* what is running stands for no code of the product's */
    char violation[1400]; /* the first; it ends the run */
    uint64_t events[EVENTS];
};

extern struct world world;

/* Draws `world.setting`, which the caller may change before it runs the world. */
void world_begin(uint64_t seed, bool tracing);

/* Returns whether every promise held. */
bool world_run(void);

void world_add(struct process *process, const char *kind, size_t number);

__attribute__((format(printf, 1, 2))) void violate(const char *format, ...);
__attribute__((format(printf, 2, 3))) void trace_line(const char *who, const char *format, ...);

#define require(condition, ...) ((condition) ? (void)0 : violate(__VA_ARGS__))
#define trace(...) (world.tracing ? trace_line(__VA_ARGS__) : (void)0)

/* Drops every line unless the run is traced. */
struct log process_log(struct process *process);

static inline void process_wake(struct process *process)
{
    process->wake_ms = world.now_ms;
}

static inline void note(enum event event)
{
    world.events[event]++;
}

/* The finaliser of splitmix64. */
static inline uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

static inline uint64_t draw_word(void)
{
    return mix(world.random += UINT64_C(0x9e3779b97f4a7c15));
}

/* From 0 to `bound` - 1. */
static inline uint32_t draw(uint32_t bound)
{
    return (uint32_t)((draw_word() >> 32) * bound >> 32);
}

static inline bool one_in(uint32_t odds)
{
    return draw(odds) == 0;
}

static inline uint64_t earlier(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t later(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}
