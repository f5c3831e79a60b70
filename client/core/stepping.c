/* The trainer's side of a round. Whenever the lead opens another attempt, it starts that again from
 * the caller's gradients, which it has not changed. */
#include <inttypes.h>
#include <string.h>

#include "client/core/state.h"
#include "common/bits.h"
#include "common/text.h"

/* ---- The team */

static bool is_team_current(const struct trainer *trainer)
{
    return trainer->team_id == own_entry(trainer)->team;
}

static bool is_team_broken(const struct trainer *trainer)
{
    return trainer->team_id && (!trainer->team || team_phase(trainer->team) == TEAM_BROKEN);
}

/* The lead answers by opening another attempt, in which each member pushes for itself. */
static void give_up_team(struct trainer *trainer, const struct status *failure)
{
    log_line(&trainer->setup.log, LOG_WARNING, "rank %u goes on without NCCL: %s",
             trainer->setup.rank, failure->message);
    Wire__TeamReport report = WIRE__TEAM_REPORT__INIT;
    report.team = trainer->team_id;
    report.failure = failure->message;
    frame_send(trainer->control.link, trainer->control.open, &report.base, NULL);
    if (trainer->team)
        team_break(trainer->team);
}

static void change_team(struct trainer *trainer)
{
    team_free(trainer->team);
    trainer->team = trainer->depot.team = NULL;
    trainer->team_id = own_entry(trainer)->team;
    if (!trainer->team_id)
        return;
    const Wire__Open *open = control_members(&trainer->control);
    const char *gpus[MAX_TRAINERS];
    struct team_setup setup = {
        .id = trainer->team_id,
        .lineup = {&trainer->depot, message_frame(trainer->welcome)->welcome->gpus, gpus, 0, 0},
        .collective = trainer->setup.collective,
        .lead = trainer->control.link,
    };
    for (size_t i = 0; i < open->n_members; i++) {
        if (open->members[i] == own_entry(trainer))
            setup.lineup.index = setup.lineup.size;
        if (open->members[i]->team == trainer->team_id)
            gpus[setup.lineup.size++] = open->members[i]->gpu;
    }
    struct status failure;
    status_set(&failure, CODE_INVALID, "the lead put it in a team that it had not asked for");
    trainer->team = setup.collective ? team_new(&setup, &failure) : NULL;
    if (!trainer->team)
        give_up_team(trainer, &failure);
}

/* Returns whether the team, if there is one, is whole and has nothing in hand. */
static bool poll_team(struct trainer *trainer, uint64_t now_ms, bool *active)
{
    struct status failure;
    if (!trainer->team)
        return !trainer->team_id;
    if (!team_poll(trainer->team, now_ms, active, &failure))
        give_up_team(trainer, &failure);
    return team_phase(trainer->team) == TEAM_IDLE;
}

/* ---- Pushing */

static void ask(struct trainer *trainer)
{
    const struct recipe *recipe = trainer->setup.recipe;
    Wire__Clip *clips[MAX_CLIPS];
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = trainer->goal;
    ready.present = (ProtobufCBinaryData){bits_bytes(recipe->model.count), trainer->present};
    for (ready.clips = clips; ready.n_clips < trainer->clip_count; ready.n_clips++)
        clips[ready.n_clips] = &trainer->clips[ready.n_clips];
    if (trainer->goal == WIRE__GOAL__GOAL_STEP)
        recipe_fill(recipe, &ready);
    if (trainer->goal == WIRE__GOAL__GOAL_LOAD)
        ready.record = &trainer->offering.record;
    frame_send(trainer->control.link, trainer->pushed, &ready.base, NULL);
}

static bool takes_gradients(Wire__Goal goal)
{
    return goal == WIRE__GOAL__GOAL_STEP || goal == WIRE__GOAL__GOAL_MEASURE;
}

void stepping_load_depot(struct trainer *trainer, Wire__Goal goal, const uint8_t *present,
                         struct team *team)
{
    struct depot *depot = &trainer->depot;
    const Wire__Tuning *tuning = &trainer->control.tuning;
    bool bets = tuning->early_weights && !trainer->clipped && goal != WIRE__GOAL__GOAL_ASSIGN;
    depot->stamp = trainer->pushed;
    depot->present = present;
    depot->assign = goal == WIRE__GOAL__GOAL_ASSIGN;
    depot->team = team;
    depot->forecast = bets ? trainer->setup.recipe : NULL;
    depot->fusion_bytes = tuning->fusion_bytes;
}

