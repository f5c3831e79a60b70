/* Decides when each request starts, times it, and joins its channel to the caller's link. All but
 * run_request() runs on the thread that owns the service. */
#include "storage/storage_service.h"

#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/limits.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "storage/request_channel.h"

#define KIND(name) WIRE__STORAGE_REQUEST__KIND__KIND_##name

enum {
    MAX_RUNNING_OF_A_KIND = 4,
    /* The most that a request takes: its queues and buffers, rclone, and its tensors' metadata. */
    REQUEST_BYTES = 24 << 20,
    RCLONE_BYTES = 96 << 20,
    BYTES_PER_TENSOR = 3 << 10,
    /* The timeout for finishing a file grows with its size, as if it were flushed at this speed. */
    SLOWEST_FLUSH_BYTES_PER_MS = 10000,
    CLOSE_TIMEOUT_SECONDS = 3,
};

enum storage_call_state {
    CALL_WAITING, /* for the caller's StorageRequest, and then for its turn to start */
    CALL_RUNNING, /* its thread has been started and not yet joined */
    CALL_DONE,    /* its thread has been joined, or will never start */
};

/* One link and its request. It is freed once the link is closed and the request is done. */
struct storage_call {
    struct link link; /* first, so that the call can be found from it */
    struct storage_service *service;
    struct storage_call *next;
    enum storage_call_state state;
    struct message *first_message; /* holds the StorageRequest */
    bool closed;                   /* the caller has closed the link */
    bool link_changed;             /* since the last poll */
    bool timed_out;                /* the link ends, though the thread may still be stuck */
    /* While the call waits: when it arrived, or when a call ahead of it last made progress. */
    uint64_t waiting_since_ms;

    pthread_t thread;
    struct request_channel channel;
    struct status outcome; /* the request's thread has this to itself while the call is running */
};

struct storage_service {
    struct storage_config config;
    struct log log;
    struct storage_service_limits limits;
    struct storage_call *calls; /* oldest first */
};

/* Returns the call's StorageRequest, or NULL if none has been sent. */
static const Wire__StorageRequest *args_of(const struct storage_call *call)
{
    return call->channel.request.args;
}

static void cancel(struct storage_call *call)
{
    if (call->state == CALL_WAITING)
        call->state = CALL_DONE;
    request_channel_cancel(&call->channel);
}

/* ---- The link */

/* Returns the backlog that the link shows its caller. A call that is not running shows no room, so
 * that it gathers no spans while it waits its turn. */
static uint64_t backlog_of(struct storage_call *call)
{
    if (call->state != CALL_RUNNING)
        return LINK_ROOM_BYTES;
    return request_channel_excess_input(&call->channel);
}

static void on_link_send(struct link *link, const ProtobufCMessage *body,
                         const struct payload *payload)
{
    struct storage_call *call = (struct storage_call *)link;
    if (call->state == CALL_DONE || call->channel.watch.cancelled)
        return;
    struct message *message = request_channel_copy_frame(body, payload, &link->status);
    if (!message) {
        cancel(call);
        return;
    }
    if (call->first_message) {
        request_channel_push_input(&call->channel, message);
    } else {
        call->first_message = message;
        const Wire__Frame *frame = message_frame(message);
        if (frame->body_case != WIRE__FRAME__BODY_STORAGE_REQUEST) {
            (void)fail_unexpected(&link->status, frame, "in place of a StorageRequest");
            cancel(call);
            return;
        }
        call->channel.request.args = frame->storage_request;
    }
    link->backlog_bytes = backlog_of(call);
}

/* Moves the request's next answer, if there is one, into the empty link. */
static void deliver_answer(struct link *link)
{
    struct storage_call *call = (struct storage_call *)link;
    link->waiting = request_channel_pop_output(&call->channel);
    if (link->waiting)
        call->link_changed = true;
}

static void on_link_close(struct link *link, const struct status *status)
{
    (void)status;
    struct storage_call *call = (struct storage_call *)link;
    call->closed = true;
    cancel(call);
}

struct link *storage_service_call(struct storage_service *service)
{
    static const struct link_carrier carrier = {
        .send = on_link_send, .taken = deliver_answer, .close = on_link_close};
    struct storage_call *call = calloc(1, sizeof *call);
    if (!call)
        return NULL;
    call->link.carrier = &carrier;
    text_format(call->link.peer, sizeof call->link.peer, "the checkpoint storage");
    call->service = service;
    const struct storage_config *config = &service->config;
    request_channel_init(&call->channel, *config->remote ? &object_store : &folder_store, config);

    struct storage_call **tail = &service->calls;
    while (*tail)
        tail = &(*tail)->next;
    *tail = call;
    return &call->link;
}

/* ---- When a call may start */

/* Returns whether a call must wait for an earlier one to end. A job's requests wait for earlier
 * changes to its folder, or an ABANDON could remove the files from under a COMMIT. They also wait
 * for a cancelled WRITE to clean up. A call that has timed out may never end, so it delays none. */
