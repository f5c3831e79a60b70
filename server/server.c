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
    /* How long the loop waits on gRPC when the cores have nothing to do. Neither the storage's
     * threads nor a GPU can end that wait, so it is short while they are working, and while the
     * server stops. */
    IDLE_WAIT_MS = 20,
    SHORT_WAIT_MS = 1,
    EVENTS_INTERVAL_MS = 5,
    /* A shard that has lost the lead calls it again at once, but no more often than this. */
    REDIAL_INTERVAL_MS = 100,
    REFUSED_REDIAL_INTERVAL_MS = 2000,
    MIN_STOPPING_STORAGE_TIMEOUT_MS = 5000,
};

struct server {
    const struct server_settings *settings;
    const struct log *log;
    char address[MAX_ADDRESS_BYTES + 1]; /* where others reach this shard */
    struct events *events;
    struct listeners listeners;
    struct device *device;
    struct device *host;       /* a CPU; the same as `device` if that is one */
    struct timeline *timeline; /* NULL without --timeline */
    FILE *tuning_log;          /* NULL without --tuning-log */

    struct storage_service *storage; /* NULL without --checkpoint-storage */
    uint64_t storage_id;             /* this and the next are as in struct storage */
    char storage_failure[STATUS_MESSAGE_BYTES];
    struct last_save_lock last_save;

    struct shard *shard;
    struct lead *lead;   /* NULL except on shard 0 */
    uint64_t dialled_ms; /* when the shard last called the lead */
    struct connect_probe probe;
    bool stopping;
};

/* This is static because gRPC's threads may refund it after the server has gone. */
static struct budget budget;

/* ---- What the cores call */

/* Opens a link from the lead to a shard. An empty address means the shard in this process. */
static struct link *dial_shard(void *context, const char *address, const struct rpc_method *method)
{
    struct server *server = context;
    if (*address)
        return rpc_dial(server->listeners.rpc, address, method, false);
    struct link *lead_end;
    struct link *shard_end;
    if (!link_pair(method->request, method->response, &lead_end, &shard_end))
        return NULL;
    shard_accept(server->shard, shard_end);
    return lead_end;
}

static struct link *call_storage(void *service)
{
    return storage_service_call(service);
}

static void log_trial(void *context, const struct tuning_trial *trial)
{
    const struct server *server = context;
    if (server->tuning_log && !tuning_log_write(server->tuning_log, trial))
        log_line(server->log, LOG_WARNING, "--tuning-log %s lacks a trial: %s",
                 server->settings->tuning_log, strerror(errno));
}

/* ---- The checkpoint storage */

/* Gives the storage its timeout, and what is left of the memory budget. */
static void set_storage_limits(const struct server *server)
{
    const struct server_settings *settings = server->settings;
    struct storage_service_limits limits = {.timeout_ms = settings->storage_timeout_ms,
                                            .memory_bytes = UINT64_MAX,
                                            .timeout_flag = "--storage-timeout"};
    /* A stopping shard should not wait longer for one answer than it keeps trying in all. */
    uint64_t stop_ms = settings->stop_ms;
    if (stop_ms < MIN_STOPPING_STORAGE_TIMEOUT_MS)
        stop_ms = MIN_STOPPING_STORAGE_TIMEOUT_MS;
    if (server->stopping && stop_ms < limits.timeout_ms) {
        limits.timeout_ms = stop_ms;
        limits.timeout_flag = "--stop-seconds";
    }
    if (budget.limit_bytes)
        limits.memory_bytes = budget.limit_bytes - budget.spent_bytes;
    storage_service_set_limits(server->storage, limits);
}

/* Opens the storage and tries a write, so that a bad one is found now and not at the first save. */
static bool open_storage(struct server *server, struct status *status)
{
    const struct server_settings *settings = server->settings;
    if (!settings->checkpoint_storage) {
        log_line(
            server->log, settings->owner_pid ? LOG_INFO : LOG_WARNING,
            "there is no --checkpoint-storage, so a restart of any shard loses every job's state");
        return true;
    }
    server->storage = storage_service_open(settings->checkpoint_storage, *server->log, status);
    if (!server->storage)
        return false;
    const char *location = storage_service_location(server->storage);
    log_line(server->log, LOG_INFO, "checking that checkpoints can be kept in %s", location);
    if (settings->checkpoint_every_ms && settings->shard == 0)
        log_line(server->log, LOG_INFO, "jobs are saved every %g s",
                 (double)settings->checkpoint_every_ms / 1000);
    last_save_init(&server->last_save, location, system_now_ms());
    set_storage_limits(server);

    if (storage_service_probe(server->storage, WIRE__STORAGE_REQUEST__KIND__KIND_PROBE,
                              &server->storage_id, status))
        return true;
    if (status->code != CODE_EXHAUSTED)
        return false;
    /* A storage that is only full can still be read, and may have room by the first save. */
    text_escape(server->storage_failure, sizeof server->storage_failure, status->message);
    log_line(server->log, LOG_WARNING, "it cannot save checkpoints for now: %s", status->message);
    return true;
}

