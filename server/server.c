#include "server/server.h"

#include <errno.h>
#include <string.h>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/wire/methods.h"
#include "server/connect_probe.h"
#include "server/events.h"
#include "server/last_save.h"
#include "server/listeners.h"
#include "server/tuning_log.h"
#include "storage/storage_service.h"

enum {
    IDLE_MS = 20,
    STORING_MS = 1,
    EVENTS_MS = 5,
    /* It calls the lead again at once, but no more often than this. */
    REDIAL_MS = 100,
    REFUSED_REDIAL_MS = 2000,
    LEAST_STOPPING_TIMEOUT_MS = 5000,
};

struct server {
    const struct settings *settings;
    const struct log *log;
    char address[MAX_ADDRESS_BYTES + 1];
    struct events *events;
    struct device *device;
    struct device *host; /* `device`, if that is the CPU */
    struct storage_service *service;
    uint64_t storage_id; /* these two are as in RegisterShard */
    char storage_failure[STATUS_MESSAGE_BYTES];
    struct last_save last_save;
    struct timeline *timeline; /* NULL unless one is wanted */
    FILE *tuning_log;
    struct listeners listeners;
    struct shard *shard;
    struct lead *lead;   /* on shard 0 only */
    uint64_t dialled_ms; /* when it last called the lead */
    struct connect_probe probe;
    bool stopping;
};

/* gRPC's threads may refund it after the server has gone. */
static struct budget budget;

static bool follow(struct server *server, struct status *status)
{
    struct link *near = NULL;
    struct link *far;
    if (!server->lead)
        near = rpc_dial(server->listeners.rpc, server->settings->lead, &METHOD_FOLLOW, true);
    else if (link_pair(METHOD_FOLLOW.request, METHOD_FOLLOW.response, &near, &far))
        lead_accept(server->lead, far, &METHOD_FOLLOW);
    if (!near)
        return fail_memory(status);
    shard_follow(server->shard, near);
    server->dialled_ms = system_now_ms();
    return true;
}

static struct link *dial_shard(void *context, const char *address, const struct rpc_method *method)
{
    struct server *server = context;
    struct link *near;
    struct link *far;
    if (*address)
        return rpc_dial(server->listeners.rpc, address, method, false);
    if (!link_pair(method->request, method->response, &near, &far))
        return NULL;
    shard_accept(server->shard, far);
    return near;
}

static struct link *call_service(void *service)
{
    return storage_service_call(service);
}

static void log_trial(void *context, const struct trial *trial)
{
    const struct server *server = context;
    if (server->tuning_log && !tuning_log_write(server->tuning_log, trial))
        log_line(server->log, LOG_WARNING, "--tuning-log %s lacks a trial: %s",
                 server->settings->tuning_log, strerror(errno));
}

static bool start_cores(struct server *server, struct status *status)
{
    const struct settings *settings = server->settings;
    budget.limit_bytes = (uint64_t)settings->max_memory_mib << 20;
    struct entropy entropy = {system_random, NULL};
    struct storage storage = {server->service ? call_service : NULL, server->service,
                              server->storage_id, server->storage_failure};
    server->shard = shard_new(&(struct shard_setup){
        .index = settings->shard,
        .shards = settings->shards,
        .address = server->address,
        .socket = events_socket(server->events),
        .device = server->device,
        .host = server->host,
        .budget = budget.limit_bytes ? &budget : NULL,
        .storage = storage,
        .log = *server->log,
        .entropy = entropy,
        .stop_ms = settings->stop_ms,
        .final = settings->owner_pid != 0,
    });
    if (settings->shard == 0)
        server->lead = lead_new(&(struct lead_setup){
            .shards = settings->shards,
            .lease_ms = settings->lease_ms,
            .final = settings->owner_pid != 0,
            .log = *server->log,
            .entropy = entropy,
            .dialler = {dial_shard, server},
            .storage = storage,
            .save_every_steps = settings->checkpoint_every_steps,
            .save_every_ms = settings->checkpoint_every_ms,
            .max_jobs = settings->max_jobs,
            .max_tensors = settings->max_tensors,
            .max_name_bytes = settings->max_name_bytes,
            .tuner = {settings->fusion_kib << 10, (uint32_t)settings->fusion_wait_ms,
                      settings->early, log_trial, server},
        });
    if (!server->shard || (settings->shard == 0 && !server->lead))
        return fail_memory(status);
    server->listeners.shard = server->shard;
    server->listeners.lead = server->lead;
    return follow(server, status);
}