static void push(struct trainer *trainer, const uint8_t *present, struct team *team)
{
    stepping_load_depot(trainer, trainer->goal, present, team);
    for (uint32_t i = 0; i < trainer->route_count; i++)
        route_push(&trainer->routes[i]);
    trainer->phase = PHASE_PUSHING;
}

void stepping_find_present(const struct trainer *trainer, uint8_t *set)
{
    const struct model *model = model_of(trainer);
    const struct depot *depot = &trainer->depot;
    bool lowest = is_lowest(trainer);
    bool assign = trainer->goal == WIRE__GOAL__GOAL_ASSIGN;
    memset(set, 0, bits_bytes(model->count));
    for (size_t i = 0; (assign || takes_gradients(trainer->goal)) && i < model->count; i++) {
        bool assigned = assign || model->tensors[i]->buffer;
        if (assigned ? lowest && depot->weights[i] : has_gradient(trainer, depot->gradients, i))
            bits_add(set, i);
    }
}

static void begin_attempt(struct trainer *trainer)
{
    stepping_stop_routes(trainer);
    trainer->pushed = trainer->control.open;
    trainer->discarded = false;
    trainer->guess.possible = takes_gradients(trainer->goal);
    stepping_find_present(trainer, trainer->present);
    ask(trainer);
    if (trainer->goal == WIRE__GOAL__GOAL_LOAD)
        trainer->phase = PHASE_PUSHING;
    else if (trainer->team && takes_gradients(trainer->goal) && model_of(trainer)->parameters > 0)
        trainer->phase = PHASE_PLANNING;
    else
        push(trainer, trainer->present, NULL);
}

static bool hear_plan(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const struct model *model = model_of(trainer);
    const Wire__Ready *plan = frame->plan->ready;
    if (trainer->phase != PHASE_PLANNING)
        return true; /* it has pushed already */
    if (!plan || plan->present.len != bits_bytes(model->count))
        return fail_unexpected(status, frame, "for another model");
    memset(trainer->planned, 0, plan->present.len);
    for (size_t i = 0; i < model->count; i++)
        if (bits_has(model->tensors[i]->buffer ? trainer->present : plan->present.data, i))
            bits_add(trainer->planned, i);
    trainer->phase = PHASE_REDUCING;
    struct status failure;
    if (!team_reduce(trainer->team, trainer->planned, trainer->present, &failure))
        give_up_team(trainer, &failure);
    return true;
}

static bool hear_access(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    if (trainer->phase != PHASE_PUSHING || trainer->goal != WIRE__GOAL__GOAL_LOAD)
        return fail_unexpected(status, frame, "unasked");
    return offering_begin(&trainer->offering, model_of(trainer),
                          message_frame(trainer->welcome)->welcome->map, &trainer->setup.dialler,
                          trainer->addresses, frame->access->ticket, status);
}

void stepping_stop_routes(struct trainer *trainer)
{
    for (uint32_t i = 0; i < trainer->route_count; i++)
        route_stop(&trainer->routes[i]);
    trainer->guess.begun = false;
}

void stepping_take_back(struct trainer *trainer)
{
    if (trainer->guess.begun)
        stepping_stop_routes(trainer);
    if (trainer->control.roster && has_pushed(trainer) && !trainer->discarded) {
        trainer->discarded = true;
        frame_send(trainer->control.link, trainer->pushed,
                   &((Wire__Discard)WIRE__DISCARD__INIT).base, NULL);
    }
}

static void stop_pushing(struct trainer *trainer)
{
    courier_close(&trainer->offering.courier);
    stepping_stop_routes(trainer);
    trainer->phase = PHASE_MUSTERING;
}

/* ---- Collecting */

/* The job's, as of the Welcome and of each assignment since. */
static uint8_t *assigned_arrays(const struct trainer *trainer)
{
    return message_frame(trainer->welcome)->welcome->arrays.data;
}

/* With no `present`, pulls every tensor. */
static void collect(struct trainer *trainer, struct stamp stamp, const uint8_t *present)
{
    trainer->depot.stamp = stamp;
    trainer->depot.present = present;
    trainer->depot.team = present ? trainer->depot.team : NULL;
    trainer->phase = PHASE_COLLECTING;
    for (uint32_t i = 0; i < trainer->route_count; i++)
        route_collect(&trainer->routes[i], !present);
}

/* A tensor that the job was never given keeps the caller's weights. */
static void pull(struct trainer *trainer)
{
    for (size_t i = 0; i < model_of(trainer)->count; i++)
        if (!(assigned_arrays(trainer)[i] & ARRAYS_WEIGHTS))
            trainer->depot.weights[i] = NULL;
    collect(trainer, trainer->control.open, NULL);
}

