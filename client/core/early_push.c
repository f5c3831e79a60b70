#include "client/core/early_push.h"

#include <inttypes.h>
#include <string.h>

#include "client/core/push.h"
#include "common/base/bits.h"

enum {
    /* A training loop that edits its gradients will go on doing so, which calls for a long pause.
     * But the pause ends, so that one unusual step does not cost the early push for good. */
    STEPS_AFTER_WRONG_EARLY_PUSH = 1000
};

/* ---- Before the call */

bool trainer_wants_early_push(const struct trainer *trainer)
{
    /* A push names its weight first, and the next step's is not known until its call. */
    return trainer->control.tuning.early_push && !trainer->weight.is_given &&
           trainer->early_push.state != EARLY_PUSH_UNAVAILABLE &&
           trainer->setup.device->host_memory && !trainer->team_id &&
           trainer->result.step_count >= trainer->early_push.resume_step &&
           !optimizer_spec_trainer_steps_any(trainer->setup.spec);
}

static bool can_begin(const struct trainer *trainer)
{
    if (has_pushed(trainer) || !trainer_wants_early_push(trainer) ||
        own_member(trainer)->sitting_out || is_store_open(trainer))
        return false;
    if (is_lowest(trainer))
        return true;
    /* Only the lowest rank pushes buffers. If this trainer did so in the last step, it has stopped
     * being the lowest since, and the next step will not have the same tensors. */
    const struct model *model = model_of(trainer);
    for (size_t i = 0; i < model->count; i++)
        if (model->tensors[i]->buffer && bits_has(trainer->present, i))
            return false;
    return true;
}

static void begin(struct trainer *trainer, uint64_t now_ms)
{
    size_t count = model_of(trainer)->count;
    struct early_push *early_push = &trainer->early_push;
    trainer->pushed = trainer->control.open;
    trainer->push_is_void = false;
    clips_rewind(&trainer->clips);
    early_push->state = EARLY_PUSH_UNVERIFIED;
    early_push->first_ready = count;
    early_push->release_ms = now_ms + trainer->control.tuning.fusion_wait_ms;
    memset(early_push->provided, 0, bits_bytes(count));
    push_prepare(trainer, WIRE__GOAL__GOAL_STEP, trainer->present, NULL);
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_push_early(&trainer->channels[i]);
}

void trainer_push_early(struct trainer *trainer, size_t tensor, const void *elements,
                        uint64_t now_ms)
{
    if (trainer->phase != PHASE_IDLE || !trainer->control.last_open)
        return;
    if (can_begin(trainer))
        begin(trainer, now_ms);
    if (!is_pushing_early(trainer))
        return;
    bits_add(trainer->early_push.provided, tensor);
    if (model_of(trainer)->tensors[tensor]->buffer)
        trainer->exchange.weights[tensor] = (void *)elements;
    else
        trainer->exchange.gradients[tensor] = elements;
}

void early_push_release(struct trainer *trainer, uint64_t now_ms)
{
    struct early_push *early_push = &trainer->early_push;
    /* The backward pass makes the last tensors' gradients first. */
    while (early_push->first_ready > 0) {
        size_t tensor = early_push->first_ready - 1;
        if (bits_has(trainer->present, tensor) && !bits_has(early_push->provided, tensor))
            break;
        early_push->first_ready = tensor;
    }
    if (now_ms < early_push->release_ms && early_push->first_ready > 0)
        return;
    early_push->release_ms = now_ms + trainer->control.tuning.fusion_wait_ms;
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_release(&trainer->channels[i], early_push->first_ready);
}

/* ---- During the call */

static void take_back(struct trainer *trainer, const char *reason)
{
    log_line(&trainer->setup.log, LOG_INFO,
             "step %" PRIu64 " is pushed again, as %s after the early push; the next %d make none",
             trainer->result.step_count, reason, STEPS_AFTER_WRONG_EARLY_PUSH);
    trainer->early_push.resume_step = trainer->result.step_count + STEPS_AFTER_WRONG_EARLY_PUSH;
    push_take_back(trainer);
}

void early_push_begin_check(struct trainer *trainer)
{
    if (!has_pushed(trainer)) {
        push_stop_channels(trainer); /* The lead has given up the attempt that was pushed to. */
        return;
    }
    if (optimizer_spec_trainer_steps_any(trainer->setup.spec)) {
        take_back(trainer, "a tensor was given to the trainers' optimizer");
        return;
    }
    /* Nothing else needs `planned` until the Plan or the Decision, so it serves as scratch. */
    push_find_present(trainer, trainer->planned);
    if (memcmp(trainer->planned, trainer->present, bits_bytes(model_of(trainer)->count)) != 0) {
        take_back(trainer, "other tensors had gradients");
        return;
    }
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_release_all(&trainer->channels[i]);
    trainer_set_phase(trainer, PHASE_CHECKING_EARLY_PUSH);
}

bool early_push_poll_check(struct trainer *trainer, struct status *status)
{
    bool all_checked = true;
    bool all_match = true;
    for (uint32_t i = 0; i < trainer->channel_count; i++) {
        struct shard_channel *channel = &trainer->channels[i];
        if (!shard_channel_check_early_push(channel, status))
            return false;
        all_checked &= channel->unchecked == 0;
        all_match &= channel->checksum == 0;
    }
    if (!all_checked)
        return true;
    if (all_match)
        trainer->early_push.state = EARLY_PUSH_AVAILABLE;
    else
        take_back(trainer, "a gradient changed");
    trainer_set_phase(trainer, PHASE_STARTING);
    return true;
}