static bool must_follow(const struct storage_call *call, const struct storage_call *earlier)
{
    if (earlier->timed_out || strcmp(args_of(earlier)->job, args_of(call)->job) != 0)
        return false;
    switch (args_of(earlier)->kind) {
    case KIND(BEGIN):
    case KIND(COMMIT):
    case KIND(ABANDON):
    case KIND(RETIRE):
        return true;
    case KIND(WRITE):
        return earlier->closed;
    default:
        return false;
    }
}

/* Returns whether two requests count against the same MAX_RUNNING_OF_A_KIND. Each kind has its own
 * count, so that no number of listings can delay a save. A READ with no map is for a client, and
 * lasts as long as that client likes, so it is counted apart from the READ of a load. */
static bool is_same_kind(const Wire__StorageRequest *a, const Wire__StorageRequest *b)
{
    bool a_has_map = a->record && a->record->map;
    bool b_has_map = b->record && b->record->map;
    return a->kind == b->kind && a_has_map == b_has_map;
}

/* Returns the most memory that the call's request may take. */
static uint64_t estimate_bytes(const struct storage_call *call)
{
    const Wire__StorageRequest *args = args_of(call);
    uint64_t tensors = 0;
    if (args->record)
        tensors = args->record->n_tensors;
    else if (args->kind == KIND(OPEN) || args->kind == KIND(LIST) || args->kind == KIND(VERIFY))
        tensors = MAX_TENSORS; /* these may meet a checkpoint of any size */
    uint64_t rclone_bytes = *call->service->config.remote ? RCLONE_BYTES : 0;
    return REQUEST_BYTES + rclone_bytes + tensors * BYTES_PER_TENSOR;
}

/* Returns the time from which the call's timeout counts. That is in the future while a large file
 * may still be flushing. */
static uint64_t last_progress_ms(const struct storage_call *call, uint64_t now_ms)
{
    const struct blob_watch *watch = &call->channel.watch;
    if (call->state != CALL_RUNNING)
        return call->waiting_since_ms;
    if (!watch->operation)
        return now_ms; /* the request is not waiting for the storage */
    return watch->since_ms + watch->unsynced_bytes / SLOWEST_FLUSH_BYTES_PER_MS;
}

/* Returns whether a waiting call may start now. It also postpones the call's deadline for as long
 * as the calls that it waits for make progress. */
static bool poll_turn(struct storage_call *call, uint64_t now_ms)
{
    uint64_t total_bytes = estimate_bytes(call);
    size_t running_of_kind = 0;
    bool is_only_one_of_kind = true; /* leaving out any that have timed out */
    bool follows_any = false;
    bool is_earlier = true;
    for (const struct storage_call *other = call->service->calls; other; other = other->next) {
        if (other == call) {
            is_earlier = false;
            continue;
        }
        if (!args_of(other) || other->state == CALL_DONE)
            continue;
        bool is_running = other->state == CALL_RUNNING;
        bool follows = is_earlier && must_follow(call, other);
        bool competes = is_running && is_same_kind(args_of(other), args_of(call));
        if (is_running)
            total_bytes += estimate_bytes(other);
        if (follows)
            follows_any = true;
        if (competes)
            running_of_kind++;
        if (competes && !other->timed_out)
            is_only_one_of_kind = false;
        if (follows || competes) {
            uint64_t progress_ms = last_progress_ms(other, now_ms);
            if (progress_ms > call->waiting_since_ms)
                call->waiting_since_ms = progress_ms;
        }
    }
    if (follows_any || running_of_kind >= MAX_RUNNING_OF_A_KIND)
        return false;
    return is_only_one_of_kind || total_bytes <= call->service->limits.memory_bytes;
}

/* ---- Running calls */

/* The body of a request's thread. The thread takes no signals, so passing the limit on a file's
 * size is an error like any other, and not a SIGXFSZ. */
static void *run_request(void *context)
{
    struct storage_call *call = context;
    if (storage_request_run(&call->channel.request, &call->outcome))
        call->outcome = (struct status){CODE_OK, ""};
    request_channel_finish(&call->channel);
    return NULL;
}

static void start(struct storage_call *call)
{
    struct status cause;
    if (system_start_thread(&call->thread, run_request, call, &cause)) {
        call->state = CALL_RUNNING;
    } else {
        call->state = CALL_DONE;
        status_set(&call->outcome, cause.code, "the checkpoint storage %s", cause.message);
    }
}

