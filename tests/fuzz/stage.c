#include "tests/fuzz/stage.h"

#include <string.h>

#include "common/model/map.h"
#include "common/wire/methods.h"
#include "server/lead/lead.h"
#include "server/shard/shard.h"
#include "tests/fuzz/shelf.h"
#include "tests/fuzz/tap.h"

enum {
    LEASE_MS = 1000,
    MAX_REQUESTS = 256,
    MAX_TURNS = 20000,
    MEMORY_BYTES = 1 << 20,
};

static const char *const ADDRESSES[STAGE_SHARDS] = {"s:1", "s:2"};

struct stage stage;

static struct {
    uint32_t count;
    struct storage storage;
    uint64_t save_every_steps;
    struct tuner_setup tuner;
    uint64_t draws;
    struct budget budget;
    struct lead *lead;
    struct shard *shards[STAGE_SHARDS];
    uint64_t dialled_ms[STAGE_SHARDS];
    size_t request_count;
    struct link *requests[MAX_REQUESTS]; /* oldest first */
} servers;

/* The linker sends the lead here, so that a small model has several buckets. */
__typeof__(map_make) __real_map_make, __wrap_map_make;

Wire__Map *__wrap_map_make(const struct model *model, const uint8_t *trained, uint32_t shards)
{
    Wire__Map *map = __real_map_make(model, trained, shards);
    if (map)
        map->bucket_elements = CHUNK_ELEMENTS;
    return map;
}

/* Small numbers, so that an edit can turn one seat, ticket or epoch into another. */
static uint64_t count_up(void *context)
{
    (void)context;
    return ++servers.draws;
}

void stage_outrun_early_pushes(void)
{
    servers.draws += UINT64_C(0x9e3779b97f4a7c15);
}

static void check_line(void *context, enum log_level level, const char *line)
{
    (void)context, (void)level;
    trace("logged: %s", line);
    ensure(!strpbrk(line, "\n\33"));
}

/* ---- Calls */

static struct shard *shard_at(const char *address)
{
    for (uint32_t i = 0; i < STAGE_SHARDS; i++)
        if (!*address || strcmp(address, ADDRESSES[i]) == 0)
            return servers.shards[i];
    return NULL;
}

struct link *stage_dial(void *context, const char *address, const struct rpc_method *method)
{
    (void)context;
    static const struct status nobody = {CODE_UNAVAILABLE, "nobody is there"};
    struct link *acceptor;
    struct link *dialler = tap_pair(method, &acceptor);
    if (method != &METHOD_EXCHANGE)
        lead_accept(servers.lead, acceptor, method);
    else if (shard_at(address))
        shard_accept(shard_at(address), acceptor);
    else
        link_close(acceptor, &nobody);
    return dialler;
}

bool stage_hand_over(const char *socket, const struct fd_passing *fd_passing, struct status *status)
{
    if (!shard_at(socket))
        return fail(status, CODE_NOT_FOUND, "the shard is elsewhere");
    if (fd_passing->descriptor >= 0)
        shard_offer_region(shard_at(socket), fd_passing);
    return true;
}

static struct link *call_shelf(void *context)
{
    (void)context;
    struct link *link;
    ensure(servers.request_count < MAX_REQUESTS &&
           link_pair(&wire__frame__descriptor, &wire__frame__descriptor, &link,
                     &servers.requests[servers.request_count++]));
    return link;
}

/* ---- Servers */

static void follow(uint32_t index)
{
    shard_follow(servers.shards[index], stage_dial(NULL, "", &METHOD_FOLLOW));
    servers.dialled_ms[index] = stage.now_ms;
}

static void start(uint32_t index)
{
    struct log log = {check_line, NULL};
    struct entropy entropy = {count_up, NULL};
    if (index == 0)
        servers.lead = lead_new(&(struct lead_setup){.shards = servers.count,
                                                     .lease_ms = LEASE_MS,
                                                     .log = log,
                                                     .entropy = entropy,
                                                     .dialler = {stage_dial, NULL},
                                                     .storage = servers.storage,
                                                     .save_every_steps = servers.save_every_steps,
                                                     .tuner = servers.tuner});
    servers.shards[index] = shard_new(&(struct shard_setup){.index = index,
                                                            .shards = servers.count,
                                                            .address = ADDRESSES[index],
                                                            .socket = ADDRESSES[index],
                                                            .device = stage.device,
                                                            .host = stage.device,
                                                            .storage = servers.storage,
                                                            .log = log,
                                                            .entropy = entropy,
                                                            .budget = &servers.budget});
    ensure(servers.lead && servers.shards[index]);
    follow(index);
}

static void stop(uint32_t index)
{
    if (index == 0)
        lead_free(servers.lead);
    shard_free(servers.shards[index]);
}

void stage_kill(uint32_t shard)
{
    stop(shard % servers.count);
    start(shard % servers.count);
}

void stage_retire(uint32_t shard)
{
    shard_drain(servers.shards[shard % servers.count], stage.now_ms);
}

void stage_begin(uint8_t setting)
{
    struct status status;
    if (!stage.device)
        stage.device = device_open("cpu", 1, &status);
    ensure(stage.device);
    stage.now_ms = 1000000;
    stage.device->slice_elements = setting & 8 ? 1 : BUCKET_ELEMENTS;
    memset(&servers, 0, sizeof servers);
    servers.count = setting & 1 ? 1 : STAGE_SHARDS;
    servers.storage.call = setting & 2 ? NULL : call_shelf;
    servers.save_every_steps = (setting & 6) == 4 ? 2 : 0;
    servers.tuner.early = (enum early)(EARLY_BOTH - (setting >> 4 & 7) % (EARLY_BOTH + 1));
    servers.tuner.fusion_bytes = setting & 64 ? 0 : CHUNK_ELEMENTS * sizeof(float);
    servers.budget.limit_bytes = MEMORY_BYTES;
    for (uint32_t i = 0; i < servers.count; i++)
        start(i);
}

void stage_end(void)
{
    for (size_t i = 0; i < STAGE_ACTORS; i++)
        actor_do(i, DEED_DIE, 0);
    for (uint32_t i = 0; i < servers.count; i++)
        stop(i);
    while (servers.request_count > 0)
        link_close(servers.requests[--servers.request_count], NULL);
    ensure(servers.budget.spent_bytes == 0);
    memory_store_clear();
    tap_clear();
}

/* ---- Polling */

static bool poll_cores(void)
{
    bool active = lead_poll(servers.lead, stage.now_ms);
    for (uint32_t i = 0; i < servers.count; i++) {
        active |= shard_poll(servers.shards[i], stage.now_ms);
        if (shard_drained(servers.shards[i]))
            stage_kill(i);
        else if (shard_lead_lost(servers.shards[i]) && servers.dialled_ms[i] < stage.now_ms)
            follow(i);
    }
    return actors_poll() || active;
}

/* One quiet turn is not enough: a core may have sent something and had nothing more to do. */
static void settle(bool (*turn)(void))
{
    for (int turns = 0, quiet = 0; quiet < 2; turns++) {
        ensure(turns < MAX_TURNS);
        quiet = turn() ? 0 : quiet + 1;
    }
}

static void settle_cores(void)
{
    settle(poll_cores);
}

bool stage_turn(void)
{
    if (servers.request_count == 0)
        return poll_cores();
    struct link *request = servers.requests[0];
    memmove(servers.requests, servers.requests + 1, --servers.request_count * sizeof(void *));
    shelf_serve(request, settle_cores);
    poll_cores();
    return true;
}

void stage_settle(void)
{
    settle(stage_turn);
}