/* Frozen tensors pass through the region only when all weights do, so their slots can go back. */
static void trim_region(const struct trainer *trainer)
{
    const struct depot *depot = &trainer->depot;
    const Wire__Welcome *welcome = message_frame(trainer->welcome)->welcome;
    bool unpinned = depot->regions[false] && trainer->setup.device->host_memory;
    for (size_t shard = 0; shard < welcome->n_gpus; shard++)
        unpinned &= !*welcome->gpus[shard];
    for (size_t i = 0; unpinned && i < depot->model->count; i++)
        if (!is_trained(trainer, i) && !depot->model->tensors[i]->buffer)
            region_trim(depot->regions[false], i, depot->weights[i]);
}

static void finish_collecting(struct trainer *trainer)
{
    if (trainer->goal != WIRE__GOAL__GOAL_STEP && !is_sitting_out(trainer))
        trim_region(trainer);
    trainer->phase = trainer->depot.team ? PHASE_SPREADING : PHASE_IDLE;
    if (trainer->depot.team)
        team_spread(trainer->team);
}

bool stepping_record(struct trainer *trainer, const char *skip, struct status *status)
{
    trainer->outcome.step_count++;
    trainer->outcome.applied = !skip;
    trainer->skips_in_a_row = skip ? trainer->skips_in_a_row + 1 : 0;
    if (skip)
        log_line(&trainer->setup.log, LOG_WARNING, "step %" PRIu64 " is skipped: %s",
                 trainer->pushed.step, skip);
    if (trainer->skips_in_a_row < MAX_SKIPS_IN_A_ROW)
        return true;
    return fail(status, CODE_INVALID,
                "%u steps in a row were skipped, the last because %s; check the data and the loss, "
                "or lower the learning rate",
                MAX_SKIPS_IN_A_ROW, skip);
}

static bool record_step(struct trainer *trainer, const Wire__Decision *decision,
                        struct status *status)
{
    struct outcome *outcome = &trainer->outcome;
    const Wire__Open *open = control_members(&trainer->control);
    outcome->rank_count = 0;
    for (size_t i = 0; i < open->n_members; i++)
        if (!open->members[i]->sitting_out)
            outcome->ranks[outcome->rank_count++] = open->members[i]->rank;
    trainer->clipped = decision->scale != decision_mean(outcome->rank_count);
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)
        return stepping_record(trainer, NULL, status);
    char cause[256];
    decision_explain_skip(decision, cause, sizeof cause);
    return stepping_record(trainer, cause, status);
}

/* It sits out the round in which the others replace the weights, and so gets theirs. */
static void give_way(struct trainer *trainer)
{
    status_set(&trainer->outcome.refusal, CODE_REJOINED,
               "rank %u joined job '%s' just as the others replaced its weights or state, so this "
               "call was not made; go on from the job's step",
               trainer->setup.rank, trainer->setup.job);
    trainer->outcome.applied = false;
    trainer->outcome.rank_count = 0;
    trainer->clip_count = 0;
    trainer->goal = WIRE__GOAL__GOAL_SIT_OUT;
}

/* The lead follows it with another attempt. */
static void hear_declined(struct trainer *trainer, const Wire__Decision *decision)
{
    stop_pushing(trainer);
    trainer->discarded = true;
    if (decision->error) {
        status_from_error(&trainer->outcome.refusal, decision->error);
        trainer->phase = PHASE_IDLE;
        return;
    }
    if (takes_gradients(trainer->goal)) {
        give_way(trainer);
        return;
    }
    log_line(&trainer->setup.log, LOG_WARNING,
             "rank %u has joined job '%s' while others train it, so its own %s not loaded; it goes "
             "on from the job's step %" PRIu64,
             trainer->setup.rank, trainer->setup.job,
             trainer->goal == WIRE__GOAL__GOAL_LOAD ? "state is" : "weights are",
             trainer->outcome.step_count);
    trainer->outcome.declined = true;
    /* If the others are making the same call, it ends with theirs, and so keeps in step. */
    trainer->goal =
        decision->goal == trainer->goal ? WIRE__GOAL__GOAL_SIT_OUT : WIRE__GOAL__GOAL_UNSPECIFIED;
}

