/* Chooses faults, and their moments. Those are counted in polls rather than in time, so that faults
 * land where most is going on, and often in the middle of the recovery from the last. */
#include <inttypes.h>

#include "tests/simulator/cast.h"
#include "tests/simulator/network.h"

static struct {
    uint32_t left;
    size_t first_state; /* the reference's, before which there is none */
    uint32_t turns;     /* until the next */
    uint64_t healed_ms; /* when the last freeze or partition ends */
    size_t round;       /* the reference's, at the last fault or at the calm */
    size_t seen;        /* the reference's count of decisions, at the last turn */
    bool calm;
} faults;

static uint32_t draw_gap(void)
{
    static const uint32_t gaps[] = {10, 30, 100, 250};
    return 1 + draw(gaps[draw(4)]);
}

/* Half are too short to cost a lease. */
static uint64_t draw_healing_ms(void)
{
    uint64_t until_ms = world.now_ms + draw(one_in(2) ? 100 : one_in(4) ? 4000 : 2000);
    faults.healed_ms = later(faults.healed_ms, until_ms);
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
    for (uint32_t i = 0; i < world.setting.shards; i++)
        if (all || i == shard)
            network_partition(process, server_process(i), until_ms);
    return true;
}

static bool stop_all(void)
{
    bool any = false;
    for (uint32_t i = 0; i < world.setting.shards; i++)
        any |= server_stop(i);
    return any;
}

/* Returns false if it cannot be made just now. */
static bool make(enum event fault)
{
    const struct setting *setting = &world.setting;
    uint32_t shard = draw(setting->shards);
    uint32_t rank = draw(setting->world_size);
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
        return partition(one_in(3) ? server_process(draw(setting->shards)) : trainer_process(rank),
                         shard);
    case FAULT_FREEZE_TRAINER:
        return freeze(trainer_process(rank));
    case FAULT_FREEZE_SERVER:
        return freeze(server_process(shard));
    case FAULT_KILL_TRAINER:
        return trainers_kill(rank);
    case FAULT_INTERRUPT:
        return trainers_interrupt(rank);
    case FAULT_USURP:
        return trainers_usurp(rank);
    case FAULT_RESIZE:
        trainers_resize();
        return true;
    case FAULT_KILL_SHARD:
        return shard > 0 && server_kill(shard);
    case FAULT_KILL_LEAD:
        return server_kill(0);
    case FAULT_STORAGE:
        vault_fail_soon();
        return setting->storage;
    case FAULT_OUTAGE:
        vault_fail_until(draw_healing_ms());
        return setting->storage;
    case FAULT_STALE_LEAD:
        return vault_add_stale_lead();
    case FAULT_DAMAGE:
        return vault_damage_newest();
    case FAULT_SAVE:
    case FAULT_RESTORE_CHECKPOINT:
        return setting->storage && reference_now() > 0 && callers_start(fault);
    default:
        return callers_start(fault);
    }
}

static enum event draw_fault(void)
{
    enum event fault;
    do
        fault = (enum event)draw(FAULTS);
    while (!(world.setting.fault_kinds >> fault & 1));
    return fault;
}

static bool is_rough(enum event fault)
{
    bool stops = fault == FAULT_STOP || fault == FAULT_STOP_ALL;
    return (int)fault >= GENTLE_FAULTS || (stops && !world.setting.storage);
}

void faults_begin(void)
{
    faults.left = world.setting.fault_count;
    faults.turns = draw_gap();
    faults.first_state = draw(4);
    faults.healed_ms = world.now_ms;
    faults.round = faults.seen = 0;
    faults.calm = false;
}

void faults_resume_gently(void)
{
    faults.left = 1 + draw(4);
    faults.turns = draw_gap();
    faults.round = reference_round();
    faults.calm = false;
    world.setting.fault_kinds &=
        1U << FAULT_BREAK | 1U << FAULT_LOSE_ANSWER | 1U << FAULT_STOP | 1U << FAULT_STOP_ALL;
    if (!world.setting.storage)
        world.setting.fault_kinds = 1U << FAULT_BREAK;
}

void faults_turn(void)
{
    const struct setting *setting = &world.setting;
    if (faults.left == 0) {
        if (!faults.calm && world.now_ms >= faults.healed_ms) {
            faults.calm = true;
            faults.round = reference_round();
        }
        return;
    }
    if (reference_now() < faults.first_state)
        return;
    /* The moment after a decision is short, and the hardest to get right. */
    if (faults.seen != reference_decisions() && one_in(4))
        faults.turns = 1 + draw(3);
    faults.seen = reference_decisions();
    if (setting->course ? faults_lull() < 1 || !callers_are_idle() : --faults.turns > 0)
        return;
    enum event fault =
        setting->course ? setting->course[setting->fault_count - faults.left] : draw_fault();
    faults.turns = draw_gap();
    if (!make(fault))
        return;
    trace("fault", "%s", EVENT_NAMES[fault]);
    note(fault);
    world.rough |= is_rough(fault);
    faults.left--;
    faults.round = reference_round();
    faults.healed_ms = later(faults.healed_ms, world.now_ms);
}

uint64_t faults_calm_ms(void)
{
    return faults.left > 0 ? NEVER : faults.healed_ms;
}

size_t faults_lull(void)
{
    return reference_round() - faults.round;
}

/* A shard that is told to stop waits only so long for the lead, for the other shards and for the
 * storage. That is longer than any one outage.  */
bool faults_may_lose_steps(void)
{
    const uint64_t *events = world.events;
    bool outage = events[FAULT_PARTITION] || events[FAULT_FREEZE_SERVER] ||
                  (events[FAULT_BREAK] && world.rough);
    bool unsaved =
        outage || events[FAULT_OUTAGE] > 1 || events[FAULT_DAMAGE] || events[FAULT_STALE_LEAD];
    return events[FAULT_KILL_SHARD] || events[FAULT_KILL_LEAD] ||
           events[FAULT_RESTORE_CHECKPOINT] || world.short_of_memory ||
           ((events[FAULT_STOP] || events[FAULT_STOP_ALL]) && unsaved);
}
