/* A server's loop, as in server/server.c, and a supervisor that starts another when it ends. */
#include <string.h>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/model/map.h"
#include "common/wire/methods.h"
#include "server/lead/lead.h"
#include "server/shard/shard.h"
#include "tests/simulator/cast.h"
#include "tests/simulator/network.h"

enum {
    REDIAL_MS = 100,
    REFUSED_REDIAL_MS = 2000,
    STOP_MS = 6000,
};

struct server {
    struct process process;
    uint32_t index;
    uint32_t port;
    uint32_t starts;
    uint64_t start_ms;
    struct shard *shard; /* NULL while it is down */
    struct lead *lead;
    uint64_t dialled_ms;
    Wire__Frame__BodyCase said; /* last */
};

static struct server servers[SHARDS];

/* The linker sends the lead here, so that a small model has several buckets. */
Wire__Map *__real_map_make(const struct model *model, const uint8_t *trained, uint32_t shards);
Wire__Map *__wrap_map_make(const struct model *model, const uint8_t *trained, uint32_t shards);

Wire__Map *__wrap_map_make(const struct model *model, const uint8_t *trained, uint32_t shards)
{
    Wire__Map *map = __real_map_make(model, trained, shards);
    if (map)
        map->bucket_elements = CHUNK_ELEMENTS;
    return map;
}

/* ---- Watching */

static void watch_frame(struct process *process, const Wire__Frame *frame)
{
    struct server *server = (struct server *)process;
    Wire__Frame__BodyCase kind = frame->body_case;
    if (kind == WIRE__FRAME__BODY_FAULT_REPORT)
        require(world.short_of_memory, "%s complains: %s", process->name,
                frame->fault_report->error->message);
    if (kind == WIRE__FRAME__BODY_VOTE && frame->vote->error)
        require(world.short_of_memory, "%s refuses: %s", process->name,
                frame->vote->error->message);
    if (kind == WIRE__FRAME__BODY_SNAPSHOTS && frame->snapshots->arrays.len > 0)
        note(SEEN_KEPT);
    if (kind == WIRE__FRAME__BODY_COMMIT_LOAD && server->said == WIRE__FRAME__BODY_DECISION &&
        frame->attempt == 0)
        note(SEEN_REMINDER);
    if (kind == WIRE__FRAME__BODY_WEIGHTS && frame->weights->buckets > 0 &&
        frame->weights->kind != WIRE__WEIGHTS__KIND__KIND_FINAL)
        note(frame->weights->kind == WIRE__WEIGHTS__KIND__KIND_EARLY
                 ? SEEN_EARLY_WEIGHTS
                 : SEEN_EARLY_WEIGHTS_CONFIRMED);
    server->said = kind;
    if (server->lead)
        reference_on_lead(frame);
}

/* Every peer here follows the protocol, so none may be told that it does not. */
static void watch_hang_up(struct process *caller, const struct rpc_method *method,
                          const struct status *status)
{
    require(status->code != CODE_INTERNAL && !strstr(status->message, "unexpected"),
            "%s is told: %s", caller->name, status->message);
    if (method == &METHOD_CONTROL)
        trainers_on_hang_up(caller, status);
}

/* ---- Starting and ending */

static uint64_t draw_entropy(void *context)
{
    (void)context;
    return draw_word() | 1;
}

static struct link *dial_shard(void *server, const char *address, const struct rpc_method *method)
{
    return *address ? network_dial(server, address, method, false)
                    : network_join(server, server, method);
}

static void accept_call(struct process *process, struct link *link, const struct rpc_method *method)
{
    struct server *server = (struct server *)process;
    if (method == &METHOD_EXCHANGE)
        shard_accept(server->shard, link);
    else
        lead_accept(server->lead, link, method);
}

static void follow(struct server *server)
{
    struct process *process = &server->process;
    struct link *link = server->lead ? network_join(process, process, &METHOD_FOLLOW)
                                     : network_dial(process, LEAD_ADDRESS, &METHOD_FOLLOW, true);
    if (link)
        shard_follow(server->shard, link);
    server->dialled_ms = world.now_ms;
}

static void end(struct server *server)
{
    server->process.address[0] = '\0';
    lead_free(server->lead);
    shard_free(server->shard);
    server->lead = NULL;
    server->shard = NULL;
    server->start_ms = world.now_ms + draw(one_in(8) ? 4 * LEASE_MS : 200);
    server->process.frozen_until_ms = 0;
    process_wake(&server->process);
}

