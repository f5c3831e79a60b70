/* A trainer's process, as in client/driver.c: its core is polled during a call, and quietly between
 * calls, while a lease is renewed beside it as client/lease.c does. A supervisor starts another
 * when it ends. */
#include <string.h>

#include "common/wire/methods.h"
#include "tests/simulator/network.h"
#include "tests/simulator/script.h"

enum {
    WATCH_MS = 50,
    FAREWELL_MS = 2000,
    MAX_OVERLAP_MS = 100,
    /* After this many quiet rounds trainers slow down, so that a long fault costs few steps. */
    BRISK_ROUNDS = 2,
};

enum activity {
    ABSENT,
    COMPUTING,
    CALLING,
    OVERLAPPING, /* its step has returned early, and goes on collecting quietly */
    QUERYING,
    LEAVING,
};

struct pupil {
    struct process process;
    enum activity activity;
    uint64_t until_ms; /* when it starts, has computed, or leaves regardless */
    struct link *lease;
    uint64_t beat_ms;
    uint64_t redial_ms;
    uint64_t pledged_call;
    struct round_id pledged;
    struct script script;
};

/* The last has no rank of its own, and stands by to be the duplicate of another. */
static struct pupil pupils[RANKS + 1];
static struct pupil *holders[RANKS];
static struct pupil *spare;

/* ---- Watching */

static void watch_frame(struct process *process, const Wire__Frame *frame)
{
    struct pupil *pupil = (struct pupil *)process;
    struct pledge *pledge = &pupil->script.pledge;
    if (frame->body_case == WIRE__FRAME__BODY_PUSH && pupil->activity == COMPUTING)
        note(SEEN_EARLY_PUSH);
    if (frame->body_case == WIRE__FRAME__BODY_ATTACH)
        pupil->script.attached = true;
    if (frame->body_case == WIRE__FRAME__BODY_COLLECTED)
        pledge->standing = frame->collected->standing;
    if (frame->body_case != WIRE__FRAME__BODY_READY)
        return;
    if (frame->ready->goal == WIRE__GOAL__GOAL_SIT_OUT)
        pledge->goal = WIRE__GOAL__GOAL_SIT_OUT;
    if (pledge->call == pupil->pledged_call && pledge->goal == WIRE__GOAL__GOAL_STEP &&
        !round_id_equal(pupil->pledged, frame_round_id(frame)))
        note(SEEN_PUSH_AGAIN);
    pupil->pledged_call = pledge->call;
    pupil->pledged = frame_round_id(frame);
    returns_check_standing(&pupil->script);
    pledges_on(pupil->script.rank, pupil->pledged, pledge);
}

void trainers_on_hang_up(struct process *process, const struct status *status)
{
    if (process->sent != watch_frame || status->code == CODE_OK)
        return;
    require(status->code != CODE_DATA_LOSS || !vault_newest(),
            "there is a whole checkpoint, yet %s is told: %s", process->name, status->message);
    if (strstr(status->message, "its lease") || strstr(status->message, "connection closed") ||
        world.short_of_memory || strstr(status->message, " lost over") ||
        strstr(status->message, "a duplicate rank") || strstr(status->message, "the same calls")) {
        ((struct pupil *)process)->script.put_out = true;
        note(SEEN_PUT_OUT);
    }
}

/* ---- The lease. Returns when it is next due. */

static uint64_t renew_lease(struct pupil *pupil)
{
    Wire__RenewLease renewal = WIRE__RENEW_LEASE__INIT;
    uint64_t period_ms;
    if (!trainer_lease(pupil->script.trainer, &renewal.member, &period_ms))
        return NEVER;
    if (pupil->lease && pupil->lease->ended) {
        link_close(pupil->lease, NULL);
        pupil->lease = NULL;
        pupil->redial_ms = world.now_ms + 1 + draw(WATCH_MS);
    }
    if (!pupil->lease && world.now_ms >= pupil->redial_ms) {
        pupil->lease = dial_patiently(pupil, LEAD_ADDRESS, &METHOD_CONTROL);
        pupil->beat_ms = 0;
        if (pupil->lease)
            network_spare(pupil->lease);
    }
    if (!pupil->lease)
        return later(pupil->redial_ms, world.now_ms + 1);
    if (pupil->lease->backlog_bytes == 0 && world.now_ms >= pupil->beat_ms) {
        pupil->beat_ms = world.now_ms + period_ms;
        renewal.job = JOB;
        frame_send(pupil->lease, (struct round_id){0}, &renewal.base, NULL);
    }
    return pupil->beat_ms > world.now_ms ? pupil->beat_ms : world.now_ms + TICK_MS;
}

