/* The simulator's lowest layer: the fake clock, the random source, the table of processes, the
 * trace and the record of a violation. Everything that happens in a run follows from its seed.
 * There is one world at a time, and all of it runs on one thread. simulation.h has a map of the
 * files. */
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
    /* These three are the most that a run may have. */
    SHARDS = 3,
    RANKS = 4,
    PROCESSES = 16,

    START_MS = 1000000,
    LEASE_MS = 1000,
    TICK_MS = 100, /* between the polls of an idle core */
};

/* A simulated process: a server, a trainer, a caller or the storage. */
struct process {
    char name[16];
    /* Returns when the process is next due, if none of its links changes before then. */
    uint64_t (*poll)(struct process *process);

    /* The lower layers reach the process only through these callbacks, which may be NULL. */
    void (*accept)(struct process *process, struct link *link, const struct rpc_method *method);
    void (*on_frame_sent)(struct process *process, const Wire__Frame *frame);
    /* The process has ended a call that `caller` made to it. */
    void (*on_call_ended)(struct process *caller, const struct rpc_method *method,
                          const struct status *status);
    /* The lead has ended a Control call that the process made. */
    void (*on_control_ended)(struct process *process, const struct status *status);

    char address[16]; /* empty unless it is listening */
    size_t index;     /* in world.processes */
    uint64_t wake_ms;
    uint64_t frozen_until_ms;
};

/* What a seed decides at the outset. */
struct scenario {
    uint32_t shards;
    uint32_t world_size;
    uint32_t min_trainers;
    bool storage;
    uint64_t save_every_steps;
    uint64_t timeout_ms;
    bool short_timeout;       /* `timeout_ms` is shorter than some faults last */
    bool regions;             /* some trainers share memory with some shards */
    bool large_model;         /* each shard has several buckets */
    bool narrow_links;        /* a link has room for one payload */
    bool replays_frames;      /* frames of past rounds are delivered again */
    bool damages_differences; /* a bit of some differences is flipped on the way */
    Wire__DifferenceMode difference_mode;
    bool momentum;            /* of SGD */
    unsigned whole_tensors;   /* a bit for each trained tensor that Muon steps, and not SGD */
    unsigned trainer_tensors; /* a bit for each other one that the trainers step */
    bool optimizer_state;     /* steps and loads bring one */
    bool weighted;            /* most steps give their gradients weights */
    uint32_t data_length;     /* how many samples there are; 0 if the trainers use no sampler */
    uint32_t data_epochs;     /* the trainers' later steps take no samples */
    bool shuffle;
    bool same_run;     /* restarted trainers resume by the id of their run alone */
    uint32_t slice_ms; /* how long a shard takes over each slice of an update */
    uint32_t latency_ms;
    uint32_t unusual_odds; /* one call in this many is of each unusual kind */
    uint32_t call_kinds;   /* a bit for each `enum call_kind` */
    bool trainers_finish;  /* the trainers finish and leave, unless the run has been disrupted */
    uint32_t fault_kinds;  /* a bit for each FAULT_* event */
    uint32_t fault_count;
    const enum sim_event *scripted_faults; /* if not NULL, the faults in order, one for each step */
};

struct world {
    uint64_t seed;
    uint64_t random;
    uint64_t now_ms;
    bool tracing;
    struct scenario scenario;
    struct device *device;
    struct process *processes[PROCESSES];
    size_t process_count;
    uint64_t last_step; /* the step at which the trainers leave; 0 until that is decided */

    /* faults.c writes these three. */
    uint32_t faults_left;
    uint64_t healed_ms; /* when the last freeze, partition or outage so far ends */
    size_t fault_round; /* the reference's round at the last fault, or when all had healed */

    bool disrupted;       /* something has happened that may cost a trainer an error */
    bool short_of_memory; /* an allocation has been failed */
    bool in_harness;      /* the running code stands for none of the product's, so gets no faults */
    char violation[1400]; /* the first one, which ends the run */
    uint64_t events[EVENTS];
};

extern struct world world;

/* ---- Processes */

/* Adds a process, which the caller owns, and names it by its kind and its number. */
void world_add_process(struct process *process, const char *kind, size_t number);

/* Returns a log that writes to the trace, or that drops every line if the run is not traced. */
struct log process_log(struct process *process);

static inline void process_wake(struct process *process)
{
    process->wake_ms = world.now_ms;
}

/* ---- Violations, the trace and events */

__attribute__((format(printf, 1, 2))) void report_violation(const char *format, ...);
__attribute__((format(printf, 2, 3))) void trace_line(const char *who, const char *format, ...);

#define require(condition, ...) ((condition) ? (void)0 : report_violation(__VA_ARGS__))
#define trace(...) (world.tracing ? trace_line(__VA_ARGS__) : (void)0)

static inline void count_event(enum sim_event event)
{
    world.events[event]++;
}

/* ---- The random source */

/* Scrambles a word, with the finaliser of splitmix64. */
static inline uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

static inline uint64_t draw_word(void)
{
    world.random += UINT64_C(0x9e3779b97f4a7c15);
    return mix(world.random);
}

/* Returns a number from 0 to `bound` - 1. */
static inline uint32_t draw(uint32_t bound)
{
    return (uint32_t)((draw_word() >> 32) * bound >> 32);
}

static inline bool one_in(uint32_t odds)
{
    return draw(odds) == 0;
}

/* ---- Time */

/* Returns when the effects of all the run's faults end, or NEVER while faults are still to come. */
static inline uint64_t world_healed_ms(void)
{
    return world.faults_left > 0 ? NEVER : world.healed_ms;
}

static inline uint64_t earlier(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t later(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}
