/* The trainer's side of a round. Whenever the lead opens another attempt, it starts that again from
 * the caller's gradients, which it has not changed. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "client/core/state.h"
#include "common/base/bits.h"
#include "common/base/text.h"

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
    trainer->team = trainer->exchange.team = NULL;
    trainer->team_id = own_entry(trainer)->team;
    if (!trainer->team_id)
        return;
    const Wire__Open *open = control_members(&trainer->control);
    const char *gpus[MAX_TRAINERS];
    struct team_setup setup = {
        .id = trainer->team_id,
        .reduce_layout = {&trainer->exchange,
                          message_frame(trainer->join_response)->join_response->gpus, gpus, 0, 0},
        .collective = trainer->setup.collective,
        .lead = trainer->control.link,
    };
    for (size_t i = 0; i < open->n_members; i++) {
        if (open->members[i] == own_entry(trainer))
            setup.reduce_layout.index = setup.reduce_layout.size;
        if (open->members[i]->team == trainer->team_id)
            gpus[setup.reduce_layout.size++] = open->members[i]->gpu;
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

void stepping_load_exchange(struct trainer *trainer, Wire__Goal goal, const uint8_t *present,
                            struct team *team)
{
    struct exchange *exchange = &trainer->exchange;
    const Wire__Tuning *tuning = &trainer->control.tuning;
    bool bets = tuning->early_weights && !trainer->clipped && !goal_assigns(goal) &&
                goal != WIRE__GOAL__GOAL_REDUCE;
    exchange->round_id = trainer->pushed;
    exchange->present = present;
    exchange->assign = goal_assigns(goal);
    exchange->team = team;
    exchange->expected_plan = bets ? trainer->setup.spec : NULL;
    exchange->fusion_bytes = tuning->fusion_bytes;
}

static void push(struct trainer *trainer, const uint8_t *present, struct team *team)
{
    stepping_load_exchange(trainer, trainer->goal, present, team);
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_push(&trainer->channels[i]);
    trainer->phase = PHASE_PUSHING;
}

static bool pushes(const struct trainer *trainer, size_t tensor, bool lowest)
{
    const struct exchange *exchange = &trainer->exchange;
    bool selected = !trainer->selects || bits_has(trainer->selected, tensor);
    switch (trainer->goal) {
    case WIRE__GOAL__GOAL_MEASURE:
    case WIRE__GOAL__GOAL_STEP:
        if (trainer->setup.spec->tensor_is_buffer[tensor])
            return lowest && exchange->weights[tensor];
        return has_gradient(trainer, exchange->gradients, tensor);
    case WIRE__GOAL__GOAL_REDUCE:
        return selected && exchange->gradients[tensor];
    case WIRE__GOAL__GOAL_ASSIGN:
        return selected && lowest && exchange->weights[tensor];
    case WIRE__GOAL__GOAL_STORE:
        return selected && exchange->weights[tensor];
    default:
        return false;
    }
}

void stepping_find_present(const struct trainer *trainer, uint8_t *set)
{
    size_t count = model_of(trainer)->count;
    bool lowest = is_lowest(trainer);
    memset(set, 0, bits_bytes(count));
    for (size_t i = 0; i < count; i++)
        if (pushes(trainer, i, lowest))
            bits_add(set, i);
}

/* A team has no part in a reduce, whose members each get the whole mean from the shards. */
static void begin_attempt(struct trainer *trainer)
{
    bool steps =
        trainer->goal == WIRE__GOAL__GOAL_STEP || trainer->goal == WIRE__GOAL__GOAL_MEASURE;
    stepping_stop_channels(trainer);
    trainer->pushed = trainer->control.open;
    trainer->discarded = false;
    trainer->early_push.possible = steps;
    clips_rewind(&trainer->clips);
    stepping_find_present(trainer, trainer->present);
    requests_send(trainer);
    if (trainer->goal == WIRE__GOAL__GOAL_LOAD)
        trainer->phase = PHASE_PUSHING;
    else if (trainer->team && steps && model_of(trainer)->parameters > 0)
        trainer->phase = PHASE_PLANNING;
    else
        push(trainer, trainer->present, NULL);
}