/* ---- Starting and ending */

static void end(struct pupil *pupil)
{
    struct script *script = &pupil->script;
    link_close(pupil->lease, NULL);
    pupil->lease = NULL;
    inquirer_end(&script->inquirer);
    trainer_free(script->trainer);
    optimizer_spec_free(&script->spec);
    script->trainer = NULL;
    pupil->activity = ABSENT;
    pupil->until_ms = world.now_ms + draw(one_in(4) ? 2 * LEASE_MS : 100);
    pupil->process.frozen_until_ms = 0;
    process_wake(&pupil->process);
}

static bool kill_pupil(struct pupil *pupil)
{
    if (pupil->activity == ABSENT)
        return false;
    trace(pupil->process.name, "is killed");
    network_sever(&pupil->process);
    end(pupil);
    return true;
}

static void start(struct pupil *pupil, uint32_t rank)
{
    struct script *script = &pupil->script;
    trace(pupil->process.name, "starts as rank %u", rank);
    memset(script, 0, offsetof(struct script, inquirer));
    script->process = &pupil->process;
    script->rank = rank;
    script->resumes = world.rough || world.setting.min_trainers;
    pupil->activity = CALLING;
    if (!script_join(script))
        end(pupil);
}

static uint64_t await_start(struct pupil *pupil)
{
    for (uint32_t rank = 0; rank < world.setting.world_size; rank++) {
        if (holders[rank] != pupil || pupil->script.finished)
            continue;
        if (world.now_ms >= pupil->until_ms)
            start(pupil, rank);
        return pupil->until_ms;
    }
    return NEVER;
}

static void leave(struct pupil *pupil)
{
    inquirer_end(&pupil->script.inquirer);
    trainer_leave(pupil->script.trainer, NULL);
    pupil->activity = LEAVING;
    pupil->until_ms = world.now_ms + FAREWELL_MS;
    process_wake(&pupil->process);
}

/* ---- Polling */

static void compute(struct pupil *pupil)
{
    bool brisk = faults_lull() < BRISK_ROUNDS || script_is_mid_step(&pupil->script);
    pupil->activity = COMPUTING;
    pupil->until_ms = world.now_ms + draw(one_in(200) ? 3 * LEASE_MS / 2 : brisk ? 4 : 600);
    script_compute(&pupil->script);
}

/* The others cannot get past a trainer that insists on a call of its own. */
static void kill_intruders(const struct pupil *victim)
{
    for (struct pupil *pupil = pupils; pupil <= pupils + RANKS; pupil++)
        if (pupil != victim && pupil->script.intruding)
            kill_pupil(pupil);
}

static bool poll_core(struct pupil *pupil)
{
    struct script *script = &pupil->script;
    bool active = inquirer_poll(&script->inquirer);
    active |= trainer_poll(script->trainer, world.now_ms);
    const struct status *failure = trainer_failure(script->trainer);
    if (pupil->activity == LEAVING) {
        if (trainer_is_gone(script->trainer) || world.now_ms >= pupil->until_ms)
            end(pupil);
    } else if (failure) {
        check_error(&pupil->process, failure);
        if (failure->code == CODE_DATA_LOSS)
            callers_delete_job();
        if (failure->code == CODE_INVALID)
            kill_intruders(pupil);
        leave(pupil);
    } else if (pupil->activity == QUERYING) {
        if (!script->inquirer.query)
            compute(pupil);
    } else if (trainer_is_busy(script->trainer)) {
        check_wait(&pupil->process, script->began_ms);
        bool had_weights = script->used > 0;
        script_forward(script);
        if (!had_weights && script->used > 0 && one_in(4)) {
            note(SEEN_QUIET_COLLECTION);
            pupil->activity = OVERLAPPING;
            pupil->until_ms = world.now_ms + draw(MAX_OVERLAP_MS);
        }
    } else {
        script_finish_call(script);
        if (script_replaces(script) && script->was_declined)
            kill_intruders(pupil);
        compute(pupil);
    }
    return active;
}

