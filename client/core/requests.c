/* Tells the lead what the call in hand wants, and hears the answers that need no push: to a
 * comparison, and to a request to store. */
#include "client/core/state.h"
#include "common/bits.h"

void requests_send(struct trainer *trainer)
{
    const struct recipe *recipe = trainer->setup.recipe;
    size_t set_bytes = bits_bytes(recipe->model.count);
    const uint8_t none[MAX_TENSORS / 8] = {0};
    Wire__Claim mean_received = WIRE__CLAIM__INIT;
    mean_received.topic = TOPIC_MEAN_RECEIVED;
    Wire__Ready ready = WIRE__READY__INIT;
    ready.goal = trainer->goal;
    bool pushes = trainer->phase != PHASE_ASKING;
    ready.present = (ProtobufCBinaryData){set_bytes, pushes ? trainer->present : (uint8_t *)none};
    ready.nonfinite = trainer->overflowed;
    ready.comparisons = trainer->comparisons;
    if (!stamp_equal(trainer->compared, trainer->control.open))
        ready.last_comparison = (Wire__Comparison *)trainer_comparison(trainer);

    bool is_clipped = ready.goal == WIRE__GOAL__GOAL_MEASURE || ready.goal == WIRE__GOAL__GOAL_STEP;
    const struct clip *clip = is_clipped ? clips_advance(&trainer->clips) : NULL;
    if (clip) {
        ready.goal = WIRE__GOAL__GOAL_MEASURE;
        ready.norm_type = clip->norm_type;
        ready.selected = (ProtobufCBinaryData){set_bytes, trainer->clips.asked};
    } else if (ready.goal == WIRE__GOAL__GOAL_STEP) {
        recipe_fill(recipe, &ready);
        ready.scales = trainer->clips.scales;
        ready.n_scales = trainer->clips.shortens ? recipe->model.count : 0;
        ready.overflow = trainer->clips.overflow;
    } else if (ready.goal == WIRE__GOAL__GOAL_LOAD) {
        ready.record = &trainer->offering.record;
    } else if (ready.goal == WIRE__GOAL__GOAL_COMPARE) {
        ready.claim = trainer->means ? &mean_received : (Wire__Claim *)trainer->claim->body;
    } else if (ready.goal == WIRE__GOAL__GOAL_STORE) {
        ready.store = &trainer->store;
    } else if (trainer->selects) {
        ready.selected = (ProtobufCBinaryData){set_bytes, trainer->selected};
    }
    trainer->asked = trainer->control.open;
    frame_send(trainer->control.link, trainer->asked, &ready.base, NULL);
}

/* No member may return, and overwrite its gradient with the mean, until all have that: one that
 * loses a connection needs the others to push the same gradients again. */
void requests_confirm_mean(struct trainer *trainer)
{
    trainer->goal = WIRE__GOAL__GOAL_COMPARE;
    trainer->phase = PHASE_MUSTERING;
}

static void finish_reduce(struct trainer *trainer, const Wire__Comparison *comparison)
{
    if (comparison->n_silent_ranks > 0) {
        trainer->goal = WIRE__GOAL__GOAL_REDUCE;
        trainer->phase = PHASE_MUSTERING;
        return;
    }
    for (size_t i = 0; i < model_of(trainer)->count; i++)
        if (!bits_has(trainer->planned, i))
            trainer->means[i] = NULL;
}

static bool hear_comparison(struct trainer *trainer, struct status *status)
{
    const Wire__Frame *frame = link_peek(trainer->control.link);
    const Wire__Comparison *comparison = frame->decision->comparison;
    if (!comparison || comparison->n_values > MAX_DISTINCT_VALUES)
        return fail_unexpected(status, frame, "with no comparison, or too long a one");
    message_free(trainer->comparison);
    trainer->comparison = link_take(trainer->control.link);
    trainer->compared = trainer->asked;
    trainer->comparisons = comparison->number;
    trainer->phase = PHASE_IDLE;
    if (trainer->means)
        finish_reduce(trainer, comparison);
    return true;
}

bool requests_hear_answer(struct trainer *trainer, struct status *status)
{
    const Wire__Frame *frame = link_peek(trainer->control.link);
    const Wire__Decision *decision = frame->decision;
    if (!stamp_equal(frame_stamp(frame), trainer->asked))
        return fail_unexpected(status, frame, "for another round");
    bool compares = trainer->goal == WIRE__GOAL__GOAL_COMPARE;
    bool declined = decision->verdict == WIRE__DECISION__VERDICT__VERDICT_DECLINED;
    if (compares && decision->verdict == WIRE__DECISION__VERDICT__VERDICT_COMPARED)
        return hear_comparison(trainer, status);
    if (declined && decision->error) {
        stepping_refuse(trainer, decision->error);
    } else if (!compares &&
               (declined || decision->verdict == WIRE__DECISION__VERDICT__VERDICT_APPLY)) {
        trainer->outcome.declined = declined;
        trainer->phase = PHASE_IDLE;
    } else {
        return fail_unexpected(status, frame, "with an unknown verdict or goal");
    }
    link_skip(trainer->control.link);
    return true;
}

void requests_forget_comparison(struct trainer *trainer)
{
    message_free(trainer->comparison);
    trainer->comparison = NULL;
}

const Wire__Comparison *trainer_comparison(const struct trainer *trainer)
{
    return trainer->comparison ? message_frame(trainer->comparison)->decision->comparison : NULL;
}
