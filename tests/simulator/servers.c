#include "tests/simulator/servers.h"

#include <string.h>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/model/map.h"
#include "common/wire/methods.h"
#include "server/lead/lead.h"
#include "server/shard/shard.h"
#include "tests/simulator/fake_storage.h"
#include "tests/simulator/network.h"
#include "tests/simulator/reference.h"

enum {
    REDIAL_MS = 100,
    REFUSED_REDIAL_MS = 2000,
    STOP_TIMEOUT_MS = 6000,
};

struct sim_server {
    struct process process;
    uint32_t index;
    uint32_t port;
    uint32_t starts;
    uint64_t start_ms;
    struct shard *shard; /* NULL while it is down */
    struct lead *lead;
    uint64_t dialled_ms;
    Wire__Frame__BodyCase last_sent; /* the kind of the last frame that it sent */
};

static struct sim_server servers[SHARDS];

/* The linker sends the lead's calls of map_make() here, so that a small model has several buckets.
 */
__typeof__(map_make) __real_map_make, __wrap_map_make;

Wire__Map *__wrap_map_make(const struct model *model, const uint8_t *trained, const uint64_t *work,
                           uint32_t shards)
{
    Wire__Map *map = __real_map_make(model, trained, work, shards);
    if (map)
        map->bucket_elements = CHUNK_ELEMENTS;
    return map;
}

/* ---- Observing what a server sends */

static void count_weights(const Wire__Weights *weights)
{
    bool is_early = weights->kind == WIRE__WEIGHTS__KIND__KIND_EARLY;
    if (is_early)
        count_event(SEEN_EARLY_WEIGHTS);
    if (weights->kind == WIRE__WEIGHTS__KIND__KIND_CONFIRMATION)
        count_event(SEEN_EARLY_WEIGHTS_CONFIRMED);
    if (weights->differences)
        count_event(is_early ? SEEN_EARLY_DIFFERENCES : SEEN_DIFFERENCES);
}

static void on_frame_sent(struct process *process, const Wire__Frame *frame)
{
    struct sim_server *server = (struct sim_server *)process;
    Wire__Frame__BodyCase kind = frame->body_case;
    if (kind == WIRE__FRAME__BODY_FAULT_REPORT)
        require(world.short_of_memory, "%s reports a fault: %s", process->name,
                frame->fault_report->error->message);
    if (kind == WIRE__FRAME__BODY_VOTE && frame->vote->error)
        require(world.short_of_memory, "%s refuses: %s", process->name,
                frame->vote->error->message);
    if (kind == WIRE__FRAME__BODY_APPLYING && frame->applying->finished)
        count_event(SEEN_LONG_UPDATE);
    if (kind == WIRE__FRAME__BODY_RING_SLOT_FREED)
        count_event(SEEN_STATE_RING);
    if (kind == WIRE__FRAME__BODY_SNAPSHOTS && frame->snapshots->arrays.len > 0)
        count_event(SEEN_SNAPSHOT_COPIED);
    if (kind == WIRE__FRAME__BODY_COMMIT_LOAD && server->last_sent == WIRE__FRAME__BODY_DECISION &&
        frame->attempt == 0)
        count_event(SEEN_DECISION_RESENT);
    if (kind == WIRE__FRAME__BODY_WEIGHTS)
        count_weights(frame->weights);
    if (kind == WIRE__FRAME__BODY_SPAN && frame->span->difference)
        count_event(SEEN_READ_DIFFERENCE);
    server->last_sent = kind;
    if (server->lead)
        reference_on_lead_frame(frame);
}

/* Every peer here follows the protocol, so none may be told that it does not. */
static void on_call_ended(struct process *caller, const struct rpc_method *method,
                          const struct status *status)
{
    require(status->code != CODE_INTERNAL && !strstr(status->message, "unexpected"),
            "%s is told: %s", caller->name, status->message);
    if (method == &METHOD_CONTROL && caller->on_control_ended)
        caller->on_control_ended(caller, status);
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
                    : network_connect_locally(server, server, method);
}

static void accept_call(struct process *process, struct link *link, const struct rpc_method *method)
{
    struct sim_server *server = (struct sim_server *)process;
    if (method == &METHOD_EXCHANGE)
        shard_accept(server->shard, link);
    else
        lead_accept(server->lead, link, method);
}

static void dial_lead(struct sim_server *server)
{
    struct process *process = &server->process;
    struct link *link = server->lead ? network_connect_locally(process, process, &METHOD_FOLLOW)
                                     : network_dial(process, LEAD_ADDRESS, &METHOD_FOLLOW, true);
    if (link)
        shard_follow(server->shard, link);
    server->dialled_ms = world.now_ms;
}

/* Ends the server's process, and sets the time at which another starts. */
static void end(struct sim_server *server)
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

static struct tuner_setup draw_tuner_setup(void)
{
    struct tuner_setup setup = {0};
    setup.fusion_bytes = draw(4) * CHUNK_ELEMENTS * 4;
    setup.fusion_wait_ms = draw(3);
    setup.early = one_in(2) ? EARLY_AUTO : (enum early)draw(EARLY_BOTH + 1);
    setup.autotune = one_in(2);
    return setup;
}