/* Moves the storage's requests along, and returns whether there was anything to do. A lead that a
 * program started for itself first waits for the last save of that program's previous run. */
static bool poll_storage(struct server *server, uint64_t now_ms)
{
    if (server->settings->owner_pid && server->lead) {
        if (server->stopping && events_owner_has_ended(server->events))
            last_save_announce(&server->last_save);
        if (!server->stopping && last_save_must_wait(&server->last_save, server->log, now_ms))
            return false;
    }
    set_storage_limits(server);
    return storage_service_poll(server->storage);
}

/* ---- The shard's link to the lead */

/* Gives the shard a new link to the lead: by gRPC, or in memory if the lead is in this process. */
static bool dial_lead(struct server *server, struct status *status)
{
    struct link *shard_end = NULL;
    struct link *lead_end;
    if (!server->lead)
        shard_end = rpc_dial(server->listeners.rpc, server->settings->lead, &METHOD_FOLLOW, true);
    else if (link_pair(METHOD_FOLLOW.request, METHOD_FOLLOW.response, &shard_end, &lead_end))
        lead_accept(server->lead, lead_end, &METHOD_FOLLOW);
    if (!shard_end)
        return fail_memory(status);
    shard_follow(server->shard, shard_end);
    server->dialled_ms = system_now_ms();
    return true;
}

/* Calls the lead again if the shard has lost it. Fails if the lead has refused the shard for a
 * reason that another call would not change. */
static bool poll_lead_link(struct server *server, uint64_t now_ms, struct status *status)
{
    if (!server->lead && shard_is_calling(server->shard))
        connect_probe_poll(&server->probe, server->listeners.rpc, server->settings->lead,
                           server->log, now_ms);
    else
        connect_probe_stop(&server->probe);

    const struct status *loss = shard_lead_lost(server->shard);
    if (!loss)
        return true;
    const char *lead = server->lead ? server->address : server->settings->lead;
    if (loss->code == CODE_INVALID || loss->code == CODE_DENIED ||
        loss->code == CODE_UNAUTHENTICATED)
        return fail(status, loss->code, "cannot follow the lead at %s: %s", lead, loss->message);
    bool refused = loss->code == CODE_EXISTS || loss->code == CODE_EXHAUSTED;
    uint64_t interval_ms = refused ? REFUSED_REDIAL_INTERVAL_MS : REDIAL_INTERVAL_MS;
    if (now_ms < server->dialled_ms + interval_ms)
        return true;
    log_line(server->log, server->stopping ? LOG_INFO : LOG_WARNING,
             "lost the lead at %s (%s); calling it again", lead, loss->message);
    return dial_lead(server, status);
}

/* ---- Starting */

/* Opens every file that the settings name. This must start no thread; see events_open(). */
static bool open_files(struct server *server, struct status *status)
{
    const struct server_settings *settings = server->settings;
    if (!listeners_prepare(&server->listeners, settings, status))
        return false;
    if (settings->timeline) {
        server->timeline = timeline_open(settings->timeline, TIMELINE_SHARD, settings->shard,
                                         *server->log, status);
        if (!server->timeline)
            return false;
    }
    if (settings->tuning_log && settings->shard == 0) {
        server->tuning_log = tuning_log_open(settings->tuning_log, status);
        if (!server->tuning_log)
            return false;
    }
    return open_storage(server, status);
}

static bool open_devices(struct server *server, struct status *status)
{
    const struct server_settings *settings = server->settings;
    server->device = device_open(settings->device, settings->threads, status);
    if (!server->device)
        return false;
    if (server->device->host_memory) {
        server->host = server->device;
        return true;
    }
    server->host = device_open("cpu", settings->threads, status);
    if (!server->host)
        return false;
    /* A GPU whose results differ from the CPU's would quietly spoil every job, so it is refused. */
    return device_check(server->device, status);
}

static bool start_cores(struct server *server, struct status *status)
{
    const struct server_settings *settings = server->settings;
    budget.limit_bytes = (uint64_t)settings->max_memory_mib << 20;
    struct entropy entropy = {system_random, NULL};
    struct storage storage = {.call = server->storage ? call_storage : NULL,
                              .context = server->storage,
                              .id = server->storage_id,
                              .failure = server->storage_failure};
    if (server->storage)
        storage.save_trial_latest = storage_service_trial_latest(server->storage);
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
                      settings->early, settings->autotune || settings->tuning_log, log_trial,
                      server},
            .difference_mode = settings->difference_mode,
        });
    if (!server->shard || (settings->shard == 0 && !server->lead))
        return fail_memory(status);
    server->listeners.shard = server->shard;
    server->listeners.lead = server->lead;
    return dial_lead(server, status);
}

