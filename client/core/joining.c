/* From a JoinResponse to a route to every shard. The first answers Join. Others come whenever the
 * seats at the shards are gone, and each says how the job's state stands to what the trainer knows.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "client/core/state.h"
#include "common/base/address.h"
#include "common/base/bits.h"
#include "common/base/text.h"
#include "common/wire/methods.h"

enum {
    MAX_HEARTBEAT_PERIOD_MS = 1000,
    /* It calls the lead again at once, but no more often than this. */
    REDIAL_MS = 100,
};

void joining_begin(struct trainer *trainer)
{
    const struct trainer_setup *setup = &trainer->setup;
    const struct model *model = model_of(trainer);
    uint8_t trained[MAX_TENSORS / 8] = {0};
    for (size_t i = 0; i < model->count; i++)
        if (is_trained(trainer, i))
            bits_add(trained, i);
    Wire__Join join = WIRE__JOIN__INIT;
    join.protocol = PROTOCOL_VERSION;
    join.job = setup->job;
    join.rank = setup->rank;
    join.world_size = setup->world_size;
    join.resume = setup->resume;
    join.anonymous = setup->anonymous;
    join.member = trainer->control.member;
    join.returning = trainer->settled.epoch != 0;
    join.token = setup->token;
    join.process = setup->process;
    join.rule = setup->spec->rule->name;
    join.tensors = model->tensors;
    join.n_tensors = model->count;
    join.trained = (ProtobufCBinaryData){bits_bytes(model->count), trained};
    join.gradient_dtype = (Wire__Dtype)setup->dtypes.gradient;
    join.weight_dtype = (Wire__Dtype)setup->dtypes.weight;
    join.min_trainers = setup->min_trainers;
    join.device = setup->device->host_memory ? "cpu" : setup->device->description;
    join.gpu = setup->device->gpu;
    join.place = setup->collective ? setup->place : "";
    join.nccl_reason = setup->nccl_reason ? setup->nccl_reason : "";
    frame_send(trainer->control.link, (struct round_id){0}, &join.base, NULL);
}

bool joining_call_again(struct trainer *trainer, uint64_t now_ms, struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    struct control *control = &trainer->control;
    if (control->roster)
        log_line(&setup->log, LOG_WARNING, "rank %u lost the lead at %s (%s), and waits to go on",
                 setup->rank, setup->address, control->link->status.message);
    text_escape(control->lost, sizeof control->lost, control->link->status.message);
    message_free(control->roster);
    control->roster = NULL;
    joining_detach(trainer, true);
    if (is_collecting_weights(trainer))
        trainer->goal = WIRE__GOAL__GOAL_UNSPECIFIED;
    if (trainer->phase != PHASE_IDLE)
        trainer->phase = PHASE_JOINING;
    if (now_ms - control->dialled_ms < REDIAL_MS)
        return true;
    struct link *link = dialler_call(&setup->dialler, setup->address, &METHOD_CONTROL);
    if (!link)
        return fail_memory(status);
    link_close(control->link, NULL);
    control->link = link;
    control->dialled_ms = now_ms;
    control->beat_ms = 0;
    joining_begin(trainer);
    return true;
}

bool joining_equip(struct trainer *trainer, struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    size_t count = model_of(trainer)->count;
    struct counted_buffer *token = counted_buffer_new(0);
    trainer->exchange = (struct exchange){.model = model_of(trainer),
                                          .dtypes = setup->dtypes,
                                          .pass_fd = setup->pass_fd,
                                          .batch = batch_new(setup->device),
                                          .weights = calloc(count, sizeof(void *)),
                                          .gradients = calloc(count, sizeof(void *)),
                                          .refcount = token ? &token->refcount : NULL};
    trainer->present = calloc(bits_bytes(count), 1);
    trainer->planned = calloc(bits_bytes(count), 1);
    trainer->selected = calloc(bits_bytes(count), 1);
    trainer->with_gradients = calloc(bits_bytes(count), 1);
    trainer->store = (Wire__Store)WIRE__STORE__INIT;
    trainer->store.dropped = (ProtobufCBinaryData){bits_bytes(count), calloc(bits_bytes(count), 1)};
    trainer->early_push.offered = calloc(bits_bytes(count), 1);
    trainer->control.address = setup->address;
    trainer->control.tensor_count = count;
    trainer->control.period_ms = MAX_HEARTBEAT_PERIOD_MS;
    /* Each answer names who is late, so a short timeout needs several of them. */
    control_quicken(&trainer->control, setup->timeout_ms / 4);
    trainer->control.link = dialler_call(&setup->dialler, setup->address, &METHOD_CONTROL);
    if (!token || !trainer->exchange.batch || !trainer->exchange.weights ||
        !trainer->exchange.gradients || !trainer->present || !trainer->planned ||
        !trainer->selected || !trainer->with_gradients || !trainer->store.dropped.data ||
        !trainer->early_push.offered || !trainer->control.link)
        return fail_memory(status);
    return clips_init(&trainer->clips, count, status);
}