static bool on_plan(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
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

static bool on_transfer_grant(struct trainer *trainer, const Wire__Frame *frame,
                              struct status *status)
{
    if (trainer->phase != PHASE_PUSHING || trainer->goal != WIRE__GOAL__GOAL_LOAD)
        return fail_unexpected(status, frame, "unasked");
    return state_upload_begin(&trainer->upload, model_of(trainer),
                              message_frame(trainer->join_response)->join_response->map,
                              &trainer->setup.dialler, trainer->addresses,
                              frame->transfer_grant->ticket, status);
}

void stepping_stop_channels(struct trainer *trainer)
{
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_stop(&trainer->channels[i]);
    trainer->early_push.begun = false;
}

void stepping_take_back(struct trainer *trainer)
{
    if (trainer->early_push.begun)
        stepping_stop_channels(trainer);
    if (trainer->control.roster && has_pushed(trainer) && !trainer->discarded) {
        trainer->discarded = true;
        frame_send(trainer->control.link, trainer->pushed,
                   &((Wire__Discard)WIRE__DISCARD__INIT).base, NULL);
    }
}

static void stop_pushing(struct trainer *trainer)
{
    state_stream_close(&trainer->upload.stream);
    stepping_stop_channels(trainer);
    trainer->phase = PHASE_RENDEZVOUSING;
}

/* ---- Collecting */

/* The tensors whose weights the job has, as of the last Open and of each round since. */
static uint8_t *assigned_tensors(const struct trainer *trainer)
{
    return control_members(&trainer->control)->assigned.data;
}

/* Writes the tensors of `planned`. With no `present`, it pulls, and so is sent every tensor. */
static void collect(struct trainer *trainer, struct round_id round_id, const uint8_t *present)
{
    trainer->exchange.round_id = round_id;
    trainer->exchange.present = present;
    trainer->exchange.written = trainer->planned;
    trainer->exchange.team = present ? trainer->exchange.team : NULL;
    trainer->exchange.means = trainer->goal == WIRE__GOAL__GOAL_REDUCE ? trainer->means : NULL;
    trainer->phase = PHASE_COLLECTING;
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_collect(&trainer->channels[i], !present);
}

/* A tensor that the job was never given keeps the caller's weights. */
static void pull(struct trainer *trainer)
{
    const struct model *model = model_of(trainer);
    for (size_t i = 0; i < model->count; i++) {
        if (trainer->joining && trainer->exchange.weights[i] && model->tensors[i]->buffer &&
            !bits_has(assigned_tensors(trainer), i))
            log_line(
                &trainer->setup.log, LOG_WARNING,
                "job '%s' has no value for '%s', as is so once a buffer has changed its shape; "
                "it keeps the model's, so load it if that is not right",
                trainer->setup.job, model->tensors[i]->name);
    }
    memcpy(trainer->planned, assigned_tensors(trainer), bits_bytes(model->count));
    collect(trainer, trainer->control.open, NULL);
}

/* Frozen tensors pass through the region only when all weights do, so their slots can go back. */
static void trim_region(const struct trainer *trainer)
{
    const struct exchange *exchange = &trainer->exchange;
    const Wire__JoinResponse *join_response = message_frame(trainer->join_response)->join_response;
    bool unpinned = exchange->regions[false] && trainer->setup.device->host_memory;
    for (size_t shard = 0; shard < join_response->n_gpus; shard++)
        unpinned &= !*join_response->gpus[shard];
    for (size_t i = 0; unpinned && i < exchange->model->count; i++)
        if (!is_trained(trainer, i) && !trainer->setup.spec->tensor_is_buffer[i])
            region_trim(exchange->regions[false], i, exchange->weights[i]);
}

static void finish_collecting(struct trainer *trainer)
{
    if (trainer->goal == WIRE__GOAL__GOAL_REDUCE) {
        requests_confirm_mean(trainer);
        return;
    }
    /* A call that may come with every step would only fault the same pages in again. */
    bool may_recur = trainer->goal == WIRE__GOAL__GOAL_STEP ||
                     trainer->goal == WIRE__GOAL__GOAL_STORE || is_sitting_out(trainer) ||
                     is_editing(trainer);
    if (!may_recur)
        trim_region(trainer);
    trainer->phase = trainer->exchange.team ? PHASE_ALL_GATHERING : PHASE_IDLE;
    if (trainer->exchange.team)
        team_all_gather(trainer->team);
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
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)
        return stepping_record(trainer, NULL, status);
    char cause[256];
    decision_explain_skip(decision, cause, sizeof cause);
    return stepping_record(trainer, cause, status);
}

/* It sits out the others' next round, and so gets their weights. */
static void give_way(struct trainer *trainer)
{
    status_set(&trainer->outcome.refusal, CODE_REJOINED,
               "rank %u joined job '%s' just as the others replaced its weights or state, or "
               "reduced their gradients, so this call was not made; go on from the job's step",
               trainer->setup.rank, trainer->setup.job);
    trainer->outcome.applied = false;
    trainer->outcome.rank_count = 0;
    forget_clips(trainer);
    trainer->goal = WIRE__GOAL__GOAL_SIT_OUT;
}