static void poll_deadline(struct storage_call *call, uint64_t now_ms)
{
    const struct storage_service_limits *limits = &call->service->limits;
    const char *operation = call->channel.watch.operation;
    uint64_t progress_ms = last_progress_ms(call, now_ms);
    if (now_ms < progress_ms || now_ms - progress_ms < limits->timeout_ms)
        return;
    if (!call->link.status.code) {
        struct label folder = layout_job_folder(args_of(call)->job);
        status_set(
            &call->link.status, CODE_DEADLINE,
            "the storage has not answered for %g s, when asked to %s %s; check the storage and "
            "the network, or raise %s",
            (double)limits->timeout_ms / 1000, operation ? operation : "use",
            blob_store_locate(&call->channel.request.blobs, folder.text).text,
            limits->timeout_flag);
    }
    call->timed_out = true;
    cancel(call);
}

static void poll_call(struct storage_call *call, uint64_t now_ms)
{
    if (args_of(call) && call->state == CALL_WAITING) {
        if (!call->waiting_since_ms)
            call->waiting_since_ms = now_ms;
        if (poll_turn(call, now_ms))
            start(call);
    }

    /* The log is flushed after this check, so that a finished request's last lines are in it. */
    bool finished = request_channel_is_finished(&call->channel);
    uint64_t backlog_bytes = finished ? 0 : backlog_of(call);
    request_channel_flush_log(&call->channel, &call->service->log);
    if (finished && call->state == CALL_RUNNING) {
        pthread_join(call->thread, NULL);
        call->state = CALL_DONE;
        request_channel_discard_input(&call->channel);
    }
    if (args_of(call) && call->state != CALL_DONE && !call->timed_out)
        poll_deadline(call, now_ms);

    struct link *link = &call->link;
    if (call->closed || link->ended)
        return;
    if (backlog_bytes != link->backlog_bytes) {
        link->backlog_bytes = backlog_bytes;
        call->link_changed = true;
    }
    if (!link->waiting)
        deliver_answer(link);
    /* The link ends only once the caller has taken every answer. */
    if (!link->waiting && (call->state == CALL_DONE || call->timed_out)) {
        if (!link->status.code)
            link->status = call->outcome;
        link->ended = true;
        call->link_changed = true;
    }
}

static void call_free(struct storage_call *call)
{
    request_channel_destroy(&call->channel);
    message_free(call->first_message);
    free(call);
}

bool storage_service_poll(struct storage_service *service)
{
    bool changed = false;
    uint64_t now_ms = system_now_ms();
    struct storage_call **place = &service->calls;
    while (*place) {
        struct storage_call *call = *place;
        poll_call(call, now_ms);
        if (call->link_changed && !call->closed)
            changed = true;
        call->link_changed = false;
        if (call->closed && call->state == CALL_DONE) {
            *place = call->next;
            call_free(call);
        } else {
            place = &call->next;
        }
    }
    return changed;
}

bool storage_service_is_busy(const struct storage_service *service)
{
    for (const struct storage_call *call = service->calls; call; call = call->next)
        if ((call->first_message || call->state == CALL_DONE) && !call->link.ended)
            return true;
    return false;
}

/* ---- The service */

struct storage_service *storage_service_open(const char *storage, struct log log,
                                             struct status *status)
{
    struct storage_service *service = calloc(1, sizeof *service);
    if (!service) {
        status_set_memory(status);
        return NULL;
    }
    service->log = log;
    service->limits = (struct storage_service_limits){UINT64_MAX, UINT64_MAX, ""};
    if (!storage_config_load(&service->config, storage, status)) {
        storage_service_close(service);
        return NULL;
    }
    return service;
}

void storage_service_set_limits(struct storage_service *service,
                                struct storage_service_limits limits)
{
    service->limits = limits;
}

bool storage_service_probe(struct storage_service *service, Wire__StorageRequest__Kind kind,
                           uint64_t *storage_id, struct status *status)
{
    *storage_id = 0;
    struct link *link = storage_service_call(service);
    if (!link)
        return fail_memory(status);
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = kind;
    frame_send(link, (struct round_id){0}, &request.base, NULL);
    while (!link->ended) {
        if (!storage_service_poll(service))
            poll(NULL, 0, 1);
        for (; link->waiting; link_skip(link))
            *storage_id = message_frame(link->waiting)->checkpoint->id;
    }
    *status = link->status;
    link_close(link, NULL);
    storage_service_poll(service); /* frees the call */
    return status->code == CODE_OK;
}

void storage_service_close(struct storage_service *service)
{
    if (!service)
        return;
    for (struct storage_call *call = service->calls; call; call = call->next)
        cancel(call);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += CLOSE_TIMEOUT_SECONDS;
    while (service->calls) {
        struct storage_call *call = service->calls;
        if (call->state == CALL_RUNNING && pthread_timedjoin_np(call->thread, NULL, &deadline) != 0)
            return; /* the stuck thread still uses the call and the config */
        service->calls = call->next;
        call_free(call);
    }
    storage_config_free(&service->config);
    free(service);
}

const char *storage_service_location(const struct storage_service *service)
{
    return service->config.location;
}

uint64_t storage_service_trial_latest(const struct storage_service *service)
{
    return service->config.retention.trial_latest;
}
