/* Tells the lead what the call in hand wants, and hears its answers. Those that end several
 * members' calls are kept, for the lead to pass on to a member that has lost its own copy. */
#include <math.h>

#include "client/core/state.h"
#include "common/base/bits.h"
#include "common/base/checksum.h"

/* ---- Asking */

void requests_name_call(struct trainer *trainer)
{
    const uint64_t seed[] = {trainer->setup.token, trainer->setup.rank, trainer->call};
    trainer->call = XXH3_64bits(seed, sizeof seed) | 1;
}

static bool awaits_weights(const struct trainer *trainer)
{
    if (trainer->phase == PHASE_IDLE)
        return false;
    /* A step may be left in this phase until the caller next needs its weights. */
    if (trainer->phase == PHASE_COLLECTING)
        return !trainer_has_weights(trainer, model_of(trainer)->count);
    return trainer->phase > PHASE_COLLECTING || trainer->goal == WIRE__GOAL__GOAL_UNSPECIFIED;
}

void requests_report_collected(struct trainer *trainer)
{
    if (!trainer->owes_collected || !trainer->control.roster || trainer->setup.world_size == 1 ||
        awaits_weights(trainer))
        return;
    trainer->owes_collected = false;
    Wire__Collected collected = WIRE__COLLECTED__INIT;
    collected.standing = trainer->standing;
    frame_send(trainer->control.link, trainer->settled, &collected.base, NULL);
}

/* No member can have lost an answer, and asked again, in the attempt that it was given in. */
static Wire__Decision *find_answer_to_offer(const struct trainer *trainer)
{
    const struct message *answer =
        trainer->later_answer ? trainer->later_answer : trainer->comparison;
    if (!answer || round_id_equal(frame_round_id(message_frame(answer)), trainer->control.open))
        return NULL;
    return message_frame(answer)->decision;
}

/* Asks for the norm of the next clip or, if none is left, for the step. `about` is room for the
 * request to point to. */
static void ask_for_norm_or_step(struct trainer *trainer, Wire__Ready *ready, Wire__Clip *about)
{
    struct clips *clips = &trainer->clips;
    const struct clip *clip = clips_advance(clips);
    ready->scales = clips->scales;
    ready->n_scales = clips->shortens ? clips->tensor_count : 0;
    if (!clip) {
        optimizer_spec_fill(trainer->setup.spec, ready);
        ready->overflow = clips->overflow;
        return;
    }
    about->index = (uint32_t)clips->applied;
    about->only_measures = isinf(clip->max_norm) != 0;
    about->ends_call = is_last_clip(trainer);
    ready->goal = WIRE__GOAL__GOAL_MEASURE;
    ready->clip = about;
    ready->norm_type = clip->norm_type;
    ready->selected = (ProtobufCBinaryData){ready->present.len, (uint8_t *)clip->tensors};
}

void requests_send(struct trainer *trainer)
{
    size_t set_bytes = bits_bytes(model_of(trainer)->count);
    static const uint8_t none[MAX_TENSORS / 8];
    Wire__Clip clip = WIRE__CLIP__INIT;
    Wire__ComparedValue mean_received = WIRE__COMPARED_VALUE__INIT;
    mean_received.topic = TOPIC_MEAN_RECEIVED;
    mean_received.value =
        (ProtobufCBinaryData){sizeof trainer->reduced, (uint8_t *)&trainer->reduced};
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = trainer->goal;
    bool pushes = trainer->phase != PHASE_ASKING;
    ready.present = (ProtobufCBinaryData){set_bytes, pushes ? trainer->present : (uint8_t *)none};
    ready.nonfinite = trainer->overflowed;
    ready.call = trainer->call;
    ready.last_answer = find_answer_to_offer(trainer);
    if (ready.goal == WIRE__GOAL__GOAL_MEASURE || ready.goal == WIRE__GOAL__GOAL_STEP)
        ask_for_norm_or_step(trainer, &ready, &clip);
    else if (ready.goal == WIRE__GOAL__GOAL_LOAD)
        ready.record = &trainer->upload.record;
    else if (ready.goal == WIRE__GOAL__GOAL_COMPARE)
        ready.compared_value =
            trainer->means ? &mean_received : (Wire__ComparedValue *)trainer->claim->body;
    else if (ready.goal == WIRE__GOAL__GOAL_STORE)
        ready.store = &trainer->store;
    else if (trainer->selects)
        ready.selected = (ProtobufCBinaryData){set_bytes, trainer->selected};
    requests_report_collected(trainer);
    trainer->asked = trainer->control.open;
    frame_send(trainer->control.link, trainer->asked, &ready.base, NULL);
}

/* No member may return, and overwrite its gradient with the mean, until all have that: one that
 * loses a connection needs the others to push the same gradients again. */
void requests_confirm_mean(struct trainer *trainer)
{
    trainer->reduced = trainer->exchange.round_id;
    trainer->goal = WIRE__GOAL__GOAL_COMPARE;
    trainer->phase = PHASE_RENDEZVOUSING;
}

/* ---- Hearing */

/* The reduce is made again unless every member has received the same mean. */
static void finish_reduce(struct trainer *trainer, const Wire__Comparison *comparison)
{
    if (comparison->n_silent_ranks > 0 || comparison->n_values > 1) {
        requests_name_call(trainer);
        trainer->goal = WIRE__GOAL__GOAL_REDUCE;
        trainer->phase = PHASE_RENDEZVOUSING;
        return;
    }
    for (size_t i = 0; i < model_of(trainer)->count; i++)
        if (!bits_has(trainer->planned, i))
            trainer->means[i] = NULL;
}

static bool on_comparison(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Comparison *comparison = frame->decision->comparison;
    if (!comparison || comparison->n_values > MAX_DISTINCT_VALUES)
        return fail_unexpected(status, frame, "with no comparison, or too long a one");
    uint32_t topic = trainer->means ? TOPIC_MEAN_RECEIVED
                                    : ((const Wire__ComparedValue *)trainer->claim->body)->topic;
    if (comparison->topic != topic)
        return fail_unexpected(status, frame, "for another topic");
    trainer->phase = PHASE_IDLE;
    if (trainer->means)
        finish_reduce(trainer, comparison);
    return true;
}

/* Hears the answer to a comparison, or one to a store that needed no round. */
static bool on_without_push(struct trainer *trainer, const Wire__Frame *frame,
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
        stepping_refuse(trainer, decision->error);
    } else if (!compares &&
               (declined || decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)) {
        trainer->outcome.declined = declined;
        trainer->phase = PHASE_IDLE;
    } else {
        return fail_unexpected(status, frame, "with an unknown verdict or goal");
    }
    return true;
}

bool requests_on_decision(struct trainer *trainer, struct status *status)
{
    struct message *message = link_take(trainer->control.link);
    const Wire__Frame *frame = message_frame(message);
    const Wire__Decision *decision = frame->decision;
    uint32_t rank = trainer->setup.rank;
    bool ends_call = rank < decision->n_calls && decision->calls[rank] == trainer->call;
    bool ok = trainer->phase == PHASE_ASKING ? on_without_push(trainer, frame, status)
                                             : stepping_on_decision(trainer, frame, status);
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

void requests_forget_answers(struct trainer *trainer)
{
    message_free(trainer->comparison);
    message_free(trainer->later_answer);
    trainer->comparison = trainer->later_answer = NULL;
}

const Wire__Comparison *trainer_comparison(const struct trainer *trainer)
{
    return trainer->comparison ? message_frame(trainer->comparison)->decision->comparison : NULL;
}
