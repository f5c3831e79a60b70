#include "client/core/decisions.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "client/core/collect.h"
#include "client/core/push.h"
#include "client/core/requests.h"
#include "common/base/bits.h"

/* ---- A round that is applied or skipped */

void decisions_earn_standing(struct trainer *trainer)
{
    if (!is_sitting_out(trainer) && !is_editing(trainer))
        trainer->standing = WIRE__STANDING__STANDING_ESTABLISHED;
}

bool decisions_count_step(struct trainer *trainer, const char *skip_reason, struct status *status)
{
    trainer->result.step_count++;
    trainer->result.applied = !skip_reason;
    if (!skip_reason) {
        trainer->skips_in_a_row = 0;
        return true;
    }
    trainer->skips_in_a_row++;
    log_line(&trainer->setup.log, LOG_WARNING, "step %" PRIu64 " is skipped: %s",
             trainer->pushed.step, skip_reason);
    if (trainer->skips_in_a_row < MAX_SKIPS_IN_A_ROW)
        return true;
    return fail(status, CODE_INVALID,
                "%u steps in a row were skipped, the last because %s; check the data and the loss, "
                "or lower the learning rate",
                MAX_SKIPS_IN_A_ROW, skip_reason);
}

/* Lists the ranks that worked in the round that has just been decided, and returns their count. */
static uint32_t list_working_ranks(const struct trainer *trainer, uint32_t ranks[MAX_TRAINERS])
{
    const Wire__Open *open = control_last_open(&trainer->control);
    uint32_t count = 0;
    for (size_t i = 0; i < open->n_members; i++)
        if (!open->members[i]->sitting_out)
            ranks[count++] = open->members[i]->rank;
    return count;
}

bool decisions_spoil_gradient(const struct trainer *trainer, const Wire__Assignment *assignment)
{
    const struct sampler *sampler = &trainer->sampler;
    if (!assignment || !is_sitting_out(trainer))
        return false;
    /* The samples of a mean are held only until the next Assignment. A caller that chooses to sit
     * out has given up its mean, but one whose call was declined would go on to step by it. */
    if (trainer->result.declined && sampler->reduced.bound_count > 0)
        return true;
    /* The others may have stepped by a mean that has this trainer's samples. */
    return data_cursor_has_used(assignment->cursor, sampler->used, NULL);
}

/* Takes the Assignment, if any, that comes with a step or with the end of everyone's sitting out.
 */
static bool take_assignment(struct trainer *trainer, const Wire__Assignment *assignment,
                            struct status *status)
{
    if (!assignment_check(assignment, status))
        return false;
    if (decisions_spoil_gradient(trainer, assignment)) {
        status_set(&trainer->result.refusal, CODE_REJOINED,
                   "job '%s' divided its samples anew while rank %u sat out between a reduce and "
                   "its step; drop that gradient, and draw again",
                   trainer->setup.job, trainer->setup.rank);
        forget_clips(trainer);
        sampler_give_up(&trainer->sampler);
    }
    return sampler_on_assignment(&trainer->sampler, assignment, trainer->setup.rank, status);
}

/* Counts a decided step, notes which ranks worked in it, and takes its Assignment. */
static bool record_step(struct trainer *trainer, const Wire__Decision *decision,
                        struct status *status)
{
    struct call_result *result = &trainer->result;
    result->rank_count = list_working_ranks(trainer, result->ranks);
    if (!is_sitting_out(trainer))
        sampler_forget_used(&trainer->sampler);
    if (!take_assignment(trainer, decision->assignment, status))
        return false;
    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)
        return decisions_count_step(trainer, NULL, status);
    char reason[256];
    decision_explain_skip(decision, reason, sizeof reason);
    return decisions_count_step(trainer, reason, status);
}

/* Notes that the round that the trainer pushed to has had an outcome. */
static void settle_round(struct trainer *trainer)
{
    trainer->settled = trainer->pushed;
    trainer->owes_collected = true;
    requests_forget_answers(trainer);
}