static bool hear_outcome(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    bool step = decision->goal == WIRE__GOAL__GOAL_STEP;
    if (!decision_check_final(frame, status))
        return false;
    if (decision->present.len != bits_bytes(model_of(trainer)->count))
        return fail_unexpected(status, frame, "for another model");
    trainer->phase = PHASE_IDLE;
    trainer->clip_count = 0;
    trainer->settled = trainer->pushed;
    trainer->control.open = stamp_after(trainer->pushed, decision->goal);
    for (size_t i = 0; !step && i < model_of(trainer)->count; i++)
        assigned_arrays(trainer)[i] |= bits_has(decision->present.data, i);
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY) {
        memcpy(trainer->planned, decision->present.data, decision->present.len);
        if (trainer->depot.team)
            team_expect(trainer->team);
        collect(trainer, trainer->pushed, trainer->planned);
    } else {
        stepping_stop_routes(trainer);
    }
    return !step || record_step(trainer, decision, status);
}

static bool hear_decision(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    if (trainer->phase != PHASE_PUSHING || !stamp_equal(frame_stamp(frame), trainer->pushed))
        return fail_unexpected(status, frame, "for another round");
    switch (decision->verdict) {
    case WIRE__DECISION__VERDICT__VERDICT_MEASURED:
        trainer->outcome.norm = decision->norm;
        trainer->phase = PHASE_IDLE;
        return true;
    case WIRE__DECISION__VERDICT__VERDICT_DECLINED:
        hear_declined(trainer, decision);
        return true;
    case WIRE__DECISION__VERDICT__VERDICT_ALL_OUT:
        stop_pushing(trainer);
        trainer->settled = trainer->pushed;
        trainer->outcome.all_out = trainer->discarded = true;
        trainer->phase = PHASE_IDLE;
        return true;
    default:
        return hear_outcome(trainer, frame, status);
    }
}

bool stepping_hear(struct trainer *trainer, const Wire__Frame *frame, uint64_t now_ms,
                   struct status *status)
{
    struct status failure;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_MUSTER:
        if (frame->muster->team == trainer->team_id && trainer->team && !is_team_broken(trainer) &&
            !team_hear_muster(trainer->team, frame->muster, now_ms, &failure))
            give_up_team(trainer, &failure);
        return true;
    case WIRE__FRAME__BODY_PLAN:
        return hear_plan(trainer, frame, status);
    case WIRE__FRAME__BODY_ACCESS:
        return hear_access(trainer, frame, status);
    case WIRE__FRAME__BODY_DECISION:
        return hear_decision(trainer, frame, status);
    default:
        return fail_unexpected(status, frame, "from the lead");
    }
}

/* ---- Advancing */

void stepping_finish_declined(struct trainer *trainer)
{
    if (trainer->phase != PHASE_IDLE || !trainer->outcome.declined || !is_sitting_out(trainer))
        return;
    trainer->outcome.all_out = false;
    trainer->goal = WIRE__GOAL__GOAL_UNSPECIFIED;
    trainer->phase = PHASE_MUSTERING;
}

static void advance_mustering(struct trainer *trainer, uint64_t now_ms, bool *active)
{
    if (!is_team_current(trainer))
        change_team(trainer);
    if (!poll_team(trainer, now_ms, active))
        return;
    if (trainer->goal == WIRE__GOAL__GOAL_UNSPECIFIED) {
        pull(trainer);
    } else if (!has_pushed(trainer)) {
        begin_attempt(trainer);
    } else if (!trainer->discarded) {
        ask(trainer); /* a clip or a guess has pushed the gradients */
        trainer->phase = PHASE_PUSHING;
    }
}

/* The step stands whatever becomes of the team, so a member that it fails pulls for itself. */
static void advance_spreading(struct trainer *trainer, uint64_t now_ms, bool *active)
{
    if (!is_team_current(trainer))
        team_break(trainer->team);
    if (poll_team(trainer, now_ms, active))
        trainer->phase = PHASE_IDLE;
    else if (is_team_broken(trainer))
        pull(trainer);
}

void stepping_advance(struct trainer *trainer, bool routes_idle, uint64_t now_ms, bool *active)
{
    enum phase before = trainer->phase;
    if (before >= PHASE_PLANNING && before <= PHASE_PUSHING && !has_pushed(trainer)) {
        stop_pushing(trainer);
    } else if (before == PHASE_MUSTERING) {
        advance_mustering(trainer, now_ms, active);
    } else if (before == PHASE_REDUCING && poll_team(trainer, now_ms, active)) {
        push(trainer, trainer->planned, trainer->team);
    } else if (before == PHASE_COLLECTING && routes_idle) {
        finish_collecting(trainer);
    } else if (before == PHASE_SPREADING) {
        advance_spreading(trainer, now_ms, active);
    }
    *active |= trainer->phase != before;
}