static bool open_channel(struct trainer *trainer, const Wire__JoinResponse *join_response,
                         uint32_t shard, struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    struct exchange *exchange = &trainer->exchange;
    const char *address = trainer->addresses[shard];
    if (!shard_layout_make(&exchange->layouts[exchange->shard_count++], exchange->model,
                           join_response->map, shard, status))
        return false;
    struct link *link = dialler_call(&setup->dialler, address, &METHOD_EXCHANGE);
    if (!link)
        return fail_memory(status);
    struct shard_channel *channel = &trainer->channels[trainer->channel_count++];
    *channel = (struct shard_channel){.shard = shard,
                                      .address = address,
                                      .exchange = exchange,
                                      .link = link,
                                      .layout = &exchange->layouts[shard]};
    shard_channel_attach(channel, join_response->session, join_response->gpus[shard]);
    return true;
}

/* The team goes first, since the device may be in its hands. */
void joining_detach(struct trainer *trainer, bool keep_regions)
{
    struct exchange *exchange = &trainer->exchange;
    struct device *device = trainer->setup.device;
    struct status ignored;
    team_free(trainer->team);
    trainer->team = exchange->team = NULL;
    trainer->team_id = 0;
    device_wait(device, device->ops->mark(device), &ignored);
    state_stream_close(&trainer->upload.stream);
    while (trainer->channel_count > 0) {
        struct shard_channel *channel = &trainer->channels[--trainer->channel_count];
        shard_channel_stop(channel);
        link_close(channel->link, NULL);
    }
    for (; exchange->shard_count > 0; exchange->shard_count--)
        shard_layout_free(&exchange->layouts[exchange->shard_count - 1]);
    free(trainer->channels);
    free(exchange->layouts);
    trainer->channels = NULL;
    exchange->layouts = NULL;
    trainer->channel_lost_ms = 0;
    trainer->reseating = trainer->early_push.begun = false;
    for (size_t i = 0; !keep_regions && i < 2; i++) {
        region_free(exchange->regions[i]);
        exchange->regions[i] = NULL;
    }
}

static bool check_join_response(const struct trainer *trainer, const Wire__Frame *frame,
                                struct status *status)
{
    const Wire__JoinResponse *join_response = frame->join_response;
    if (!map_check(join_response->map, model_of(trainer), status))
        return false;
    if (join_response->n_addresses != join_response->map->shards ||
        join_response->n_gpus != join_response->map->shards || !join_response->last ||
        join_response->last->n_ranks > MAX_TRAINERS)
        return fail_unexpected(status, frame,
                               "without a word on each shard and on the last outcome");
    return true;
}

/* Other members may be further on in the step than this trainer is. */
static void lose_standing(struct trainer *trainer)
{
    if (trainer->standing == WIRE__STANDING__STANDING_ESTABLISHED)
        trainer->standing = WIRE__STANDING__STANDING_REJOINED;
}

static void fall_behind(struct trainer *trainer, uint64_t step)
{
    lose_standing(trainer);
    status_set(
        &trainer->outcome.refusal, CODE_REJOINED,
        "job '%s' moved without rank %u, from step %" PRIu64 " to step %" PRIu64
        ": it was put out, or the job was restored or rolled back; go on from the job's step",
        trainer->setup.job, trainer->setup.rank, trainer->outcome.step_count, step);
    trainer->outcome.applied = false;
    trainer->outcome.rank_count = 0;
    message_free(trainer->progress);
    trainer->progress = NULL;
}

/* Works out what is left of the call in hand: all of it, or only to pull the weights. */
static bool catch_up(struct trainer *trainer, const Wire__Frame *frame, struct status *status)
{
    const Wire__Outcome *last = frame->join_response->last;
    struct outcome *outcome = &trainer->outcome;
    uint64_t step_count = outcome->step_count;
    bool ok = true;
    if (trainer->joining && frame->join_response->empty) {
        trainer->goal = WIRE__GOAL__GOAL_ASSIGN;
        return true;
    }
    if (trainer->pushed.epoch && round_id_equal(outcome_round_id(last), trainer->pushed) &&
        !round_id_equal(trainer->pushed, trainer->settled))
        note_work(trainer);
    bool known = trainer->joining || round_id_equal(outcome_round_id(last), trainer->settled);
    if (known && !trainer->joining && !is_collecting_weights(trainer))
        return true;
    if (!known && !round_id_equal(outcome_round_id(last), trainer->pushed)) {
        fall_behind(trainer, frame->step);
    } else if (!known && is_sitting_out(trainer) && frame->step != outcome->step_count + 1) {
        outcome->all_out = last->n_ranks == 0;
    } else if (!known && (trainer->goal == WIRE__GOAL__GOAL_STEP || is_sitting_out(trainer))) {
        for (outcome->rank_count = 0; outcome->rank_count < last->n_ranks; outcome->rank_count++)
            outcome->ranks[outcome->rank_count] = last->ranks[outcome->rank_count];
        ok = stepping_record(trainer, last->skipped ? "a gradient was not finite" : NULL, status);
    }
    /* Clips outlast an assignment of edits, but not their step. */
    if (frame->step != step_count || outcome->refusal.code == CODE_REJOINED)
        forget_clips(trainer);
    requests_forget_answers(trainer);
    trainer->goal = WIRE__GOAL__GOAL_UNSPECIFIED;
    trainer->settled = outcome_round_id(last);
    outcome->step_count = frame->step;
    return ok;
}