void stepping_refuse(struct trainer *trainer, const Wire__Error *error)
{
    stop_pushing(trainer);
    trainer->discarded = true;
    status_from_error(&trainer->outcome.refusal, error);
    if (trainer->goal == WIRE__GOAL__GOAL_MEASURE)
        clips_remove_last(&trainer->clips);
    trainer->measured = trainer->clips.count > 0;
    trainer->phase = PHASE_IDLE;
}

void stepping_note_lowest(struct trainer *trainer)
{
    trainer->outcome.lowest_rank = lowest_entry(trainer)->rank;
}

/* The lead follows it with another attempt. */
static void on_declined(struct trainer *trainer, const Wire__Decision *decision)
{
    if (decision->error) {
        stepping_refuse(trainer, decision->error);
        return;
    }
    stop_pushing(trainer);
    trainer->discarded = trainer->owes_collected = true;
    if (goal_takes_gradients(trainer->goal)) {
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

static bool check_tensors(const struct trainer *trainer, const Wire__Frame *frame,
                          struct status *status)
{
    return frame->decision->present.len == bits_bytes(model_of(trainer)->count) ||
           fail_unexpected(status, frame, "for another model");
}

/* The lead follows a reduce and a store with an Open, so the trainer's round stays until then. */
static void on_without_outcome(struct trainer *trainer, const Wire__Decision *decision)
{
    trainer->discarded = true;
    if (decision->goal == WIRE__GOAL__GOAL_STORE) {
        /* Nothing comes back but word that each shard has read the region, which is then free. */
        memset(trainer->planned, 0, decision->present.len);
    } else {
        trainer->outcome.finite = decision->n_nonfinite_ranks == 0;
        memcpy(trainer->planned, decision->present.data, decision->present.len);
    }
    collect(trainer, trainer->pushed, trainer->planned);
}

/* Notes that the round that it pushed to has had an outcome. */
static void settle(struct trainer *trainer)
{
    trainer->settled = trainer->pushed;
    trainer->owes_collected = true;
    requests_forget_answers(trainer);
}

static bool on_final(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    bool step = decision->goal == WIRE__GOAL__GOAL_STEP;
    if (!decision_check_final(frame, status) || !check_tensors(trainer, frame, status))
        return false;
    bool has_outcome = step || decision->goal == WIRE__GOAL__GOAL_ASSIGN;
    if (decision->goal != trainer->goal && !(has_outcome && is_sitting_out(trainer)))
        return fail_unexpected(status, frame, "for another call");
    if (!has_outcome) {
        on_without_outcome(trainer, decision);
        return true;
    }
    trainer->phase = PHASE_IDLE;
    if (step) {
        trainer->clipped = trainer->clips.shortens;
        forget_clips(trainer);
    }
    trainer->has_stepped_unchecked = step;
    note_work(trainer);
    stepping_note_lowest(trainer);
    settle(trainer);
    trainer->control.open = round_id_after(trainer->pushed, decision->goal);
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY) {
        bits_add_all(assigned_tensors(trainer), decision->present.data, model_of(trainer)->count);
        memcpy(trainer->planned, decision->present.data, decision->present.len);
        if (trainer->exchange.team)
            team_expect(trainer->team);
        collect(trainer, trainer->pushed, trainer->planned);
    } else {
        stepping_stop_channels(trainer);
    }
    return !step || record_step(trainer, decision, status);
}

static bool on_norm(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    struct clips *clips = &trainer->clips;
    bool in_clip = trainer->goal == WIRE__GOAL__GOAL_MEASURE;
    bool in_step = trainer->goal == WIRE__GOAL__GOAL_STEP && !decision->passed_on;
    if (!(in_clip || in_step) || clips->applied == clips->count || decision->norm < 0)
        return fail_unexpected(status, frame, "with a norm that was not asked for, or is negative");
    if (!decision->passed_on && !is_last_clip(trainer)) {
        clips_apply_norm(clips, decision->norm);
        trainer->phase = PHASE_RENDEZVOUSING;
        return true;
    }
    /* A norm that is passed on is of an earlier attempt, so the step measures the clip again. */
    if (decision->passed_on) {
        stop_pushing(trainer);
        trainer->discarded = true;
    }
    /* A clip that only measures is forgotten at once, since other members may not have made it. */
    if (isinf(clips->list[clips->count - 1]->max_norm))
        clips_remove_last(clips);
    else if (!decision->passed_on)
        clips_apply_norm(clips, decision->norm);
    trainer->outcome.norm = decision->norm;
    trainer->phase = PHASE_IDLE;
    return true;
}

bool stepping_on_decision(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    /* A team waits for the plan before it pushes, and these two answers come in place of that. */
    bool needs_no_vote =
        decision->verdict == WIRE__DECISION__VERDICT__VERDICT_DECLINED ||
        (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_MEASURED && decision->passed_on);
    bool is_due =
        trainer->phase == PHASE_PUSHING || (needs_no_vote && trainer->phase == PHASE_PLANNING);
    if (!is_due || !round_id_equal(frame_round_id(frame), trainer->pushed))
        return fail_unexpected(status, frame, "for another round");
    switch (decision->verdict) {
    case WIRE__DECISION__VERDICT__VERDICT_MEASURED:
        return on_norm(trainer, frame, status);
    case WIRE__DECISION__VERDICT__VERDICT_DECLINED:
        on_declined(trainer, decision);
        return true;
    case WIRE__DECISION__VERDICT__VERDICT_ALL_OUT:
        stop_pushing(trainer);
        settle(trainer);
        trainer->outcome.all_out = trainer->discarded = true;
        trainer->outcome.lowest_rank = control_members(&trainer->control)->members[0]->rank;
        trainer->phase = PHASE_IDLE;
        return true;
    default:
        return on_final(trainer, frame, status);
    }
}

bool stepping_on(struct trainer *trainer, const Wire__Frame *frame, uint64_t now_ms,
                 struct status *status)
{
    struct status failure;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_RENDEZVOUS:
        if (frame->rendezvous->team == trainer->team_id && trainer->team &&
            !is_team_broken(trainer) &&
            !team_on_rendezvous(trainer->team, frame->rendezvous, now_ms, &failure))
            give_up_team(trainer, &failure);
        return true;
    case WIRE__FRAME__BODY_PLAN:
        return on_plan(trainer, frame, status);
    case WIRE__FRAME__BODY_TRANSFER_GRANT:
        return on_transfer_grant(trainer, frame, status);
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
    trainer->phase = PHASE_RENDEZVOUSING;
}

static void ask_without_pushing(struct trainer *trainer)
{
    trainer->phase = PHASE_ASKING;
    requests_send(trainer);
}

static void advance_store(struct trainer *trainer)
{
    if (!is_store_open(trainer))
        ask_without_pushing(trainer);
    else if (control_members(&trainer->control)->storing_rank == trainer->setup.rank &&
             !has_pushed(trainer))
        begin_attempt(trainer);
}

static void advance_rendezvousing(struct trainer *trainer, uint64_t now_ms, bool *active)
{
    /* A store waits for no team, since the other members may not be in any call. */
    if (trainer->goal == WIRE__GOAL__GOAL_STORE) {
        advance_store(trainer);
        return;
    }
    /* Nor does a pull, since a teammate's store may be waiting for it. */
    if (trainer->goal == WIRE__GOAL__GOAL_UNSPECIFIED) {
        if (!is_store_open(trainer))
            pull(trainer);
        return;
    }
    if (!is_team_current(trainer))
        change_team(trainer);
    if (!poll_team(trainer, now_ms, active) || is_store_open(trainer))
        return;
    if (trainer->goal == WIRE__GOAL__GOAL_COMPARE) {
        ask_without_pushing(trainer);
    } else if (!has_pushed(trainer)) {
        begin_attempt(trainer);
    } else if (!trainer->discarded) {
        requests_send(trainer); /* a clip or a guess has pushed the gradients */
        trainer->phase = PHASE_PUSHING;
    }
}

/* The step stands whatever becomes of the team, so a member that it fails pulls for itself. */
static void advance_all_gathering(struct trainer *trainer, uint64_t now_ms, bool *active)
{
    if (!is_team_current(trainer))
        team_break(trainer->team);
    if (poll_team(trainer, now_ms, active))
        trainer->phase = PHASE_IDLE;
    else if (is_team_broken(trainer))
        pull(trainer);
}

void stepping_advance(struct trainer *trainer, bool channels_idle, uint64_t now_ms, bool *active)
{
    enum phase before = trainer->phase;
    if (before >= PHASE_PLANNING && before <= PHASE_PUSHING && !has_pushed(trainer)) {
        stop_pushing(trainer);
    } else if (before == PHASE_ASKING && !round_id_equal(trainer->asked, trainer->control.open)) {
        trainer->phase = PHASE_RENDEZVOUSING;
    } else if (before == PHASE_RENDEZVOUSING) {
        advance_rendezvousing(trainer, now_ms, active);
    } else if (before == PHASE_REDUCING && poll_team(trainer, now_ms, active)) {
        push(trainer, trainer->planned, trainer->team);
    } else if (before == PHASE_COLLECTING && channels_idle) {
        finish_collecting(trainer);
    } else if (before == PHASE_ALL_GATHERING) {
        advance_all_gathering(trainer, now_ms, active);
    }
    *active |= trainer->phase != before;
}