/* A GPU whose results differ from the CPU's would spoil every job quietly, so it does not serve. */
static bool open_device(struct server *server, struct status *status)
{
    server->device = device_open(server->settings->device, server->settings->threads, status);
    if (!server->device)
        return false;
    server->host = server->device->host_memory
                       ? server->device
                       : device_open("cpu", server->settings->threads, status);
    return server->host && (server->host == server->device || device_check(server->device, status));
}

/* A stopping shard does not wait longer for one answer than it keeps trying for. */
static void limit_service(const struct server *server)
{
    const struct settings *settings = server->settings;
    struct storage_service_limits limits = {settings->storage_timeout_ms, UINT64_MAX,
                                            "--storage-timeout"};
    uint64_t stop_ms = settings->stop_ms > LEAST_STOPPING_TIMEOUT_MS ? settings->stop_ms
                                                                     : LEAST_STOPPING_TIMEOUT_MS;
    if (server->stopping && stop_ms < limits.timeout_ms) {
        limits.timeout_ms = stop_ms;
        limits.timeout_flag = "--stop-seconds";
    }
    if (budget.limit_bytes)
        limits.memory_bytes = budget.limit_bytes - budget.spent_bytes;
    storage_service_set_limits(server->service, limits);
}

/* Better to learn now than at the first save that nothing can be written. A storage that is only
 * full still has its checkpoints to give, and may have room by then. */
static bool open_service(struct server *server, struct status *status)
{
    if (!server->settings->checkpoint_storage) {
        log_line(
            server->log, server->settings->owner_pid ? LOG_INFO : LOG_WARNING,
            "there is no --checkpoint-storage, so a restart of any shard loses every job's state");
        return true;
    }
    server->service =
        storage_service_open(server->settings->checkpoint_storage, *server->log, status);
    if (!server->service)
        return false;
    log_line(server->log, LOG_INFO, "checking that checkpoints can be kept in %s",
             storage_service_location(server->service));
    uint64_t every_ms = server->settings->checkpoint_every_ms;
    if (every_ms && server->settings->shard == 0)
        log_line(server->log, LOG_INFO, "jobs are saved every %g s", (double)every_ms / 1000);
    last_save_init(&server->last_save, storage_service_location(server->service), system_now_ms());
    limit_service(server);
    if (storage_service_probe(server->service, WIRE__STORAGE_REQUEST__KIND__KIND_PROBE,
                              &server->storage_id, status))
        return true;
    if (status->code != CODE_EXHAUSTED)
        return false;
    text_escape(server->storage_failure, sizeof server->storage_failure, status->message);
    log_line(server->log, LOG_WARNING, "it cannot save checkpoints for now: %s", status->message);
    return true;
}

static bool open_timeline(struct server *server, struct status *status)
{
    const struct settings *settings = server->settings;
    if (settings->timeline)
        server->timeline = timeline_open(settings->timeline, TIMELINE_SHARD, settings->shard,
                                         *server->log, status);
    return server->timeline || !settings->timeline;
}

static void poll_timeline(const struct server *server)
{
    static struct trace_state states[MAX_JOBS];
    if (server->timeline)
        timeline_note(server->timeline, states,
                      shard_trace_states(server->shard, states, MAX_JOBS));
}

static bool open_tuning_log(struct server *server, struct status *status)
{
    if (!server->settings->tuning_log || server->settings->shard > 0)
        return true;
    server->tuning_log = tuning_log_open(server->settings->tuning_log, status);
    return server->tuning_log != NULL;
}

static bool serve_metrics(struct server *server, struct status *status)
{
    const char *address = server->settings->metrics_listen;
    int port = address ? events_serve_metrics(server->events, address, status) : 0;
    if (port)
        listeners_announce("metrics", address, port);
    return port || !address;
}

/* Any of them may hang, and there is nothing to save yet. No thread may start here. */
static bool open_files(struct server *server, struct status *status)
{
    events_exit_on_signals();
    return listeners_prepare(&server->listeners, server->settings, status) &&
           open_timeline(server, status) && open_tuning_log(server, status) &&
           open_service(server, status);
}

