#include "tests/fuzz/harness.h"

#include <string.h>

#include "common/model/map.h"
#include "common/wire/methods.h"
#include "server/lead/lead.h"
#include "server/shard/shard.h"
#include "tests/fuzz/inline_storage.h"
#include "tests/fuzz/tamper.h"
#include "tests/fuzz/trainers.h"

enum {
    LEASE_MS = 1000,
    MAX_REQUESTS = 256,
    MAX_POLLS = 20000,
    MEMORY_BYTES = 1 << 20,
};

static const char *const ADDRESSES[HARNESS_SHARDS] = {"s:1", "s:2"};

struct fuzz_harness harness;

static struct {
    uint32_t count;
    struct storage storage;
    uint64_t save_every_steps;
    struct tuner_setup tuner;
    uint64_t last_id;
    struct budget budget;
    struct lead *lead;
    struct shard *shards[HARNESS_SHARDS];
    uint64_t dialled_ms[HARNESS_SHARDS];
    size_t request_count;
    struct link *requests[MAX_REQUESTS]; /* oldest first */
} servers;

/* The linker sends the cores' calls of status_set_invariant() here. No input may break an
 * invariant. */
__typeof__(status_set_invariant) __wrap_status_set_invariant;

void __wrap_status_set_invariant(struct status *status, const char *invariant)
{
    (void)status;
    ensure_failed(invariant, __FILE__, __LINE__);
}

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

/* Stands in for the cores' entropy. The ids are small, so that an edit can turn one session, ticket
 * or epoch into another. */
static uint64_t next_id(void *context)
{
    (void)context;
    return ++servers.last_id;
}

void harness_skip_ids(void)
{
    servers.last_id += UINT64_C(0x9e3779b97f4a7c15);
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
    for (uint32_t i = 0; i < HARNESS_SHARDS; i++)
        if (!*address || strcmp(address, ADDRESSES[i]) == 0)
            return servers.shards[i];
    return NULL;
}

struct link *harness_dial(void *context, const char *address, const struct rpc_method *method)
{
    (void)context;
    static const struct status nobody = {CODE_UNAVAILABLE, "nobody is there"};
    struct link *acceptor;
    struct link *dialler = tamper_link_pair(method, &acceptor);
    if (method != &METHOD_EXCHANGE)
        lead_accept(servers.lead, acceptor, method);
    else if (shard_at(address))
        shard_accept(shard_at(address), acceptor);
    else
        link_close(acceptor, &nobody);
    return dialler;
}

bool harness_pass_fd(const char *socket, const struct fd_message *passed, struct status *status)
{
    if (!shard_at(socket))
        return fail(status, CODE_NOT_FOUND, "the shard is elsewhere");
    if (passed->descriptor >= 0)
        shard_on_shm(shard_at(socket), passed);
    return true;
}

static struct link *call_storage(void *context)
{
    (void)context;
    struct link *link;
    ensure(servers.request_count < MAX_REQUESTS);
    struct link **far = &servers.requests[servers.request_count++];
    ensure(link_pair(&wire__frame__descriptor, &wire__frame__descriptor, &link, far));
    return link;
}

/* ---- Servers */

static void dial_lead(uint32_t index)
{
    shard_follow(servers.shards[index], harness_dial(NULL, "", &METHOD_FOLLOW));
    servers.dialled_ms[index] = harness.now_ms;
}

static void start(uint32_t index)
{
    struct log log = {check_line, NULL};
    struct entropy entropy = {next_id, NULL};
    if (index == 0)
        servers.lead = lead_new(&(struct lead_setup){.shards = servers.count,
                                                     .lease_ms = LEASE_MS,
                                                     .log = log,
                                                     .entropy = entropy,
                                                     .dialler = {harness_dial, NULL},
                                                     .storage = servers.storage,
                                                     .save_every_steps = servers.save_every_steps,
                                                     .tuner = servers.tuner});
    servers.shards[index] = shard_new(&(struct shard_setup){.index = index,
                                                            .shards = servers.count,
                                                            .address = ADDRESSES[index],
                                                            .socket = ADDRESSES[index],
                                                            .device = harness.device,
                                                            .host = harness.device,
                                                            .storage = servers.storage,
                                                            .log = log,
                                                            .entropy = entropy,
                                                            .budget = &servers.budget});
    ensure(servers.lead && servers.shards[index]);
    dial_lead(index);
}

static void stop(uint32_t index)
{
    if (index == 0)
        lead_free(servers.lead);
    shard_free(servers.shards[index]);
}

void harness_kill(uint32_t shard)
{
    stop(shard % servers.count);
    start(shard % servers.count);
}

void harness_drain(uint32_t shard)
{
    shard_drain(servers.shards[shard % servers.count], harness.now_ms);
}

void harness_begin(uint8_t options)
{
    struct status status;
    if (!harness.device)
        harness.device = device_open("cpu", 1, &status);
    ensure(harness.device);
    harness.now_ms = 1000000;
    harness.device->slice_elements = options & 8 ? 1 : BUCKET_ELEMENTS;
    memset(&servers, 0, sizeof servers);
    servers.count = options & 1 ? 1 : HARNESS_SHARDS;
    servers.storage.call = options & 2 ? NULL : call_storage;
    servers.save_every_steps = (options & 6) == 4 ? 2 : 0;
    servers.tuner.early = (enum early)(EARLY_BOTH - (options >> 4 & 7) % (EARLY_BOTH + 1));
    servers.tuner.fusion_bytes = options & 64 ? 0 : CHUNK_ELEMENTS * sizeof(float);
    servers.budget.limit_bytes = MEMORY_BYTES;
    for (uint32_t i = 0; i < servers.count; i++)
        start(i);
}

void harness_end(void)
{
    for (size_t i = 0; i < FUZZ_TRAINERS; i++)
        trainers_command(i, COMMAND_DIE, 0);
    for (uint32_t i = 0; i < servers.count; i++)
        stop(i);
    while (servers.request_count > 0)
        link_close(servers.requests[--servers.request_count], NULL);
    ensure(servers.budget.spent_bytes == 0);
    memory_store_clear();
    tamper_clear();
}

/* ---- Polling */

static bool poll_cores(void)
{
    bool active = lead_poll(servers.lead, harness.now_ms);
    for (uint32_t i = 0; i < servers.count; i++) {
        active |= shard_poll(servers.shards[i], harness.now_ms);
        if (shard_drained(servers.shards[i]))
            harness_kill(i);
        else if (shard_lead_lost(servers.shards[i]) && servers.dialled_ms[i] < harness.now_ms)
            dial_lead(i);
    }
    active |= trainers_poll();
    return active;
}

/* One quiet poll is not enough: a core may have sent something and had nothing more to do. */
static void settle(bool (*poll)(void))
{
    for (int polls = 0, quiet = 0; quiet < 2; polls++) {
        ensure(polls < MAX_POLLS);
        quiet = poll() ? 0 : quiet + 1;
    }
}

static void settle_cores(void)
{
    settle(poll_cores);
}

bool harness_poll(void)
{
    if (servers.request_count == 0)
        return poll_cores();
    struct link *request = servers.requests[0];
    servers.request_count--;
    memmove(servers.requests, servers.requests + 1, servers.request_count * sizeof(void *));
    inline_storage_serve(request, settle_cores);
    poll_cores();
    return true;
}

void harness_settle(void)
{
    settle(harness_poll);
}
