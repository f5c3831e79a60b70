#include "tests/simulator/simulation.h"

#include <inttypes.h>
#include <stdlib.h>

#include "tests/simulator/callers.h"
#include "tests/simulator/fake_storage.h"
#include "tests/simulator/faults.h"
#include "tests/simulator/network.h"
#include "tests/simulator/reference.h"
#include "tests/simulator/samples.h"
#include "tests/simulator/schedule.h"
#include "tests/simulator/servers.h"
#include "tests/simulator/trainers.h"

enum {
    /* This is shorter than any wait that the cores give up by themselves, such as the accept
     * queue's. */
    CALL_TIMEOUT_MS = 25000,
    SHORT_TIMEOUT_MS = 1500,
    RECOVERY_TIMEOUT_MS = 30000,
    MAX_PASSES = 1000000,
};

/* A run with only a few kinds of fault goes deeper into those than a run with all. */
static uint32_t draw_fault_kinds(bool benign)
{
    uint32_t kinds = (uint32_t)draw_word();
    if (!benign && one_in(2))
        kinds &= (uint32_t)draw_word();
    kinds &= (1U << (benign ? BENIGN_FAULTS : FAULTS)) - 1;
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

static void draw_data(struct scenario *scenario, bool benign)
{
    scenario->data_epochs = 1 + draw(MAX_DATA_EPOCHS);
    scenario->data_length = 1 + draw(MAX_SAMPLES / MAX_DATA_EPOCHS);
    scenario->shuffle = !one_in(4);
    if (benign || one_in(2))
        return;
    /* Samples are most at risk in a job that outlives its trainers, or goes back to a checkpoint.
     */
    scenario->world_size = 2 + draw(RANKS - 1);
    scenario->min_trainers = 1;
    scenario->fault_kinds |= 1U << FAULT_KILL_TRAINER | 1U << FAULT_KILL_SHARD;
    scenario->fault_count += 4;
    scenario->call_kinds |= one_in(2) ? 1U << CALLS_REDUCE : 0;
}

static void draw_scenario(struct scenario *scenario)
{
    bool benign = one_in(3);
    scenario->shards = 1 + draw(SHARDS);
    scenario->world_size = 1 + draw(RANKS);
    scenario->min_trainers = one_in(3) ? 0 : 1 + draw(scenario->world_size);
    scenario->storage = !one_in(8);
    scenario->save_every_steps = scenario->storage ? draw(4) : 0;
    scenario->short_timeout = !benign && one_in(6);
    scenario->timeout_ms = scenario->short_timeout ? SHORT_TIMEOUT_MS : CALL_TIMEOUT_MS;
    scenario->regions = one_in(16);
    scenario->large_model = one_in(16);
    scenario->narrow_links = one_in(3);
    scenario->replays_frames = one_in(4);
    scenario->momentum = !one_in(5);
    scenario->latency_ms = 1U << draw(4);
    scenario->unusual_odds = 4U << draw(3);
    scenario->call_kinds = draw_call_kinds();
    scenario->trainers_finish = one_in(3);
    scenario->fault_kinds = draw_fault_kinds(benign);
    scenario->fault_count = 1 + draw(one_in(50) ? 40 : 6);
    if (benign && !scenario->storage)
        scenario->fault_kinds &= ~(1U << FAULT_STOP | 1U << FAULT_STOP_ALL);
    scenario->whole_tensors = one_in(4) ? 1 + draw(TRAINED_TENSORS) : 0;
    scenario->optimizer_state = one_in(3);
    if (scenario->optimizer_state && one_in(2))
        scenario->trainer_tensors = (1 + draw(TRAINED_TENSORS)) & ~scenario->whole_tensors;
    scenario->slice_ms = scenario->whole_tensors && !scenario->short_timeout && one_in(4) ? 20 : 0;
    scenario->weighted = one_in(3);
    scenario->same_run = one_in(4) && !(scenario->fault_kinds >> FAULT_RESTORE & 1);
    if (one_in(4))
        draw_data(scenario, benign);
    scenario->difference_mode = (Wire__DifferenceMode)draw(3);
    scenario->damages_differences = one_in(3);
}

void simulation_begin(uint64_t seed, bool tracing)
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
    draw_scenario(&world.scenario);
}

/* Advances the clock to the next time at which something is due, and polls each process that is due
 * then, starting from a random one. */
static void poll_due_processes(void)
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
        faults_poll();
    }
}

/* Runs until the faults are over, every rank has got through two more rounds, all data epochs are
 * complete, and a reader has succeeded after that. */
static void run_to_recovery(void)
{
    size_t goal = NO_STATE;
    uint64_t reads = NEVER;
    for (uint32_t passes = 0; !*world.violation; passes++) {
        require(passes < MAX_PASSES, "no progress: the cores keep busy and get nowhere");
        poll_due_processes();
        if (world.now_ms < world_healed_ms())
            continue;
        require(world.now_ms - world_healed_ms() < RECOVERY_TIMEOUT_MS,
                "no progress: %d s after the last fault, the job is at step %" PRIu64,
                RECOVERY_TIMEOUT_MS / 1000, reference_state(reference_now())->step);
        if (goal == NO_STATE)
            goal = reference_round() + 2;
        if (reference_round() < goal || !trainers_have_reached(goal) || !callers_are_idle())
            continue;
        if (samples_complete_epochs(reference_state(reference_now())->samples) <
            world.scenario.data_epochs)
            continue;
        if (world.events[SEEN_READ] > reads)
            return;
        reads = world.events[SEEN_READ];
        callers_start(FAULT_READ);
    }
}

/* Runs the end of training. The ranks store their last edits and leave one by one, while
 * connections break and shards are restarted. Only a restarted lead may forget who has asked for
 * the unanimous store. */
static void run_to_end(void)
{
    uint64_t began_ms = world.now_ms;
    uint64_t stores = world.events[SEEN_UNANIMOUS_STORE];
    uint32_t lead_starts = servers_lead_starts();
    world.last_step = reference_state(reference_now())->step + 1;
    faults_resume_benign();
    if (one_in(2))
        trainers_reopen_after_leaving();
    while (!*world.violation && !trainers_have_left()) {
        require(world.now_ms - began_ms < 2 * RECOVERY_TIMEOUT_MS,
                "no progress: the trainers never finish");
        poll_due_processes();
    }
    require(world.events[SEEN_UNANIMOUS_STORE] > stores || servers_lead_starts() != lead_starts,
            "every rank asked for the same store on leaving, and it was not made");
    count_event(SEEN_ENDING);
}

bool simulation_run(void)
{
    const struct scenario *scenario = &world.scenario;
    trace("world", "%u shards, %u trainers, min_trainers %u, %s storage, timeout %" PRIu64 " ms",
          scenario->shards, scenario->world_size, scenario->min_trainers,
          scenario->storage ? "a" : "no", scenario->timeout_ms);
    /* The shards update a bucket, or a part of a whole tensor, in each poll. So faults land in the
     * middle of an update. */
    world.device->slice_elements = scenario->whole_tensors ? tensor_elements(0) : 1;
    reference_begin();
    network_begin();
    fake_storage_begin();
    servers_begin();
    trainers_begin();
    callers_begin();
    faults_begin();
    run_to_recovery();
    if (scenario->trainers_finish && !world.disrupted && !scenario->short_timeout)
        run_to_end();
    if (!world.disrupted)
        count_event(SEEN_BENIGN_RUN);
    world.tracing = false;
    world.in_harness = true;
    callers_end();
    trainers_end();
    servers_end();
    fake_storage_end();
    network_end();
    return !*world.violation;
}
