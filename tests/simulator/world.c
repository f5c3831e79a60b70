#include "tests/simulator/world.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "tests/simulator/cast.h"
#include "tests/simulator/network.h"
#include "tests/simulator/schedule.h"

enum {
    START_MS = 1000000,
    /* Shorter than any wait that the cores give up by themselves, such as a lobby's. */
    TIMEOUT_MS = 25000,
    HASTY_TIMEOUT_MS = 1500,
    RECOVERY_MS = 30000,
    MAX_TURNS = 1000000,
};

struct world world;

void trace_line(const char *who, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("%6" PRIu64 " %-10s ", world.now_ms - START_MS, who);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void violate(const char *format, ...)
{
    if (*world.violation)
        return;
    va_list arguments;
    va_start(arguments, format);
    text_vformat(world.violation, sizeof world.violation, format, arguments);
    va_end(arguments);
    trace("VIOLATION", "%s", world.violation);
}

static void write_line(void *process, enum log_level level, const char *line)
{
    (void)level;
    trace_line(((struct process *)process)->name, "logs: %s", line);
}

struct log process_log(struct process *process)
{
    return (struct log){world.tracing ? write_line : NULL, process};
}

void world_add(struct process *process, const char *kind, size_t number)
{
    *stpcpy(process->name, kind) = (char)('0' + number);
    process->index = world.process_count;
    process->wake_ms = NEVER;
    world.processes[world.process_count++] = process;
}

/* A run with only a few kinds of fault goes deeper into those than a run with all. */
static uint32_t draw_fault_kinds(bool gentle)
{
    uint32_t kinds = (uint32_t)draw_word();
    if (!gentle && one_in(2))
        kinds &= (uint32_t)draw_word();
    kinds &= (1U << (gentle ? GENTLE_FAULTS : FAULTS)) - 1;
    return kinds | 1U << FAULT_BREAK;
}

static uint32_t draw_call_kinds(void)
{
    bool all = one_in(8);
    uint32_t kinds = 0;
    for (uint32_t kind = 0; kind < CALL_KINDS; kind++)
        kinds |= all || one_in(4) ? 1U << kind : 0;
    return kinds;
}

static void draw_setting(struct setting *setting)
{
    bool gentle = one_in(3);
    setting->shards = 1 + draw(SHARDS);
    setting->world_size = 1 + draw(RANKS);
    setting->min_trainers = one_in(3) ? 0 : 1 + draw(setting->world_size);
    setting->storage = !one_in(8);
    setting->save_every_steps = setting->storage ? draw(4) : 0;
    setting->hasty = !gentle && one_in(6);
    setting->timeout_ms = setting->hasty ? HASTY_TIMEOUT_MS : TIMEOUT_MS;
    setting->regions = one_in(16);
    setting->large = one_in(16);
    setting->narrow = one_in(3);
    setting->repeats = one_in(4);
    setting->momentum = !one_in(5);
    setting->latency_ms = 1U << draw(4);
    setting->variety = 4U << draw(3);
    setting->call_kinds = draw_call_kinds();
    setting->ends = one_in(3);
    setting->fault_kinds = draw_fault_kinds(gentle);
    setting->fault_count = 1 + draw(one_in(50) ? 40 : 6);
    if (gentle && !setting->storage)
        setting->fault_kinds &= ~(1U << FAULT_STOP | 1U << FAULT_STOP_ALL);
}

void world_begin(uint64_t seed, bool tracing)
{
    struct status status;
    struct device *device = world.device ? world.device : device_open("cpu", 1, &status);
    if (!device)
        abort();
    world = (struct world){.seed = seed,
                           .random = mix(seed),
                           .now_ms = START_MS,
                           .tracing = tracing,
                           .device = device};
    /* A bucket at a time, so that faults land in the middle of an update. */
    device->slice_elements = 1;
    draw_setting(&world.setting);
}

/* Moves the clock on to when something is due, and polls each process that is. */
static void turn(void)
{
    uint64_t due_ms = network_due_ms();
    for (size_t i = 0; i < world.process_count; i++)
        due_ms = earlier(due_ms,
                         later(world.processes[i]->wake_ms, world.processes[i]->frozen_until_ms));
    world.now_ms = later(world.now_ms, due_ms);
    network_advance();
    size_t index = draw((uint32_t)world.process_count);
    for (size_t i = 0; i < world.process_count; i++) {
        struct process *process = world.processes[index];
        index = index + 1 < world.process_count ? index + 1 : 0;
        if (later(process->wake_ms, process->frozen_until_ms) > world.now_ms)
            continue;
        process->wake_ms = NEVER;
        uint64_t next_ms = process->poll(process);
        process->wake_ms = earlier(process->wake_ms, next_ms);
        faults_turn();
    }
}

/* After the faults, every rank must get through more rounds, and then a reader must succeed. */
static void run_to_recovery(void)
{
    size_t goal = NO_STATE;
    uint64_t reads = NEVER;
    for (uint32_t turns = 0; !*world.violation; turns++) {
        require(turns < MAX_TURNS, "no progress: the cores keep busy and get nowhere");
        turn();
        if (world.now_ms < faults_calm_ms())
            continue;
        require(world.now_ms - faults_calm_ms() < RECOVERY_MS,
                "no progress: %d s after the last fault, the job is at step %" PRIu64,
                RECOVERY_MS / 1000, reference_state(reference_now())->step);
        if (goal == NO_STATE)
            goal = reference_round() + 2;
        if (reference_round() < goal || !trainers_have_reached(goal) || !callers_are_idle())
            continue;
        if (world.events[SEEN_READ] > reads)
            return;
        reads = world.events[SEEN_READ];
        callers_start(FAULT_READ);
    }
}

/* The ranks store their last edits and leave one by one, while connections break and shards are
 * restarted. Only a restarted lead may forget who has asked for the unanimous store. */
static void run_to_end(void)
{
    uint64_t began_ms = world.now_ms;
    uint64_t stores = world.events[SEEN_UNANIMOUS_STORE];
    uint32_t leads = servers_leads();
    world.last_step = reference_state(reference_now())->step + 1;
    faults_resume_gently();
    while (!*world.violation && !trainers_have_left()) {
        require(world.now_ms - began_ms < 2 * RECOVERY_MS,
                "no progress: the trainers never finish");
        turn();
    }
    require(world.events[SEEN_UNANIMOUS_STORE] > stores || servers_leads() != leads,
            "every rank asked for the same store on leaving, and it was not made");
    note(SEEN_ENDING);
}

bool world_run(void)
{
    const struct setting *setting = &world.setting;
    trace("world", "%u shards, %u trainers, min_trainers %u, %s storage, timeout %" PRIu64 " ms",
          setting->shards, setting->world_size, setting->min_trainers,
          setting->storage ? "a" : "no", setting->timeout_ms);
    reference_begin();
    network_begin();
    vault_begin();
    servers_begin();
    trainers_begin();
    callers_begin();
    faults_begin();
    run_to_recovery();
    if (setting->ends && !world.rough && !setting->hasty)
        run_to_end();
    if (!world.rough)
        note(SEEN_GENTLE_RUN);
    world.tracing = false;
    world.staging = true;
    callers_end();
    trainers_end();
    servers_end();
    vault_end();
    network_end();
    return !*world.violation;
}