static void start(struct server *server)
{
    const struct setting *setting = &world.setting;
    struct process *process = &server->process;
    if (server->starts++ > 0 && server->index > 0 && one_in(2)) {
        server->port++;
        note(SEEN_MOVED);
    }
    text_format(process->address, sizeof process->address, "%s:%u",
                server->index ? process->name : "lead", server->port);
    trace(process->name, "starts at %s", process->address);
    struct entropy entropy = {draw_entropy, NULL};
    server->shard = shard_new(&(struct shard_setup){
        server->index, setting->shards, process->address, process->address, world.device,
        world.device, vault_storage(process), process_log(process), entropy, NULL, STOP_MS, false});
    if (server->index == 0)
        server->lead = lead_new(&(struct lead_setup){
            .shards = setting->shards,
            .lease_ms = LEASE_MS,
            .log = process_log(process),
            .entropy = entropy,
            .dialler = {dial_shard, server},
            .storage = vault_storage(process),
            .save_every_steps = setting->save_every_steps,
            .tuner = {(uint32_t)draw(4) * CHUNK_ELEMENTS * 4, (uint32_t)draw(3),
                      one_in(2) ? EARLY_AUTO : (enum early)draw(EARLY_BOTH + 1)}});
    if (!server->shard || (server->index == 0 && !server->lead)) {
        end(server);
        return;
    }
    follow(server);
    network_announce();
}

/* Returns false if the server exits. */
static bool keep_following(struct server *server)
{
    const char *name = server->process.name;
    const struct status *retired = shard_drained(server->shard);
    const struct status *lost = shard_lead_lost(server->shard);
    if (retired) {
        trace(name, "exits: %d %s", retired->code, retired->message);
        /* One that has missed its Drained cannot tell. The model shows whether a step was lost. */
        bool unsure = strstr(retired->message, "does not answer") != NULL;
        require(retired->code == CODE_OK || unsure || world.rough, "%s exits: %s", name,
                retired->message);
        return false;
    }
    if (!lost)
        return true;
    require(lost->code != CODE_INVALID, "%s cannot follow the lead: %s", name, lost->message);
    if (world.now_ms >=
        server->dialled_ms + (lost->code == CODE_EXISTS ? REFUSED_REDIAL_MS : REDIAL_MS))
        follow(server);
    return true;
}

static uint64_t poll_server(struct process *process)
{
    struct server *server = (struct server *)process;
    if (!server->shard && world.now_ms >= server->start_ms)
        start(server);
    if (!server->shard)
        return server->start_ms;
    bool active = server->lead && lead_poll(server->lead, world.now_ms);
    active |= shard_poll(server->shard, world.now_ms);
    if (!keep_following(server))
        end(server);
    return world.now_ms + (active ? one_in(16) : TICK_MS);
}

void servers_begin(void)
{
    for (uint32_t i = 0; i < world.setting.shards; i++) {
        servers[i] = (struct server){
            {.poll = poll_server, accept_call, watch_frame, watch_hang_up}, .index = i, .port = 1};
        servers[i].start_ms = world.now_ms + draw(5);
        world_add(&servers[i].process, "shard", i);
        process_wake(&servers[i].process);
    }
}

bool server_kill(uint32_t shard)
{
    struct server *server = &servers[shard];
    if (!server->shard)
        return false;
    trace(server->process.name, "is killed");
    network_sever(&server->process);
    server->process.hung_up = NULL;
    end(server);
    server->process.hung_up = watch_hang_up;
    return true;
}

void servers_end(void)
{
    for (uint32_t i = 0; i < world.setting.shards; i++)
        server_kill(i);
}

bool server_stop(uint32_t shard)
{
    struct server *server = &servers[shard];
    if (!server->shard)
        return false;
    trace(server->process.name, "gets SIGTERM");
    shard_drain(server->shard, world.now_ms);
    process_wake(&server->process);
    return true;
}

struct process *server_process(uint32_t shard)
{
    return &servers[shard].process;
}

uint32_t servers_leads(void)
{
    return servers[0].starts;
}

/* The last of several shards is on another machine. */
bool server_hand_over(const char *socket, const struct fd_passing *fd_passing,
                      struct status *status)
{
    for (uint32_t i = 0; i < world.setting.shards && i + 1 < SHARDS; i++) {
        if (strcmp(servers[i].process.address, socket) != 0)
            continue;
        if (fd_passing->descriptor >= 0) {
            shard_offer_region(servers[i].shard, fd_passing);
            note(SEEN_REGION);
        }
        return true;
    }
    return fail(status, CODE_NOT_FOUND, "the shard is elsewhere");
}