static bool start(struct server *server, struct status *status)
{
    const struct settings *settings = server->settings;
    if (!open_files(server, status))
        return false;
    server->events = events_open(settings->owner_pid, status);
    if (!server->events || !open_device(server, status) ||
        !listeners_open(&server->listeners, status) || !serve_metrics(server, status))
        return false;
    settings_address(settings, server->listeners.port, server->address, sizeof server->address);
    if (!start_cores(server, status))
        return false;
    log_line(server->log, LOG_INFO, "Stepwell %s is at %s, on %s; the lead is %s", STEPWELL_VERSION,
             server->address, server->device->description,
             settings->lead ? settings->lead : "here");
    return true;
}

static bool keep_following(struct server *server, uint64_t now_ms, struct status *status)
{
    if (!server->lead && shard_is_calling(server->shard))
        connect_probe_poll(&server->probe, server->listeners.rpc, server->settings->lead,
                           server->log, now_ms);
    else
        connect_probe_recall(&server->probe);
    const struct status *lost = shard_lead_lost(server->shard);
    if (!lost)
        return true;
    const char *lead = server->lead ? server->address : server->settings->lead;
    if (lost->code == CODE_INVALID || lost->code == CODE_DENIED ||
        lost->code == CODE_UNAUTHENTICATED)
        return fail(status, lost->code, "cannot follow the lead at %s: %s", lead, lost->message);
    if (now_ms < server->dialled_ms + (lost->code == CODE_EXISTS || lost->code == CODE_EXHAUSTED
                                           ? REFUSED_REDIAL_MS
                                           : REDIAL_MS))
        return true;
    log_line(server->log, server->stopping ? LOG_INFO : LOG_WARNING,
             "lost the lead at %s (%s); calling it again", lead, lost->message);
    return follow(server, status);
}

/* False once it is time to stop, with CODE_OK if all is well. */
static bool poll_events(struct server *server, uint64_t now_ms, struct status *status)
{
    listeners_see_to_probes(&server->listeners);
    const char *reason = events_poll(server->events, server->shard, server->lead);
    if (reason && !server->stopping) {
        log_line(server->log, LOG_INFO, "stopping on %s%s", reason,
                 server->service ? ", once the jobs are saved" : "");
        server->stopping = true;
        shard_drain(server->shard, now_ms);
    }
    if (events_insist(server->events))
        return fail(status, CODE_CANCELLED,
                    "interrupted again, so it stops before the jobs are saved");
    if (!shard_drained(server->shard))
        return keep_following(server, now_ms, status);
    *status = *shard_drained(server->shard);
    return false;
}

static bool poll_service(struct server *server, uint64_t now_ms)
{
    if (server->settings->owner_pid && server->lead) {
        if (server->stopping && events_is_orphan(server->events))
            last_save_announce(&server->last_save);
        else if (!server->stopping && last_save_is_awaited(&server->last_save, server->log, now_ms))
            return false;
    }
    limit_service(server);
    return storage_service_poll(server->service);
}

static bool serve(struct server *server, struct status *status)
{
    for (uint64_t events_ms = 0;;) {
        uint64_t now_ms = system_now_ms();
        if (now_ms >= events_ms) {
            events_ms = now_ms + EVENTS_MS;
            if (!poll_events(server, now_ms, status))
                return status->code == CODE_OK;
        }
        bool active = server->lead && lead_poll(server->lead, now_ms);
        poll_timeline(server);
        active |= shard_poll(server->shard, now_ms);
        poll_timeline(server);
        active |= introspection_poll(server->listeners.introspection);
        active |= server->service && poll_service(server, now_ms);
        bool storing = server->service && storage_service_is_busy(server->service);
        rpc_wait(server->listeners.rpc, active                        ? 0
                                        : storing || server->stopping ? STORING_MS
                                                                      : IDLE_MS);
    }
}

static void stop(struct server *server)
{
    timeline_close(server->timeline);
    connect_probe_recall(&server->probe);
    lead_free(server->lead);
    if (server->shard)
        shard_stop(server->shard);
    listeners_close(&server->listeners);
    storage_service_close(server->service);
    shard_free(server->shard);
    if (server->host && server->host != server->device)
        server->host->ops->close(server->host);
    if (server->device)
        server->device->ops->close(server->device);
    if (server->tuning_log)
        fclose(server->tuning_log);
    events_close(server->events);
}

bool server_run(const struct settings *settings, const struct log *log, struct status *status)
{
    struct server server = {.settings = settings, .log = log};
    bool ok = start(&server, status) && serve(&server, status);
    stop(&server);
    return ok;
}
