#include "tests/simulator/trainers.h"
#include "tests/simulator/servers.h"

#include <string.h>

#include "common/wire/methods.h"
#include "tests/simulator/call_checks.h"
#include "tests/simulator/callers.h"
#include "tests/simulator/checkpoints.h"
#include "tests/simulator/network.h"
#include "tests/simulator/script.h"

enum {
    MAX_REDIAL_MS = 50,
    LEAVE_TIMEOUT_MS = 2000,
    MAX_OVERLAP_MS = 100,
    /* After this many quiet rounds trainers slow down, so that a long fault costs few steps. */
    FAST_ROUNDS = 2,
};

enum sim_activity {
    ABSENT,
    COMPUTING,
    CALLING,
    OVERLAPPING, /* its step has returned early, and goes on collecting quietly */
    QUERYING,
    LEAVING,
};

struct sim_trainer {
    struct process process;
    enum sim_activity activity;
    uint64_t until_ms; /* when it starts, finishes computing, or gives up on leaving cleanly */
    struct link *lease;
    uint64_t renew_ms;
    uint64_t redial_ms;
    uint64_t ready_call;         /* the call that its last Ready was for */
    struct round_id ready_round; /* and that Ready's round */
    bool has_reopened;           /* it has finished and joined again, only to leave once more */
    struct script script;
};

/* There is one more process than there are ranks. The spare stands by to duplicate a rank. */
static struct sim_trainer trainers[RANKS + 1];
static struct sim_trainer *by_rank[RANKS];
static struct sim_trainer *spare;

/* Whether the ranks open the job again once they have left, and the counts when that was decided.
 */
static struct {
    bool is_due;
    uint64_t unanimous_stores;
    uint32_t lead_starts;
} reopening;

/* ---- Observing what a trainer sends and is told */

static void on_frame_sent(struct process *process, const Wire__Frame *frame)
{
    struct sim_trainer *trainer = (struct sim_trainer *)process;
    struct intent *intent = &trainer->script.intent;
    if (frame->body_case == WIRE__FRAME__BODY_PUSH && trainer->activity == COMPUTING)
        count_event(SEEN_EARLY_PUSH);
    if (frame->body_case == WIRE__FRAME__BODY_ATTACH)
        trainer->script.attached = true;
    if (frame->body_case == WIRE__FRAME__BODY_COLLECTED)
        intent->standing = frame->collected->standing;
    if (frame->body_case != WIRE__FRAME__BODY_READY)
        return;
    if (frame->ready->goal == WIRE__GOAL__GOAL_SIT_OUT)
        intent->goal = WIRE__GOAL__GOAL_SIT_OUT;
    if (intent->call == trainer->ready_call && intent->goal == WIRE__GOAL__GOAL_STEP &&
        !round_id_equal(trainer->ready_round, frame_round_id(frame)))
        count_event(SEEN_PUSH_AGAIN);
    trainer->ready_call = intent->call;
    trainer->ready_round = frame_round_id(frame);
    script_check_standing(&trainer->script);
    intents_record(trainer->script.rank, trainer->ready_round, intent);
}

/* Returns whether the error with which the lead has ended a member's call says that it was
 * expelled. */
static bool is_expulsion(const char *message)
{
    static const char *const causes[] = {"its lease", "connection closed", " lost over",
                                         "a duplicate rank", "the same calls"};
    for (size_t i = 0; i < sizeof causes / sizeof *causes; i++)
        if (strstr(message, causes[i]))
            return true;
    return false;
}

static void on_control_ended(struct process *process, const struct status *status)
{
    if (status->code == CODE_OK)
        return;
    require(status->code != CODE_DATA_LOSS || !checkpoints_can_be_found(),
            "there is a whole checkpoint, yet %s is told: %s", process->name, status->message);
    if (world.short_of_memory || is_expulsion(status->message)) {
        ((struct sim_trainer *)process)->script.was_expelled = true;
        count_event(SEEN_EXPELLED);
    }
}

/* ---- The lease */

/* Does the work of the lease thread. Returns when that is next due. */
static uint64_t renew_lease(struct sim_trainer *trainer)
{
    Wire__RenewLease renewal = WIRE__RENEW_LEASE__INIT;
    uint64_t period_ms;
    if (!trainer_lease(trainer->script.core, &renewal.member, &period_ms))
        return NEVER;
    if (trainer->lease && trainer->lease->ended) {
        link_close(trainer->lease, NULL);
        trainer->lease = NULL;
        trainer->redial_ms = world.now_ms + 1 + draw(MAX_REDIAL_MS);
    }
    if (!trainer->lease && world.now_ms >= trainer->redial_ms) {
        trainer->lease = network_dial_when_ready(trainer, LEAD_ADDRESS, &METHOD_CONTROL);
        trainer->renew_ms = 0;
        if (trainer->lease)
            network_protect_while_new(trainer->lease);
    }
    if (!trainer->lease)
        return later(trainer->redial_ms, world.now_ms + 1);
    if (trainer->lease->backlog_bytes == 0 && world.now_ms >= trainer->renew_ms) {
        trainer->renew_ms = world.now_ms + period_ms;
        renewal.job = JOB;
        frame_send(trainer->lease, (struct round_id){0}, &renewal.base, NULL);
    }
    return trainer->renew_ms > world.now_ms ? trainer->renew_ms : world.now_ms + TICK_MS;
}