static uint64_t poll_pupil(struct process *process)
{
    struct pupil *pupil = (struct pupil *)process;
    if (pupil->activity == ABSENT)
        return await_start(pupil);
    bool active = pupil->activity == COMPUTING && script_backward(&pupil->script);
    if (pupil->activity == COMPUTING && trainer_failure(pupil->script.trainer)) {
        pupil->activity = CALLING;
    } else if (pupil->activity == COMPUTING && world.now_ms >= pupil->until_ms) {
        script_call(&pupil->script);
        pupil->activity = trainer_is_busy(pupil->script.trainer) ? CALLING : QUERYING;
        if (pupil->script.finished)
            leave(pupil);
    }
    if (pupil->activity == OVERLAPPING && world.now_ms >= pupil->until_ms) {
        pupil->activity = CALLING;
        pupil->script.began_ms = world.now_ms;
        trainer_renew_deadline(pupil->script.trainer, world.now_ms);
    }
    if (pupil->activity == OVERLAPPING)
        active |= trainer_poll_quietly(pupil->script.trainer, world.now_ms);
    else if (pupil->activity != COMPUTING)
        active |= poll_core(pupil);
    bool is_away = pupil->activity == COMPUTING || pupil->activity == OVERLAPPING;
    uint64_t due_ms = is_away ? pupil->until_ms : world.now_ms + TICK_MS;
    if (active)
        due_ms = world.now_ms + one_in(16);
    bool member = pupil->script.trainer && !trainer_failure(pupil->script.trainer);
    return member ? earlier(due_ms, renew_lease(pupil)) : due_ms;
}

/* ---- What is done to them */

bool trainers_kill(uint32_t rank)
{
    return kill_pupil(holders[rank]);
}

bool trainers_interrupt(uint32_t rank)
{
    struct pupil *pupil = holders[rank];
    if (pupil->activity == ABSENT || pupil->activity == LEAVING)
        return false;
    trace(pupil->process.name, "is interrupted");
    leave(pupil);
    return true;
}

bool trainers_usurp(uint32_t rank)
{
    struct pupil *usurper = spare;
    if (usurper->activity != ABSENT || holders[rank]->activity == ABSENT)
        return false;
    spare = holders[rank];
    holders[rank] = usurper;
    process_wake(&usurper->process);
    return true;
}

void trainers_resize(void)
{
    struct setting *setting = &world.setting;
    trainers_end();
    setting->world_size = 1 + draw(RANKS);
    setting->min_trainers = one_in(3) ? 0 : 1 + draw(setting->world_size);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        process_wake(&holders[rank]->process);
}

struct process *trainer_process(uint32_t rank)
{
    return &holders[rank]->process;
}

bool trainers_have_reached(size_t round)
{
    for (uint32_t rank = 0; rank < world.setting.world_size; rank++) {
        const struct script *script = &holders[rank]->script;
        if (!script->trainer || script->held == NO_STATE ||
            reference_passage(script->held)->round < round)
            return false;
    }
    return true;
}

bool trainers_have_left(void)
{
    for (uint32_t rank = 0; rank < world.setting.world_size; rank++)
        if (holders[rank]->activity != ABSENT)
            return false;
    return true;
}

void trainers_begin(void)
{
    for (size_t i = 0; i <= RANKS; i++) {
        struct pupil *pupil = &pupils[i];
        memset(pupil, 0, offsetof(struct pupil, script));
        pupil->script.finished = false;
        pupil->process = (struct process){.poll = poll_pupil, .sent = watch_frame};
        pupil->until_ms = world.now_ms + draw(10);
        world_add(&pupil->process, "trainer", i);
        process_wake(&pupil->process);
        *(i < RANKS ? &holders[i] : &spare) = pupil;
    }
}

void trainers_end(void)
{
    for (size_t i = 0; i <= RANKS; i++)
        kill_pupil(&pupils[i]);
}