/* Handles the end of a step or an assignment. Those rounds have an outcome, and the next round is
 * open as soon as they are decided. */
static bool on_outcome(struct trainer *trainer, const Wire__Decision *decision,
                       struct status *status)
{
    bool is_step = decision->goal == WIRE__GOAL__GOAL_STEP;
    if (is_step) {
        trainer->last_step_clipped = trainer->clips.any_scaled;
        forget_clips(trainer);
    }
    trainer->float16_check_due = is_step;
    decisions_earn_standing(trainer);
    trainer->result.lowest_rank = lowest_member(trainer)->rank;
    settle_round(trainer);
    trainer->control.open = round_id_after(trainer->pushed, decision->goal);

    if (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY) {
        bits_add_all(assigned_tensors(trainer), decision->present.data, model_of(trainer)->count);
        memcpy(trainer->planned, decision->present.data, decision->present.len);
        if (trainer->exchange.team)
            team_prepare_for_weights(trainer->team);
        collect_begin(trainer);
    } else {
        push_stop_channels(trainer);
        trainer_set_phase(trainer, PHASE_IDLE);
    }
    if (!is_step)
        return true;
    return record_step(trainer, decision, status);
}

/* Handles the end of a reduce or a store. Those rounds have no outcome. The lead follows each with
 * an Open, and until that arrives the trainer's open round stays as it is. */
static void on_reduced_or_stored(struct trainer *trainer, const Wire__Decision *decision)
{
    trainer->push_is_void = true;
    if (decision->goal == WIRE__GOAL__GOAL_STORE) {
        /* No tensor comes back. Each shard only says that it has finished reading the region. */
        memset(trainer->planned, 0, decision->present.len);
    } else {
        struct call_result *result = &trainer->result;
        result->finite = decision->n_nonfinite_ranks == 0;
        result->reduced_rank_count = list_working_ranks(trainer, result->reduced_ranks);
        memcpy(trainer->planned, decision->present.data, decision->present.len);
    }
    collect_begin(trainer);
}

static bool on_apply_or_skip(struct trainer *trainer, const Wire__Frame *frame,
                             struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    if (!decision_check_final(frame, status))
        return false;
    if (decision->present.len != bits_bytes(model_of(trainer)->count))
        return fail_unexpected(status, frame, "for another model");
    bool has_outcome = goal_traits(decision->goal)->is_outcome;
    if (decision->goal != trainer->goal && !(has_outcome && is_sitting_out(trainer)))
        return fail_unexpected(status, frame, "for another call");
    if (has_outcome)
        return on_outcome(trainer, decision, status);
    on_reduced_or_stored(trainer, decision);
    return sampler_on_reduced(&trainer->sampler, POSITIONS(decision, reduced), status);
}

/* ---- A round that ends in some other way */

/* Stops pushing to an attempt that the lead is about to replace. */
static void void_push(struct trainer *trainer)
{
    push_abandon(trainer);
    trainer->push_is_void = true;
}

static void on_all_out(struct trainer *trainer)
{
    void_push(trainer);
    settle_round(trainer);
    trainer->result.all_out = true;
    trainer->result.lowest_rank = control_last_open(&trainer->control)->members[0]->rank;
    trainer_set_phase(trainer, PHASE_IDLE);
}

/* Ends the call with the lead's error. The trainer stays a member. */
static void on_refused(struct trainer *trainer, const Wire__Error *error)
{
    void_push(trainer);
    status_from_error(&trainer->result.refusal, error);
    if (trainer->goal == WIRE__GOAL__GOAL_MEASURE)
        clips_remove_last(&trainer->clips);
    trainer->gradients_fixed = trainer->clips.count > 0;
    trainer_set_phase(trainer, PHASE_IDLE);
}

/* Handles a call that is declined because this trainer has just joined, and the other members are
 * doing something else. The call goes on, but only to get the job's weights. */
