#include "client/core/requests.h"

#include <math.h>

#include "common/base/bits.h"
#include "common/base/checksum.h"

void requests_new_call_id(struct trainer *trainer)
{
    const uint64_t seed[] = {trainer->setup.token, trainer->setup.rank, trainer->call_id};
    trainer->call_id = XXH3_64bits(seed, sizeof seed) | 1;
}

static bool awaits_weights(const struct trainer *trainer)
{
    switch (trainer->phase) {
    case PHASE_IDLE:
        return false;
    case PHASE_COLLECTING:
        /* A step that has all its weights may stay in this phase until the caller needs them. */
        return !trainer_has_weights(trainer, model_of(trainer)->count);
    case PHASE_ALL_GATHERING:
        return true;
    default:
        return is_only_pulling(trainer);
    }
}

void requests_send_collected(struct trainer *trainer)
{
    if (!trainer->owes_collected || !trainer->control.last_open || trainer->setup.world_size == 1 ||
        awaits_weights(trainer))
        return;
    trainer->owes_collected = false;
    Wire__Collected collected = WIRE__COLLECTED__INIT;
    collected.standing = trainer->standing;
    frame_send(trainer->control.link, trainer->settled, &collected.base, NULL);
}

/* Returns the kept Decision that the lead may need to pass on, or NULL. One from the open attempt
 * is not needed, because a member that lost it can only ask again in a later attempt. */
static Wire__Decision *find_last_answer(const struct trainer *trainer)
{
    const struct message *answer =
        trainer->later_answer ? trainer->later_answer : trainer->comparison;
    if (!answer || round_id_equal(frame_round_id(message_frame(answer)), trainer->control.open))
        return NULL;
    return message_frame(answer)->decision;
}

/* Makes `ready` ask for the norm of the next clip or, if no clip is left, for the step. `wire_clip`
 * is storage for `ready` to point to. */
static void ask_for_norm_or_step(struct trainer *trainer, Wire__Ready *ready, Wire__Clip *wire_clip)
{
    struct clips *clips = &trainer->clips;
    const struct clip *clip = clips_advance(clips);
    ready->scales = clips->scales;
    ready->n_scales = clips->any_scaled ? clips->tensor_count : 0;
    if (!clip) {
        optimizer_spec_fill(trainer->setup.spec, ready);
        ready->overflow = clips->overflow;
        return;
    }
    wire_clip->index = (uint32_t)clips->applied;
    wire_clip->only_measures = isinf(clip->max_norm) != 0;
    wire_clip->ends_call = is_measuring_own_clip(trainer);
    ready->goal = WIRE__GOAL__GOAL_MEASURE;
    ready->clip = wire_clip;
    ready->norm_type = clip->norm_type;
    ready->selected = (ProtobufCBinaryData){ready->present.len, (uint8_t *)clip->tensors};
}

void requests_send_ready(struct trainer *trainer)
{
    static const uint8_t no_tensors[MAX_TENSORS / 8];
    size_t set_bytes = bits_bytes(model_of(trainer)->count);
    const uint8_t *present = trainer->phase == PHASE_ASKING ? no_tensors : trainer->present;
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = trainer->goal;
    ready.present = (ProtobufCBinaryData){set_bytes, (uint8_t *)present};
    ready.nonfinite = trainer->overflowed;
    ready.call = trainer->call_id;
    ready.last_answer = find_last_answer(trainer);

    Wire__GradientWeight weight;
    if (goal_takes_gradients(trainer->goal))
        ready.weight = gradient_weight_describe(trainer->weight, &weight);

    Wire__Clip clip = WIRE__CLIP__INIT;
    Wire__ComparedValue mean_received = WIRE__COMPARED_VALUE__INIT;
    switch (trainer->goal) {
    case WIRE__GOAL__GOAL_MEASURE:
    case WIRE__GOAL__GOAL_STEP:
        ask_for_norm_or_step(trainer, &ready, &clip);
        break;
    case WIRE__GOAL__GOAL_LOAD:
        ready.record = &trainer->upload.record;
        break;
    case WIRE__GOAL__GOAL_COMPARE:
        if (trainer->means) {
            mean_received.topic = TOPIC_MEAN_RECEIVED;
            mean_received.value =
                (ProtobufCBinaryData){sizeof trainer->reduced, (uint8_t *)&trainer->reduced};
            ready.compared_value = &mean_received;
        } else {
            ready.compared_value = (Wire__ComparedValue *)trainer->compared_value->body;
        }
        break;
    case WIRE__GOAL__GOAL_STORE:
        ready.store = &trainer->store;
        break;
    default:
        if (trainer->has_selection)
            ready.selected = (ProtobufCBinaryData){set_bytes, trainer->selected};
    }

    Wire__Batches batches;
    bool tells_of_batches = ready.goal == WIRE__GOAL__GOAL_STEP ||
                            ready.goal == WIRE__GOAL__GOAL_REDUCE || is_sitting_out(trainer);
    if (tells_of_batches && sampler_describe(&trainer->sampler, &batches))
        ready.batches = &batches;
    /* With a weight of 0, the trainer's mean reaches the step only through an optimizer of its own.
     * If the members that do push that mean are lost, their samples must go out again. */
    if (has_zero_weight(trainer) && !optimizer_spec_trainer_steps_any(trainer->setup.spec))
        batches.n_reduced = 0;

    Wire__OptimizerState state = WIRE__OPTIMIZER_STATE__INIT;
    const Wire__OptimizerState *given = optimizer_source_state(&trainer->exchange.optimizer);
    if (given && (goal_pushes_optimizer_state(ready.goal) || ready.goal == WIRE__GOAL__GOAL_LOAD)) {
        ready.optimizer_state = &state;
        if (gives_optimizer_state(trainer))
            state = *given;
    }

    /* A Collected that is owed must reach the lead before the next Ready. */
    requests_send_collected(trainer);
    trainer->asked = trainer->control.open;
    frame_send(trainer->control.link, trainer->asked, &ready.base, NULL);
}

void requests_confirm_mean(struct trainer *trainer)
{
    trainer->reduced = trainer->exchange.round_id;
    trainer->goal = WIRE__GOAL__GOAL_COMPARE;
    trainer_set_phase(trainer, PHASE_STARTING);
}

void requests_forget_answers(struct trainer *trainer)
{
    message_free(trainer->comparison);
    message_free(trainer->later_answer);
    trainer->comparison = NULL;
    trainer->later_answer = NULL;
}