static bool start(struct server *server, struct status *status)
{
    const struct server_settings *settings = server->settings;
    /* Opening a file may hang, and there is nothing to save yet, so a signal may simply exit. */
    events_exit_on_signals();
    if (!open_files(server, status))
        return false;
    server->events = events_open(settings->owner_pid, status);
    if (!server->events)
        return false;
    if (!open_devices(server, status))
        return false;
    if (!listeners_open(&server->listeners, status))
        return false;
    if (settings->metrics_listen) {
        int port = events_serve_metrics(server->events, settings->metrics_listen, status);
        if (!port)
            return false;
        listeners_announce("metrics", settings->metrics_listen, port);
    }
    settings_address(settings, server->listeners.port, server->address, sizeof server->address);
    if (!start_cores(server, status))
        return false;
    log_line(server->log, LOG_INFO, "Stepwell %s is at %s, on %s; the lead is %s", STEPWELL_VERSION,
             server->address, server->device->description,
             settings->lead ? settings->lead : "here");
    return true;
}

/* ---- The loop */

/* Does the work that is due only every few milliseconds. Returns false once it is time to exit, and
 * the status is then CODE_OK if all is well. */
static bool poll_events(struct server *server, uint64_t now_ms, struct status *status)
{
    listeners_poll_probes(&server->listeners);
    const char *stop_reason = events_poll(server->events, server->shard, server->lead);
    if (stop_reason && !server->stopping) {
        log_line(server->log, LOG_INFO, "stopping on %s%s", stop_reason,
                 server->storage ? ", once the jobs are saved" : "");
        server->stopping = true;
        shard_drain(server->shard, now_ms);
    }
    if (events_interrupted_again(server->events))
        return fail(status, CODE_CANCELLED,
                    "interrupted again, so it stops before the jobs are saved");
    const struct status *drained = shard_drained(server->shard);
    if (drained) {
        *status = *drained;
        return false;
    }
    return poll_lead_link(server, now_ms, status);
}

static void poll_timeline(const struct server *server)
{
    static struct trace_state states[MAX_JOBS];
    if (!server->timeline)
        return;
    size_t count = shard_trace_states(server->shard, states, MAX_JOBS);
    timeline_note(server->timeline, states, count);
}

static bool serve(struct server *server, struct status *status)
{
    uint64_t events_due_ms = 0;
    for (;;) {
        uint64_t now_ms = system_now_ms();
        if (now_ms >= events_due_ms) {
            events_due_ms = now_ms + EVENTS_INTERVAL_MS;
            if (!poll_events(server, now_ms, status))
                return status->code == CODE_OK;
        }

        bool active = false;
        if (server->lead)
            active |= lead_poll(server->lead, now_ms);
        poll_timeline(server);
        active |= shard_poll(server->shard, now_ms);
        poll_timeline(server);
        active |= introspection_poll(server->listeners.introspection);
        if (server->storage)
            active |= poll_storage(server, now_ms);

        bool storage_is_busy = server->storage && storage_service_is_busy(server->storage);
        bool expects_work = storage_is_busy || shard_is_applying(server->shard) || server->stopping;
        uint64_t wait_ms = expects_work ? SHORT_WAIT_MS : IDLE_WAIT_MS;
        rpc_wait(server->listeners.rpc, active ? 0 : wait_ms);
    }
}

/* Frees whatever start() got as far as making. */
static void stop(struct server *server)
{
    timeline_close(server->timeline);
    connect_probe_stop(&server->probe);
    /* The cores close their links before the network closes. The shard's memory is freed only after
     * that, because messages in the network and in the storage may point into it. */
    lead_free(server->lead);
    if (server->shard)
        shard_stop(server->shard);
    listeners_close(&server->listeners);
    storage_service_close(server->storage);
    shard_free(server->shard);
    if (server->host && server->host != server->device)
        server->host->ops->close(server->host);
    if (server->device)
        server->device->ops->close(server->device);
    if (server->tuning_log)
        fclose(server->tuning_log);
    events_close(server->events);
}

bool server_run(const struct server_settings *settings, const struct log *log,
                struct status *status)
{
    struct server server = {.settings = settings, .log = log};
    bool ok = start(&server, status);
    if (ok)
        ok = serve(&server, status);
    stop(&server);
    return ok;
}