/* ---- Starting and ending */

/* Ends the trainer's process, and sets the time at which another starts. */
static void end(struct sim_trainer *trainer)
{
    struct script *script = &trainer->script;
    link_close(trainer->lease, NULL);
    trainer->lease = NULL;
    checked_query_end(&script->query);
    trainer_free(script->core);
    optimizer_spec_free(&script->spec);
    script->core = NULL;
    trainer->activity = ABSENT;
    trainer->until_ms = world.now_ms + draw(one_in(4) ? 2 * LEASE_MS : 100);
    trainer->process.frozen_until_ms = 0;
    process_wake(&trainer->process);
}

static bool kill_trainer(struct sim_trainer *trainer)
{
    if (trainer->activity == ABSENT)
        return false;
    trace(trainer->process.name, "is killed");
    network_break_all_of(&trainer->process);
    end(trainer);
    return true;
}

static void start(struct sim_trainer *trainer, uint32_t rank)
{
    struct script *script = &trainer->script;
    trace(trainer->process.name, "starts as rank %u", rank);
    memset(script, 0, offsetof(struct script, query));
    script->process = &trainer->process;
    script->rank = rank;
    script->resumes = !world.scenario.same_run &&
                      (world.disrupted || world.scenario.min_trainers || trainer->has_reopened);
    trainer->activity = CALLING;
    if (!script_join(script))
        end(trainer);
}

static uint64_t poll_absent(struct sim_trainer *trainer)
{
    for (uint32_t rank = 0; rank < world.scenario.world_size; rank++) {
        if (by_rank[rank] != trainer || trainer->has_reopened)
            continue;
        if (trainer->script.finished && !reopening.is_due)
            continue;
        if (trainer->script.finished) {
            trainer->has_reopened = true;
            trainer->until_ms = world.now_ms;
        }
        if (world.now_ms >= trainer->until_ms)
            start(trainer, rank);
        return trainer->until_ms;
    }
    return NEVER;
}

static void leave(struct sim_trainer *trainer)
{
    checked_query_end(&trainer->script.query);
    trainer_leave(trainer->script.core, NULL);
    trainer->activity = LEAVING;
    trainer->until_ms = world.now_ms + LEAVE_TIMEOUT_MS;
    process_wake(&trainer->process);
}

/* ---- Polling */

static void compute(struct sim_trainer *trainer)
{
    bool fast =
        reference_rounds_since_fault() < FAST_ROUNDS || script_is_mid_step(&trainer->script);
    /* A run with a sampler goes on until its data epochs are complete, which takes many steps. */
    fast |= world.scenario.data_length > 0 && world.now_ms >= world_healed_ms();
    uint32_t max_ms = fast ? 4 : 600;
    if (one_in(200))
        max_ms = 3 * LEASE_MS / 2;
    trainer->activity = COMPUTING;
    trainer->until_ms = world.now_ms + draw(max_ms);
    script_compute(&trainer->script);
}

/* Kills the trainers that are making a stray push. The other ranks cannot get past a trainer that
 * insists on a call of its own. */
static void kill_stray_pushers(const struct sim_trainer *victim)
{
    for (struct sim_trainer *trainer = trainers; trainer <= trainers + RANKS; trainer++)
        if (trainer != victim && trainer->script.is_stray_push)
            kill_trainer(trainer);
}

/* A rank that opens the job again must not get its weights before the other ranks have stored the
 * edit that all closed with. Only a restarted lead may forget that they are closing. */
static void check_reopened(const struct sim_trainer *trainer)
{
    if (servers_lead_starts() != reopening.lead_starts)
        return;
    const struct status *failure = trainer_failure(trainer->script.core);
    require(!failure, "%s cannot reopen the job: %s", trainer->process.name,
            failure ? failure->message : "");
    require(world.events[SEEN_UNANIMOUS_STORE] > reopening.unanimous_stores,
            "%s has reopened the job ahead of the last edit", trainer->process.name);
}

/* Polls a trainer that is in a call, and moves on if the call has returned. */
static bool poll_core(struct sim_trainer *trainer)
{
    struct script *script = &trainer->script;
    bool active = checked_query_poll(&script->query);
    active |= trainer_poll(script->core, world.now_ms);
    const struct status *failure = trainer_failure(script->core);
    if (trainer->activity == LEAVING) {
        if (trainer_is_gone(script->core) || world.now_ms >= trainer->until_ms)
            end(trainer);
    } else if (trainer->has_reopened) {
        if (!trainer_is_busy(script->core)) {
            check_reopened(trainer);
            leave(trainer);
        }
    } else if (failure) {
        check_error(&trainer->process, failure);
        if (failure->code == CODE_DATA_LOSS)
            callers_delete_job();
        if (failure->code == CODE_INVALID)
            kill_stray_pushers(trainer);
        leave(trainer);
    } else if (trainer->activity == QUERYING) {
        if (!script->query.core)
            compute(trainer);
    } else if (trainer_is_busy(script->core)) {
        check_wait(&trainer->process, script->began_ms);
        bool had_weights = script->forward_count > 0;
        script_forward(script);
        if (!had_weights && script->forward_count > 0 && one_in(4)) {
            count_event(SEEN_QUIET_COLLECTION);
            trainer->activity = OVERLAPPING;
            trainer->until_ms = world.now_ms + draw(MAX_OVERLAP_MS);
        }
    } else {
        script_finish_call(script);
        if (script_replaces(script) && script->was_declined)
            kill_stray_pushers(trainer);
        compute(trainer);
    }
    return active;
}

