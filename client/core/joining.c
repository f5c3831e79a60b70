/* From Join to a route to every shard. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/core/state.h"
#include "common/address.h"
#include "common/bits.h"

enum {
    MAX_HEARTBEAT_PERIOD_MS = 1000
};

void joining_begin(struct trainer *trainer)
{
    const struct trainer_setup *setup = &trainer->setup;
    const struct model *model = model_of(trainer);
    for (size_t i = 0; i < model->count; i++)
        if (is_trained(trainer, i))
            bits_add(trainer->present, i);
    Wire__Join join = WIRE__JOIN__INIT;
    join.protocol = PROTOCOL_VERSION;
    join.job = setup->job;
    join.rank = setup->rank;
    join.world_size = setup->world_size;
    join.resume = setup->resume;
    join.process = setup->process;
    join.rule = setup->recipe->rule->name;
    join.tensors = model->tensors;
    join.n_tensors = model->count;
    join.trained = (ProtobufCBinaryData){bits_bytes(model->count), trainer->present};
    join.gradient_dtype = (Wire__Dtype)setup->dtypes.gradient;
    join.weight_dtype = (Wire__Dtype)setup->dtypes.weight;
    join.min_trainers = setup->min_trainers;
    join.device = setup->device->host_memory ? "cpu" : setup->device->description;
    join.gpu = setup->device->gpu;
    join.place = setup->collective ? setup->place : "";
    join.nccl_reason = setup->nccl_reason ? setup->nccl_reason : "";
    frame_send(trainer->control.link, (struct stamp){0}, &join.base, NULL);
    trainer->phase = PHASE_JOINING;
}

bool joining_equip(struct trainer *trainer, struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    size_t count = model_of(trainer)->count;
    struct parcel *token = parcel_new(0);
    trainer->batch.device = setup->device;
    trainer->depot = (struct depot){.model = model_of(trainer),
                                    .dtypes = setup->dtypes,
                                    .hand_over = setup->hand_over,
                                    .batch = &trainer->batch,
                                    .weights = calloc(count, sizeof(void *)),
                                    .gradients = calloc(count, sizeof(void *)),
                                    .loan = token ? &token->loan : NULL};
    trainer->present = calloc(bits_bytes(count), 1);
    trainer->planned = calloc(bits_bytes(count), 1);
    trainer->control.address = setup->address;
    trainer->control.period_ms = MAX_HEARTBEAT_PERIOD_MS;
    /* Each answer names who is late, so a short timeout needs several of them. */
    control_quicken(&trainer->control, setup->timeout_ms / 4);
    trainer->control.link = setup->dial(setup->dial_context, setup->address, true);
    return (token && trainer->depot.weights && trainer->depot.gradients && trainer->present &&
            trainer->planned && trainer->control.link) ||
           fail_memory(status);
}

static bool open_route(struct trainer *trainer, const Wire__Welcome *welcome, uint32_t shard,
                       struct status *status)
{
    const struct trainer_setup *setup = &trainer->setup;
    struct depot *depot = &trainer->depot;
    const char *address = shard == 0 ? setup->address : welcome->addresses[shard];
    if (!address_check(address, status) || !share_make(&depot->shares[depot->shard_count++],
                                                       depot->model, welcome->map, shard, status))
        return false;
    struct link *link = setup->dial(setup->dial_context, address, false);
    if (!link)
        return fail_memory(status);
    struct route *route = &trainer->routes[trainer->route_count++];
    *route = (struct route){.shard = shard,
                            .address = address,
                            .depot = depot,
                            .link = link,
                            .share = &depot->shares[shard]};
    route_attach(route, welcome->member, welcome->gpus[shard]);
    return true;
}

bool joining_hear_welcome(struct trainer *trainer, struct status *status)
{
    trainer->welcome = link_take(trainer->control.link);
    const Wire__Frame *frame = message_frame(trainer->welcome);
    const Wire__Welcome *welcome = frame->welcome;
    if (!map_check(welcome->map, model_of(trainer), status))
        return false;
    uint32_t shards = welcome->map->shards;
    if (welcome->n_addresses != shards || welcome->n_gpus != shards ||
        welcome->assigned.len != bits_bytes(model_of(trainer)->count))
        return fail_unexpected(status, frame, "without a word on each shard and tensor");
    trainer->routes = calloc(shards, sizeof *trainer->routes);
    trainer->depot.shares = calloc(shards, sizeof *trainer->depot.shares);
    if (!trainer->routes || !trainer->depot.shares)
        return fail_memory(status);
    for (uint32_t shard = 0; shard < shards; shard++)
        if (!open_route(trainer, welcome, shard, status))
            return false;
    for (size_t i = 0; !welcome->empty && i < model_of(trainer)->count; i++)
        if (!bits_has(welcome->assigned.data, i))
            trainer->depot.weights[i] = NULL;
    trainer->outcome.step_count = frame->step;
    trainer->goal = welcome->empty ? WIRE__GOAL__GOAL_ASSIGN : WIRE__GOAL__GOAL_UNSPECIFIED;
    trainer->phase = PHASE_ATTACHING;
    return true;
}

/* Logs the routes that use `region`, or frees it if there are none. */
static void review_region(struct trainer *trainer, struct region **region, const char *name)
{
    uint32_t count = 0;
    const char *reason = "";
    for (uint32_t i = 0; i < trainer->route_count; i++) {
        if (trainer->routes[i].region == *region && count++ == 0)
            reason = trainer->routes[i].reason;
    }
    if (count > 0) {
        log_line(&trainer->setup.log, LOG_INFO, "%u of %u shards are reached by %s%s%s", count,
                 trainer->route_count, name, *reason ? ", because " : "", reason);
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
    for (paths.paths = list; paths.n_paths < trainer->route_count; paths.n_paths++)
        list[paths.n_paths] = &trainer->routes[paths.n_paths].path;
    frame_send(trainer->control.link, trainer->control.open, &paths.base, NULL);

    log_line(&setup->log, LOG_INFO, "joined job '%s' at step %" PRIu64 " as rank %u of %u",
             setup->job, trainer->outcome.step_count, setup->rank, setup->world_size);
    if (setup->resume && trainer->goal == WIRE__GOAL__GOAL_ASSIGN)
        /* With min_trainers, resume is the default, and so says nothing of what was expected. */
        log_line(&setup->log, setup->min_trainers ? LOG_INFO : LOG_WARNING,
                 "job '%s' is new at %s, so there is nothing to resume", setup->job,
                 setup->address);
    struct region **regions = trainer->depot.regions;
    if (regions[true])
        review_region(trainer, &regions[true], "device memory");
    if (regions[false])
        review_region(trainer, &regions[false], "shared memory");
    review_region(trainer, &(struct region *){NULL}, "gRPC");
    if (setup->nccl_reason)
        log_line(&setup->log, LOG_INFO, "NCCL is not used, because %s", setup->nccl_reason);
    trainer->phase = PHASE_MUSTERING;
}