static void on_declined(struct trainer *trainer, const Wire__Decision *decision)
{
    void_push(trainer);
    trainer->owes_collected = true;
    trainer_set_phase(trainer, PHASE_STARTING);

    if (goal_takes_gradients(trainer->goal)) {
        status_set(&trainer->result.refusal, CODE_REJOINED,
                   "rank %u joined job '%s' just as the others replaced its weights or state, or "
                   "reduced their gradients, so this call was not made; go on from the job's step",
                   trainer->setup.rank, trainer->setup.job);
        trainer->result.applied = false;
        trainer->result.rank_count = 0;
        forget_clips(trainer);
        sampler_give_up(&trainer->sampler);
        /* By sitting out the other members' next round, the trainer receives their weights. */
        trainer->goal = WIRE__GOAL__GOAL_SIT_OUT;
        return;
    }

    log_line(&trainer->setup.log, LOG_WARNING,
             "rank %u has joined job '%s' while others train it, so its own %s not loaded; it goes "
             "on from the job's step %" PRIu64,
             trainer->setup.rank, trainer->setup.job,
             trainer->goal == WIRE__GOAL__GOAL_LOAD ? "state is" : "weights are",
             trainer->result.step_count);
    trainer->result.declined = true;
    /* If the other members are making the same call, this one sits their round out. It then ends
     * when theirs do, which keeps the scripts in step. Otherwise it only pulls. */
    trainer->goal =
        decision->goal == trainer->goal ? WIRE__GOAL__GOAL_SIT_OUT : WIRE__GOAL__GOAL_UNSPECIFIED;
}

/* ---- Norms */

static bool on_norm(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    struct clips *clips = &trainer->clips;
    bool in_clip = trainer->goal == WIRE__GOAL__GOAL_MEASURE;
    bool in_step = trainer->goal == WIRE__GOAL__GOAL_STEP && !decision->passed_on;
    if (!(in_clip || in_step) || clips->applied == clips->count || decision->norm < 0)
        return fail_unexpected(status, frame, "with a norm that was not asked for, or is negative");

    /* An earlier clip has been measured again for this attempt, and the call has more to ask. */
    if (!decision->passed_on && !is_measuring_own_clip(trainer)) {
        clips_apply_norm(clips, decision->norm);
        trainer_set_phase(trainer, PHASE_STARTING);
        return true;
    }

    /* A norm that is passed on is from an earlier attempt. It is returned to the caller but not
     * applied, so the step will measure the clip again. */
    if (decision->passed_on)
        void_push(trainer);
    /* A clip that only measures is forgotten at once, since other members may not have made it. */
    if (isinf(clips->list[clips->count - 1]->max_norm))
        clips_remove_last(clips);
    else if (!decision->passed_on)
        clips_apply_norm(clips, decision->norm);
    trainer->result.norm = decision->norm;
    trainer_set_phase(trainer, PHASE_IDLE);
    return true;
}

/* ---- Comparisons */

/* Ends a reduce if every member has received the same mean, and otherwise starts it again. */
static bool finish_reduce(struct trainer *trainer, const Wire__Comparison *comparison,
                          struct status *status)
{
    if (comparison->n_silent_ranks > 0 || comparison->n_values > 1) {
        requests_new_call_id(trainer);
        trainer->goal = WIRE__GOAL__GOAL_REDUCE;
        trainer_set_phase(trainer, PHASE_STARTING);
        return true;
    }
    /* A NULL tells the caller that no member had a gradient for the tensor. */
    for (size_t i = 0; i < model_of(trainer)->count; i++)
        if (!bits_has(trainer->planned, i))
            trainer->means[i] = NULL;
    trainer_set_phase(trainer, PHASE_IDLE);
    return sampler_confirm_reduced(&trainer->sampler, status);
}