static uint64_t poll_trainer(struct process *process)
{
    struct sim_trainer *trainer = (struct sim_trainer *)process;
    if (trainer->activity == ABSENT)
        return poll_absent(trainer);
    bool active = false;
    if (trainer->activity == COMPUTING) {
        active = script_backward(&trainer->script);
        if (trainer_failure(trainer->script.core)) {
            trainer->activity = CALLING;
        } else if (world.now_ms >= trainer->until_ms) {
            script_call(&trainer->script);
            trainer->activity = trainer_is_busy(trainer->script.core) ? CALLING : QUERYING;
            if (trainer->script.finished)
                leave(trainer);
        }
    }
    if (trainer->activity == OVERLAPPING && world.now_ms >= trainer->until_ms) {
        trainer->activity = CALLING;
        trainer->script.began_ms = world.now_ms;
        trainer_renew_deadline(trainer->script.core, world.now_ms);
    }
    if (trainer->activity == OVERLAPPING)
        active |= trainer_poll_quietly(trainer->script.core, world.now_ms);
    else if (trainer->activity != COMPUTING)
        active |= poll_core(trainer);

    bool is_between_calls = trainer->activity == COMPUTING || trainer->activity == OVERLAPPING;
    uint64_t due_ms = is_between_calls ? trainer->until_ms : world.now_ms + TICK_MS;
    if (active)
        due_ms = world.now_ms + one_in(16);
    bool member = trainer->script.core && !trainer_failure(trainer->script.core);
    return member ? earlier(due_ms, renew_lease(trainer)) : due_ms;
}

/* ---- Faults */

bool trainers_kill(uint32_t rank)
{
    return kill_trainer(by_rank[rank]);
}

bool trainers_interrupt(uint32_t rank)
{
    struct sim_trainer *trainer = by_rank[rank];
    if (trainer->activity == ABSENT || trainer->activity == LEAVING)
        return false;
    trace(trainer->process.name, "is interrupted");
    leave(trainer);
    return true;
}

bool trainers_duplicate(uint32_t rank)
{
    struct sim_trainer *duplicate = spare;
    if (duplicate->activity != ABSENT || by_rank[rank]->activity == ABSENT)
        return false;
    spare = by_rank[rank];
    by_rank[rank] = duplicate;
    process_wake(&duplicate->process);
    return true;
}

void trainers_resize(void)
{
    struct scenario *scenario = &world.scenario;
    trainers_end();
    scenario->world_size = 1 + draw(RANKS);
    scenario->min_trainers = one_in(3) ? 0 : 1 + draw(scenario->world_size);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        process_wake(&by_rank[rank]->process);
}

struct process *trainer_process(uint32_t rank)
{
    return &by_rank[rank]->process;
}

bool trainers_have_reached(size_t round)
{
    for (uint32_t rank = 0; rank < world.scenario.world_size; rank++) {
        const struct script *script = &by_rank[rank]->script;
        if (!script->core || script->current_state == NO_STATE ||
            reference_transition(script->current_state)->round < round)
            return false;
    }
    return true;
}

bool trainers_have_left(void)
{
    for (uint32_t rank = 0; rank < world.scenario.world_size; rank++)
        if (by_rank[rank]->activity != ABSENT && !by_rank[rank]->has_reopened)
            return false;
    return true;
}

void trainers_reopen_after_leaving(void)
{
    reopening.is_due = true;
    reopening.unanimous_stores = world.events[SEEN_UNANIMOUS_STORE];
    reopening.lead_starts = servers_lead_starts();
}

void trainers_begin(void)
{
    reopening.is_due = false;
    for (size_t i = 0; i <= RANKS; i++) {
        struct sim_trainer *trainer = &trainers[i];
        memset(trainer, 0, offsetof(struct sim_trainer, script));
        trainer->script.finished = false;
        trainer->process = (struct process){.poll = poll_trainer,
                                            .on_frame_sent = on_frame_sent,
                                            .on_control_ended = on_control_ended};
        trainer->until_ms = world.now_ms + draw(10);
        world_add_process(&trainer->process, "trainer", i);
        process_wake(&trainer->process);
    }
    for (size_t rank = 0; rank < RANKS; rank++)
        by_rank[rank] = &trainers[rank];
    spare = &trainers[RANKS];
}

void trainers_end(void)
{
    for (size_t i = 0; i <= RANKS; i++)
        kill_trainer(&trainers[i]);
}