bool joining_on_join_response(struct trainer *trainer, struct status *status)
{
    const Wire__Frame *frame = link_peek(trainer->control.link);
    const Wire__JoinResponse *join_response = frame->join_response;
    if (!check_join_response(trainer, frame, status) || !catch_up(trainer, frame, status))
        return false;
    if (join_response->was_absent)
        lose_standing(trainer);
    trainer->owes_collected = true;
    /* A shard that the job has left behind may yet write to the regions. */
    joining_detach(trainer, trainer->outcome.refusal.code != CODE_REJOINED);
    message_free(trainer->join_response);
    trainer->join_response = link_take(trainer->control.link);
    message_free(trainer->control.roster);
    trainer->control.roster = NULL;
    trainer->pushed = (struct round_id){0};
    trainer->phase = PHASE_ATTACHING;
    /* A load may have undone the step whose progress it was. */
    if (trainer->progress && trainer_progress(trainer)->step > frame->step) {
        message_free(trainer->progress);
        trainer->progress = NULL;
    }
    const Wire__Progress *progress = trainer_fresh_progress(trainer);
    if (progress)
        frame_send(trainer->control.link, frame_round_id(frame), &progress->base, NULL);

    uint32_t shards = join_response->map->shards;
    if (!addresses_resolve(trainer->addresses, join_response->addresses, shards,
                           trainer->setup.address, status))
        return false;
    trainer->channels = calloc(shards, sizeof *trainer->channels);
    trainer->exchange.layouts = calloc(shards, sizeof *trainer->exchange.layouts);
    if (!trainer->channels || !trainer->exchange.layouts)
        return fail_memory(status);
    for (uint32_t shard = 0; shard < shards; shard++)
        if (!open_channel(trainer, join_response, shard, status))
            return false;
    return true;
}

/* Logs the routes that use `region`, or frees it if there are none. */
static void review_region(struct trainer *trainer, struct region **region, const char *name)
{
    uint32_t count = 0;
    const char *reason = "";
    for (uint32_t i = 0; i < trainer->channel_count; i++) {
        if (trainer->channels[i].region == *region && count++ == 0)
            reason = trainer->channels[i].reason;
    }
    if (count > 0) {
        log_line(&trainer->setup.log, LOG_INFO, "%u of %u shards are reached by %s%s%s", count,
                 trainer->channel_count, name, *reason ? ", because " : "", reason);
    } else {
        region_free(*region);
        *region = NULL;
    }
}

void joining_finish_attaching(struct trainer *trainer)
{
    const struct trainer_setup *setup = &trainer->setup;
    Wire__Path *list[MAX_SHARDS];
    Wire__Paths paths = WIRE__PATHS__INIT;
    for (paths.paths = list; paths.n_paths < trainer->channel_count; paths.n_paths++)
        list[paths.n_paths] = &trainer->channels[paths.n_paths].path;
    frame_send(trainer->control.link, trainer->control.open, &paths.base, NULL);

    log_line(&setup->log, LOG_INFO, "joined job '%s' at step %" PRIu64 " as rank %u of %u",
             setup->job, trainer->outcome.step_count, setup->rank, setup->world_size);
    if (trainer->joining && setup->resume && trainer->goal == WIRE__GOAL__GOAL_ASSIGN)
        /* With min_trainers, resume is the default, and so says nothing of what was expected. */
        log_line(&setup->log, setup->min_trainers ? LOG_INFO : LOG_WARNING,
                 "job '%s' is new at %s, so there is nothing to resume", setup->job,
                 setup->address);
    if (trainer->joining || trainer->goal == WIRE__GOAL__GOAL_UNSPECIFIED)
        stepping_note_lowest(trainer);
    struct region **regions = trainer->exchange.regions;
    if (regions[true])
        review_region(trainer, &regions[true], "device memory");
    if (regions[false])
        review_region(trainer, &regions[false], "shared memory");
    review_region(trainer, &(struct region *){NULL}, "gRPC");
    if (setup->nccl_reason)
        log_line(&setup->log, LOG_INFO, "NCCL is not used, because %s", setup->nccl_reason);
    trainer->phase = PHASE_RENDEZVOUSING;
}
