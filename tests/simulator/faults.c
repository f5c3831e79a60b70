#include "tests/simulator/faults.h"

#include <inttypes.h>

#include "tests/simulator/callers.h"
#include "tests/simulator/checkpoints.h"
#include "tests/simulator/fake_storage.h"
#include "tests/simulator/network.h"
#include "tests/simulator/reference.h"
#include "tests/simulator/servers.h"
#include "tests/simulator/trainers.h"

static struct {
    size_t first_state;   /* no fault comes before the reference has reached this state */
    uint32_t polls_left;  /* until the next fault */
    size_t decisions;     /* the reference's count of decisions at the last poll */
    uint64_t reduces;     /* likewise, the count of reduces */
    bool aims_at_trainer; /* the next fault is to kill a trainer */
    bool healed;          /* the last fault has been injected, and its effects have ended */
} faults;

static uint32_t draw_gap(void)
{
    static const uint32_t gaps[] = {10, 30, 100, 250};
    return 1 + draw(gaps[draw(4)]);
}

/* Draws the time at which a freeze, a partition or an outage ends. Half of them are too short to
 * cost a lease. */
static uint64_t draw_healing_ms(void)
{
    uint32_t max_ms = 100;
    if (!one_in(2))
        max_ms = one_in(4) ? 4000 : 2000;
    uint64_t until_ms = world.now_ms + draw(max_ms);
    world.healed_ms = later(world.healed_ms, until_ms);
    return until_ms;
}

static bool freeze(struct process *process)
{
    process->frozen_until_ms = draw_healing_ms();
    trace(process->name, "is frozen for %" PRIu64 " ms", process->frozen_until_ms - world.now_ms);
    return true;
}

/* Cuts a trainer or a shard off from one shard, or from all. */
static bool partition(struct process *process, uint32_t shard)
{
    uint64_t until_ms = draw_healing_ms();
    bool all = one_in(2);
    for (uint32_t i = 0; i < world.scenario.shards; i++)
        if (all || i == shard)
            network_partition(process, server_process(i), until_ms);
    return true;
}

static bool stop_all(void)
{
    bool any = false;
    for (uint32_t i = 0; i < world.scenario.shards; i++)
        any |= server_stop(i);
    return any;
}

/* Injects a fault. Returns false if that is not possible just now. */
static bool inject(enum sim_event fault)
{
    const struct scenario *scenario = &world.scenario;
    uint32_t shard = draw(scenario->shards);
    uint32_t rank = draw(scenario->world_size);
    switch (fault) {
    case FAULT_BREAK:
        return network_break(one_in(4));
    case FAULT_LOSE_ANSWER:
        network_lose_answer();
        return true;
    case FAULT_STOP:
        return server_stop(shard);
    case FAULT_STOP_ALL:
        return stop_all();
    case FAULT_PARTITION:
        return partition(one_in(3) ? server_process(draw(scenario->shards)) : trainer_process(rank),
                         shard);
    case FAULT_FREEZE_TRAINER:
        return freeze(trainer_process(rank));
    case FAULT_FREEZE_SERVER:
        return freeze(server_process(shard));
    case FAULT_KILL_TRAINER:
        return trainers_kill(rank);
    case FAULT_INTERRUPT:
        return trainers_interrupt(rank);
    case FAULT_DUPLICATE_RANK:
        return trainers_duplicate(rank);
    case FAULT_RESIZE:
        trainers_resize();
        return true;
    case FAULT_KILL_SHARD:
        return shard > 0 && server_kill(shard);
    case FAULT_KILL_LEAD:
        return server_kill(0);
    case FAULT_STORAGE:
        fake_storage_fail_soon();
        return scenario->storage;
    case FAULT_OUTAGE:
        fake_storage_fail_until(draw_healing_ms());
        return scenario->storage;
    case FAULT_STALE_LEAD:
        return fake_storage_add_stale_lead();
    case FAULT_DAMAGE:
        return checkpoints_damage_newest();
    case FAULT_SAVE:
    case FAULT_RESTORE_CHECKPOINT:
        if (!scenario->storage || reference_now() == 0)
            return false;
        return callers_start(fault);
    default:
        return callers_start(fault);
    }
}

static enum sim_event draw_fault(void)
{
    if (faults.aims_at_trainer) {
        faults.aims_at_trainer = false;
        return FAULT_KILL_TRAINER;
    }
    enum sim_event fault;
    do
        fault = (enum sim_event)draw(FAULTS);
    while (!(world.scenario.fault_kinds >> fault & 1));
    return fault;
}

static bool is_disruptive(enum sim_event fault)
{
    bool stops = fault == FAULT_STOP || fault == FAULT_STOP_ALL;
    return (int)fault >= BENIGN_FAULTS || (stops && !world.scenario.storage);
}

void faults_begin(void)
{
    world.faults_left = world.scenario.fault_count;
    faults.polls_left = draw_gap();
    faults.first_state = draw(4);
    world.healed_ms = world.now_ms;
    world.fault_round = faults.decisions = faults.reduces = 0;
    faults.aims_at_trainer = false;
    faults.healed = false;
}

void faults_resume_benign(void)
{
    world.faults_left = 1 + draw(4);
    faults.polls_left = draw_gap();
    world.fault_round = reference_round();
    faults.healed = false;
    world.scenario.fault_kinds &=
        1U << FAULT_BREAK | 1U << FAULT_LOSE_ANSWER | 1U << FAULT_STOP | 1U << FAULT_STOP_ALL;
    if (!world.scenario.storage)
        world.scenario.fault_kinds = 1U << FAULT_BREAK;
}

void faults_poll(void)
{
    const struct scenario *scenario = &world.scenario;
    if (world.faults_left == 0) {
        if (!faults.healed && world.now_ms >= world.healed_ms) {
            faults.healed = true;
            world.fault_round = reference_round();
        }
        return;
    }
    if (reference_now() < faults.first_state)
        return;
    /* The moment after a decision is short, and the hardest to get right. */
    if (faults.decisions != reference_decisions() && one_in(4))
        faults.polls_left = 1 + draw(3);
    faults.decisions = reference_decisions();
    /* So is the time from a reduce to its step, when one trainer's samples are in the others'
     * means. */
    bool may_kill = scenario->fault_kinds >> FAULT_KILL_TRAINER & 1;
    if (faults.reduces != world.events[SEEN_REDUCE] && may_kill && one_in(2)) {
        faults.aims_at_trainer = true;
        faults.polls_left = 10 + draw(40);
    }
    faults.reduces = world.events[SEEN_REDUCE];
    enum sim_event fault;
    if (scenario->scripted_faults) {
        if (reference_rounds_since_fault() < 1 || !callers_are_idle())
            return;
        fault = scenario->scripted_faults[scenario->fault_count - world.faults_left];
    } else {
        faults.polls_left--;
        if (faults.polls_left > 0)
            return;
        fault = draw_fault();
    }
    faults.polls_left = draw_gap();
    if (!inject(fault))
        return;
    trace("fault", "%s", EVENT_NAMES[fault]);
    count_event(fault);
    world.disrupted |= is_disruptive(fault);
    world.faults_left--;
    world.fault_round = reference_round();
    world.healed_ms = later(world.healed_ms, world.now_ms);
}