static void start(struct sim_server *server)
{
    const struct scenario *scenario = &world.scenario;
    struct process *process = &server->process;
    server->starts++;
    if (server->starts > 1 && server->index > 0 && one_in(2)) {
        server->port++;
        count_event(SEEN_MOVED);
    }
    text_format(process->address, sizeof process->address, "%s:%u",
                server->index ? process->name : "lead", server->port);
    trace(process->name, "starts at %s", process->address);
    struct entropy entropy = {draw_entropy, NULL};
    server->shard = shard_new(&(struct shard_setup){.index = server->index,
                                                    .shards = scenario->shards,
                                                    .address = process->address,
                                                    .socket = process->address,
                                                    .device = world.device,
                                                    .host = world.device,
                                                    .storage = fake_storage_for(process),
                                                    .log = process_log(process),
                                                    .entropy = entropy,
                                                    .stop_ms = STOP_TIMEOUT_MS});
    if (server->index == 0)
        server->lead = lead_new(&(struct lead_setup){.shards = scenario->shards,
                                                     .lease_ms = LEASE_MS,
                                                     .log = process_log(process),
                                                     .entropy = entropy,
                                                     .dialler = {dial_shard, server},
                                                     .storage = fake_storage_for(process),
                                                     .save_every_steps = scenario->save_every_steps,
                                                     .tuner = draw_tuner_setup(),
                                                     .difference_mode = scenario->difference_mode});
    if (!server->shard || (server->index == 0 && !server->lead)) {
        end(server);
        return;
    }
    dial_lead(server);
    network_on_listen();
}

/* Dials the lead again if the shard has lost it. Returns false if the shard is drained, and so
 * exits. */
static bool poll_lead_link(struct sim_server *server)
{
    const char *name = server->process.name;
    const struct status *drained = shard_drained(server->shard);
    const struct status *lost = shard_lead_lost(server->shard);
    if (drained) {
        trace(name, "exits: %d %s", drained->code, drained->message);
        /* A shard that has missed its Drained message cannot tell whether the state was saved. The
         * reference shows whether a step was lost. */
        bool unsure = strstr(drained->message, "does not answer") != NULL;
        require(drained->code == CODE_OK || unsure || world.disrupted, "%s exits: %s", name,
                drained->message);
        return false;
    }
    if (!lost)
        return true;
    require(lost->code != CODE_INVALID, "%s cannot follow the lead: %s", name, lost->message);
    if (world.now_ms >=
        server->dialled_ms + (lost->code == CODE_EXISTS ? REFUSED_REDIAL_MS : REDIAL_MS))
        dial_lead(server);
    return true;
}

static uint64_t poll_server(struct process *process)
{
    struct sim_server *server = (struct sim_server *)process;
    if (!server->shard && world.now_ms >= server->start_ms)
        start(server);
    if (!server->shard)
        return server->start_ms;
    bool active = server->lead && lead_poll(server->lead, world.now_ms);
    active |= shard_poll(server->shard, world.now_ms);
    if (!poll_lead_link(server))
        end(server);
    else if (world.scenario.slice_ms && shard_is_applying(server->shard))
        return world.now_ms + world.scenario.slice_ms;
    return world.now_ms + (active ? one_in(16) : TICK_MS);
}

void servers_begin(void)
{
    for (uint32_t i = 0; i < world.scenario.shards; i++) {
        servers[i] = (struct sim_server){{.poll = poll_server,
                                          .accept = accept_call,
                                          .on_frame_sent = on_frame_sent,
                                          .on_call_ended = on_call_ended},
                                         .index = i,
                                         .port = 1};
        servers[i].start_ms = world.now_ms + draw(5);
        world_add_process(&servers[i].process, "shard", i);
        process_wake(&servers[i].process);
    }
}

bool server_kill(uint32_t shard)
{
    struct sim_server *server = &servers[shard];
    if (!server->shard)
        return false;
    trace(server->process.name, "is killed");
    network_break_all_of(&server->process);
    server->process.on_call_ended = NULL;
    end(server);
    server->process.on_call_ended = on_call_ended;
    return true;
}

void servers_end(void)
{
    for (uint32_t i = 0; i < world.scenario.shards; i++)
        server_kill(i);
}

bool server_stop(uint32_t shard)
{
    struct sim_server *server = &servers[shard];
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

uint32_t servers_lead_starts(void)
{
    return servers[0].starts;
}

/* The last of SHARDS shards is taken to be on another machine, so it cannot be passed a descriptor.
 */
bool server_pass_fd(const char *socket, const struct fd_message *passed, struct status *status)
{
    for (uint32_t i = 0; i < world.scenario.shards && i + 1 < SHARDS; i++) {
        if (strcmp(servers[i].process.address, socket) != 0)
            continue;
        if (passed->descriptor >= 0) {
            shard_on_shm(servers[i].shard, passed);
            count_event(SEEN_REGION);
        }
        return true;
    }
    return fail(status, CODE_NOT_FOUND, "the shard is elsewhere");
}
