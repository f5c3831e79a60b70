#include "client/core/collect.h"

#include <string.h>

#include "common/base/bits.h"

/* Starts every channel on writing the `planned` tensors to the caller's memory. */
static void start_channels(struct trainer *trainer, bool pull)
{
    trainer->exchange.written = trainer->planned;
    trainer->exchange.means = trainer->goal == WIRE__GOAL__GOAL_REDUCE ? trainer->means : NULL;
    trainer_set_phase(trainer, PHASE_COLLECTING);
    for (uint32_t i = 0; i < trainer->channel_count; i++)
        shard_channel_collect(&trainer->channels[i], pull);
}

void collect_begin(struct trainer *trainer)
{
    trainer->exchange.round_id = trainer->pushed;
    trainer->exchange.present = trainer->planned;
    start_channels(trainer, false);
}

void collect_begin_pull(struct trainer *trainer)
{
    const struct model *model = model_of(trainer);
    const uint8_t *assigned = assigned_tensors(trainer);
    for (size_t i = 0; trainer->is_first_call && i < model->count; i++) {
        if (trainer->exchange.weights[i] && model->tensors[i]->buffer && !bits_has(assigned, i))
            log_line(
                &trainer->setup.log, LOG_WARNING,
                "job '%s' has no value for '%s', as is so once a buffer has changed its shape; "
                "it keeps the model's, so load it if that is not right",
                trainer->setup.job, model->tensors[i]->name);
    }
    /* The shards send every tensor, but only the assigned ones are written. */
    memcpy(trainer->planned, assigned, bits_bytes(model->count));
    trainer->exchange.round_id = trainer->control.open;
    trainer->exchange.present = NULL;
    trainer->exchange.team = NULL;
    start_channels(trainer, true);
}

void collect_trim_region(const struct trainer *trainer)
{
    const struct exchange *exchange = &trainer->exchange;
    /* If the trainer or any shard is on a GPU, the region's pages may be pinned. */
    if (!exchange->host_region || !trainer->setup.device->host_memory)
        return;
    const Wire__JoinResponse *response = join_response_of(trainer);
    for (size_t shard = 0; shard < response->n_gpus; shard++)
        if (*response->gpus[shard])
            return;
    for (size_t i = 0; i < exchange->model->count; i++)
        if (!is_trained(trainer, i) && !trainer->setup.spec->tensor_is_buffer[i])
            region_trim(exchange->host_region, i, exchange->weights[i]);
}

bool trainer_has_weights(const struct trainer *trainer, size_t count)
{
    /* A team's weights are not whole until the all-gather is over. */
    if (trainer->phase != PHASE_COLLECTING || trainer->goal != WIRE__GOAL__GOAL_STEP ||
        trainer->exchange.team)
        return false;
    for (uint32_t i = 0; count > 0 && i < trainer->channel_count; i++)
        if (!shard_channel_has_collected(&trainer->channels[i], count))
            return false;
    return true;
}
