/* Early push: gradients leave as backward makes them, on the guess that they are final and that the
 * step will have the same tensors as the last.
 *
 * The lead hears nothing until the call, so no round can be decided on a guess. The call compares
 * it with what the caller then has, and takes a wrong one back as it would a clip. */
#include <inttypes.h>
#include <string.h>

#include "client/core/state.h"
#include "common/base/bits.h"

enum {
    /* A loop that edits its gradients will go on doing so, but one odd step should not cost more.
     */
    STEPS_AFTER_WRONG_EARLY_PUSH = 1000
};

bool trainer_takes_offers(const struct trainer *trainer)
{
    return trainer->control.tuning.early_push && trainer->early_push.possible &&
           trainer->setup.device->host_memory && !trainer->team_id &&
           trainer->outcome.step_count >= trainer->early_push.resume_step;
}

static void begin(struct trainer *trainer, uint64_t now_ms)
{
    const struct model *model = model_of(trainer);
    struct early_push *early_push = &trainer->early_push;
    /* Only the lowest rank's buffers count, and that may no longer be this one. */
    for (size_t i = 0; !is_lowest(trainer) && i < model->count; i++)
        if (model->tensors[i]->buffer && bits_has(trainer->present, i))
            return;
    trainer->pushed = trainer->control.open;
    trainer->discarded = false;
    clips_rewind(&trainer->clips);
    early_push->begun = true;
    early_push->first = model->count;
    early_push->release_ms = now_ms + trainer->control.tuning.fusion_wait_ms;
    memset(early_push->offered, 0, bits_bytes(model->count));
    stepping_load_exchange(trainer, WIRE__GOAL__GOAL_STEP, trainer->present, NULL);
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_push_early(&trainer->channels[i]);
}

void trainer_offer(struct trainer *trainer, size_t tensor, const void *elements, uint64_t now_ms)
{
    if (trainer->phase != PHASE_IDLE || !trainer->control.roster)
        return;
    if (!has_pushed(trainer) && trainer_takes_offers(trainer) && !own_entry(trainer)->sitting_out &&
        !is_store_open(trainer))
        begin(trainer, now_ms);
    if (!trainer->early_push.begun)
        return;
    bits_add(trainer->early_push.offered, tensor);
    if (model_of(trainer)->tensors[tensor]->buffer)
        trainer->exchange.weights[tensor] = (void *)elements;
    else
        trainer->exchange.gradients[tensor] = elements;
}

void early_push_release(struct trainer *trainer, uint64_t now_ms)
{
    struct early_push *early_push = &trainer->early_push;
    while (early_push->first > 0 && (bits_has(early_push->offered, early_push->first - 1) ||
                                     !bits_has(trainer->present, early_push->first - 1)))
        early_push->first--;
    if (now_ms < early_push->release_ms && early_push->first > 0)
        return;
    early_push->release_ms = now_ms + trainer->control.tuning.fusion_wait_ms;
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_release(&trainer->channels[i], early_push->first);
}

static void take_back(struct trainer *trainer, const char *why)
{
    log_line(&trainer->setup.log, LOG_INFO,
             "step %" PRIu64 " is pushed again, as %s after the early push; the next %d make none",
             trainer->outcome.step_count, why, STEPS_AFTER_WRONG_EARLY_PUSH);
    trainer->early_push.resume_step = trainer->outcome.step_count + STEPS_AFTER_WRONG_EARLY_PUSH;
    stepping_take_back(trainer);
    trainer->phase = PHASE_RENDEZVOUSING;
}

void early_push_begin_check(struct trainer *trainer)
{
    if (!has_pushed(trainer)) {
        stepping_stop_channels(trainer); /* its round has been given up */
        return;
    }
    stepping_find_present(trainer, trainer->planned);
    if (memcmp(trainer->planned, trainer->present, bits_bytes(model_of(trainer)->count)) != 0) {
        take_back(trainer, "other tensors had gradients");
        return;
    }
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_stop_early_push(&trainer->channels[i]);
    trainer->phase = PHASE_CHECKING;
}

bool early_push_check(struct trainer *trainer, struct status *status)
{
    bool done = true;
    bool right = true;
    for (uint32_t i = 0; i < trainer->channel_count; i++) {
        struct shard_channel *channel = &trainer->channels[i];
        if (!shard_channel_check_early_push(channel, status))
            return false;
        done &= channel->unchecked == 0;
        right &= channel->checksum == 0;
    }
    if (done && !right) {
        take_back(trainer, "a gradient changed");
    } else if (done) {
        trainer->early_push.begun = false;
        trainer->phase = PHASE_RENDEZVOUSING;
    }
    return true;
}