static bool on_comparison(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Comparison *comparison = frame->decision->comparison;
    if (!comparison || comparison->n_values > MAX_DISTINCT_VALUES)
        return fail_unexpected(status, frame, "with no comparison, or too long a one");
    uint32_t topic = TOPIC_MEAN_RECEIVED;
    if (!trainer->means)
        topic = ((const Wire__ComparedValue *)trainer->compared_value->body)->topic;
    if (comparison->topic != topic)
        return fail_unexpected(status, frame, "for another topic");
    if (trainer->means)
        return finish_reduce(trainer, comparison, status);
    trainer_set_phase(trainer, PHASE_IDLE);
    return true;
}

/* ---- Dispatch */

/* Handles the answer to a comparison, or to a store for which the lead opened no round. */
static bool on_decision_without_push(struct trainer *trainer, const Wire__Frame *frame,
                                     struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    if (!round_id_equal(frame_round_id(frame), trainer->asked))
        return fail_unexpected(status, frame, "for another round");
    bool compares = trainer->goal == WIRE__GOAL__GOAL_COMPARE;
    bool declined = decision->verdict == WIRE__DECISION__VERDICT__VERDICT_DECLINED;
    if (compares && decision->verdict == WIRE__DECISION__VERDICT__VERDICT_COMPARED)
        return on_comparison(trainer, frame, status);
    if (declined && decision->error) {
        on_refused(trainer, decision->error);
        return true;
    }
    if (!compares && (declined || decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)) {
        trainer->result.declined = declined;
        trainer_set_phase(trainer, PHASE_IDLE);
        return true;
    }
    return fail_unexpected(status, frame, "with an unknown verdict or goal");
}

/* Handles the Decision of a round that the trainer has pushed to, or is about to push to. */
static bool on_decision_after_push(struct trainer *trainer, const Wire__Frame *frame,
                                   struct status *status)
{
    const Wire__Decision *decision = frame->decision;
    /* A team waits for the Plan before it pushes, and these two answers can come in its place. */
    bool needs_no_vote =
        decision->verdict == WIRE__DECISION__VERDICT__VERDICT_DECLINED ||
        (decision->verdict == WIRE__DECISION__VERDICT__VERDICT_MEASURED && decision->passed_on);
    bool is_expected =
        trainer->phase == PHASE_PUSHING || (needs_no_vote && trainer->phase == PHASE_PLANNING);
    if (!is_expected || !round_id_equal(frame_round_id(frame), trainer->pushed))
        return fail_unexpected(status, frame, "for another round");
    switch (decision->verdict) {
    case WIRE__DECISION__VERDICT__VERDICT_MEASURED:
        return on_norm(trainer, frame, status);
    case WIRE__DECISION__VERDICT__VERDICT_DECLINED:
        if (decision->error)
            on_refused(trainer, decision->error);
        else
            on_declined(trainer, decision);
        return true;
    case WIRE__DECISION__VERDICT__VERDICT_ALL_OUT:
        on_all_out(trainer);
        return take_assignment(trainer, decision->assignment, status);
    default:
        return on_apply_or_skip(trainer, frame, status);
    }
}

bool decisions_on_decision(struct trainer *trainer, struct status *status)
{
    struct message *message = link_take(trainer->control.link);
    const Wire__Frame *frame = message_frame(message);
    const Wire__Decision *decision = frame->decision;
    uint32_t rank = trainer->setup.rank;
    bool ends_call = rank < decision->n_calls && decision->calls[rank] == trainer->call_id;
    bool ok = trainer->phase == PHASE_ASKING ? on_decision_without_push(trainer, frame, status)
                                             : on_decision_after_push(trainer, frame, status);

    /* A comparison, a norm or an error leaves no trace in the job's state. The trainer keeps it, so
     * that the lead can pass it on to a member that has lost its own copy. */
    if (ok && decision->verdict == WIRE__DECISION__VERDICT__VERDICT_COMPARED) {
        requests_forget_answers(trainer);
        trainer->comparison = message;
    } else if (ok && ends_call) {
        message_free(trainer->later_answer);
        trainer->later_answer = message;
    } else {
        message_free(message);
    }
    return ok;
}
