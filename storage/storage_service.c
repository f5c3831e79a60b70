/* The carrier of an archive's links: two queues for each, between the caller and a thread. */
#include "storage/storage_service.h"

#include <poll.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/limits.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "storage/storage_request.h"

enum {
    /* What may wait in each direction: several polls' worth for the fastest disk. */
    WINDOW_BYTES = 8 << 20,
    MAX_RUNNING_OF_A_KIND = 4,
    /* What an errand takes at most: its queues and buffers, and the descriptions of its tensors. */
    REQUEST_BYTES = 24 << 20,
    RCLONE_BYTES = 96 << 20,
    BYTES_PER_TENSOR = 3 << 10,
    /* The timeout for finishing a file grows with its size, as if it were flushed at this speed. */
    SLOWEST_FLUSH_BYTES_PER_MS = 10000,
    CLOSE_TIMEOUT_SECONDS = 3,
};

struct queue {
    struct message *first;
    struct message *last;
    uint64_t bytes;
};

struct note {
    struct note *next;
    enum log_level level;
    char line[];
};

struct call {
    /* The caller's thread has these to itself. */
    struct link link;
    struct storage_service *service;
    struct call *next;
    struct message *opening; /* holds the StorageRequest */
    pthread_t thread;
    bool running; /* started and not yet joined */
    bool over;    /* joined, or never to start; `outcome` is then the caller's */
    bool closed;
    bool changed;
    bool overdue;      /* its link has been ended, though its thread may not have */
    uint64_t since_ms; /* while it waits to start: when what it waits for last got on */

    struct storage_request request;
    struct status outcome;
    struct watch watch;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t stirred;
    struct queue input;
    struct queue output;
    struct note *notes;
    bool returned;
};

struct storage_service {
    struct storage_config config;
    struct log log;
    struct storage_service_limits limits;
    struct call *calls; /* oldest first */
};

/* ---- Queues */

static uint64_t weight(const struct message *message)
{
    return message->payload.bytes + message->arena_bytes;
}

static void queue_push(struct queue *queue, struct message *message)
{
    *(queue->first ? &queue->last->next : &queue->first) = message;
    queue->last = message;
    queue->bytes += weight(message);
}

static struct message *queue_pop(struct queue *queue)
{
    struct message *message = queue->first;
    if (message) {
        queue->first = message->next;
        queue->bytes -= weight(message);
        message->next = NULL;
    }
    return message;
}

/* Loans are dropped outside the lock, since their owners may do anything then. */
static void discard(struct call *call, struct queue *queue)
{
    pthread_mutex_lock(&call->lock);
    struct queue taken = *queue;
    *queue = (struct queue){0};
    pthread_mutex_unlock(&call->lock);
    while (taken.first)
        message_free(queue_pop(&taken));
}

/* A copy of the body, which shares the payload. */
static struct message *wrap(const ProtobufCMessage *body, const struct payload *payload,
                            struct status *status)
{
    size_t header_bytes;
    struct message *message = NULL;
    struct counted_buffer *header = message_encode(body, payload->bytes, &header_bytes);
    struct iovec *parts = calloc(1 + payload->count, sizeof *parts);
    if (header && parts) {
        parts[0] = (struct iovec){header->bytes, header_bytes};
        for (size_t i = 0; i < payload->count; i++)
            parts[1 + i] = payload->parts[i];
        struct payload wire = {parts, 1 + payload->count, header_bytes + payload->bytes,
                               payload->refcount};
        message = message_decode(&wire__frame__descriptor, &wire, status);
    } else {
        status_set_memory(status);
    }
    free(header);
    free(parts);
    return message;
}

/* ---- The errand's thread */

static struct call *call_of(struct storage_request *request)
{
    return (struct call *)((char *)request - offsetof(struct call, request));
}

struct message *storage_request_receive(struct storage_request *request, struct status *status)
{
    struct call *call = call_of(request);
    pthread_mutex_lock(&call->lock);
    bool wanted;
    while ((wanted = blob_store_goes_on(&request->blobs, status)) && !call->input.first)
        pthread_cond_wait(&call->stirred, &call->lock);
    struct message *message = wanted ? queue_pop(&call->input) : NULL;
    pthread_mutex_unlock(&call->lock);
    return message;
}

/* A link on which frame_send() leaves its frame as a message. */
static void keep_frame(struct link *link, const ProtobufCMessage *body,
                       const struct payload *payload)
{
    link->waiting = wrap(body, payload, &link->status);
}

bool storage_request_answer(struct storage_request *request, const ProtobufCMessage *body,
                            const struct payload *payload, struct status *status)
{
    static const struct link_carrier keeper = {.send = keep_frame};
    struct link framed = {.carrier = &keeper};
    frame_send(&framed, (struct round_id){0}, body, payload);
    if (!framed.waiting) {
        *status = framed.status;
        return false;
    }
    struct call *call = call_of(request);
    pthread_mutex_lock(&call->lock);
    bool wanted;
    while ((wanted = blob_store_goes_on(&request->blobs, status)) &&
           call->output.bytes >= WINDOW_BYTES)
        pthread_cond_wait(&call->stirred, &call->lock);
    queue_push(&call->output, framed.waiting);
    pthread_mutex_unlock(&call->lock);
    return wanted;
}

static void keep_note(void *context, enum log_level level, const char *line)
{
    struct call *call = context;
    struct note *note = calloc(1, sizeof *note + strlen(line) + 1);
    if (!note)
        return;
    note->level = level;
    stpcpy(note->line, line);
    pthread_mutex_lock(&call->lock);
    struct note **tail = &call->notes;
    while (*tail)
        tail = &(*tail)->next;
    *tail = note;
    pthread_mutex_unlock(&call->lock);
}

static void *run(void *context)
{
    struct call *call = context;
    struct status status;
    if (storage_request_run(&call->request, &status))
        status = (struct status){CODE_OK, ""};
    pthread_mutex_lock(&call->lock);
    call->outcome = status;
    call->returned = true;
    pthread_mutex_unlock(&call->lock);
    return NULL;
}

/* ---- The link */

static void cancel(struct call *call)
{
    pthread_mutex_lock(&call->lock);
    call->watch.cancelled = true;
    pthread_cond_signal(&call->stirred);
    pthread_mutex_unlock(&call->lock);
    call->over |= !call->running;
    discard(call, &call->input);
}

/* An errand that has yet to start has no room, so that one which waits its turn holds no spans. */
static uint64_t backlog_of(const struct call *call)
{
    if (!call->running)
        return LINK_ROOM_BYTES;
    return call->input.bytes > WINDOW_BYTES ? call->input.bytes - WINDOW_BYTES : 0;
}

static bool accept_message(struct call *call, struct message *message, struct status *status)
{
    if (call->opening) {
        pthread_mutex_lock(&call->lock);
        queue_push(&call->input, message);
        call->link.backlog_bytes = backlog_of(call);
        pthread_cond_signal(&call->stirred);
        pthread_mutex_unlock(&call->lock);
        return true;
    }
    call->opening = message;
    const Wire__Frame *frame = message_frame(message);
    if (frame->body_case != WIRE__FRAME__BODY_STORAGE_REQUEST)
        return fail_unexpected(status, frame, "in place of a StorageRequest");
    call->request.order = frame->storage_request;
    call->link.backlog_bytes = backlog_of(call);
    return true;
}

static void call_send(struct link *link, const ProtobufCMessage *body,
                      const struct payload *payload)
{
    struct call *call = (struct call *)link;
    if (call->over || call->watch.cancelled)
        return;
    struct message *message = wrap(body, payload, &link->status);
    if (!message || !accept_message(call, message, &link->status))
        cancel(call);
}

static void deliver(struct link *link)
{
    struct call *call = (struct call *)link;
    pthread_mutex_lock(&call->lock);
    link->waiting = queue_pop(&call->output);
    if (link->waiting)
        pthread_cond_signal(&call->stirred);
    pthread_mutex_unlock(&call->lock);
    call->changed |= link->waiting != NULL;
}

static void call_close(struct link *link, const struct status *status)
{
    (void)status;
    struct call *call = (struct call *)link;
    call->closed = true;
    cancel(call);
}

struct link *storage_service_call(struct storage_service *service)
{
    static const struct link_carrier carrier = {call_send, deliver, call_close};
    struct call *call = calloc(1, sizeof *call);
    if (!call)
        return NULL;
    call->link.carrier = &carrier;
    text_format(call->link.peer, sizeof call->link.peer, "the checkpoint storage");
    call->service = service;
    call->request.blobs = blob_store_make(&service->config, &call->watch);
    call->request.log = (struct log){keep_note, call};
    pthread_mutex_init(&call->lock, NULL);
    pthread_cond_init(&call->stirred, NULL);
    struct call **tail = &service->calls;
    while (*tail)
        tail = &(*tail)->next;
    *tail = call;
    return &call->link;
}

/* ---- Polling */

static bool changes_catalog(Wire__StorageRequest__Kind kind)
{
    return kind == WIRE__STORAGE_REQUEST__KIND__KIND_BEGIN ||
           kind == WIRE__STORAGE_REQUEST__KIND__KIND_COMMIT ||
           kind == WIRE__STORAGE_REQUEST__KIND__KIND_ABANDON ||
           kind == WIRE__STORAGE_REQUEST__KIND__KIND_RETIRE;
}

/* Changes to a job's folder happen in the order asked for, and a cancelled write clears up before
 * the next begins. Otherwise an ABANDON could pull the files from under a COMMIT. An overdue errand
 * is cancelled and may never end, so it holds nothing up. */
static bool must_follow(const struct call *call, const struct call *earlier)
{
    const Wire__StorageRequest *order = earlier->request.order;
    return !earlier->overdue && strcmp(order->job, call->request.order->job) == 0 &&
           (changes_catalog(order->kind) ||
            (order->kind == WIRE__STORAGE_REQUEST__KIND__KIND_WRITE && earlier->closed));
}

/* An errand with no record may meet a checkpoint of any size. */
static uint64_t estimate_bytes(const struct call *call)
{
    const Wire__StorageRequest *order = call->request.order;
    bool reads_tensors = order->kind == WIRE__STORAGE_REQUEST__KIND__KIND_OPEN ||
                         order->kind == WIRE__STORAGE_REQUEST__KIND__KIND_LIST ||
                         order->kind == WIRE__STORAGE_REQUEST__KIND__KIND_VERIFY;
    uint64_t tensors = reads_tensors ? MAX_TENSORS : 0;
    if (order->record)
        tensors = order->record->n_tensors;
    uint64_t rclone_bytes = *call->service->config.remote ? RCLONE_BYTES : 0;
    return REQUEST_BYTES + rclone_bytes + tensors * BYTES_PER_TENSOR;
}

/* Up to when the storage is known to have kept this errand going. */
static uint64_t alive_until_ms(const struct call *call, uint64_t now_ms)
{
    if (!call->running)
        return call->since_ms;
    if (!call->watch.operation)
        return now_ms;
    return call->watch.since_ms + call->watch.unsynced_bytes / SLOWEST_FLUSH_BYTES_PER_MS;
}

/* A READ with no map is a reader's, and lasts for as long as its reader likes. */
static bool is_same_kind(const Wire__StorageRequest *a, const Wire__StorageRequest *b)
{
    return a->kind == b->kind && (a->record && a->record->map) == (b->record && b->record->map);
}

/* Each kind has its own turns, so that no number of listings or readers can keep a save or a load
 * waiting. An errand that waits has its deadline put off for as long as those ahead of it make
 * progress. */
static bool may_start(struct call *call, uint64_t now_ms)
{
    uint64_t bytes = estimate_bytes(call);
    size_t running = 0;
    bool has_company = false;
    bool must_wait = false;
    bool is_earlier = true;
    for (const struct call *other = call->service->calls; other; other = other->next) {
        is_earlier &= other != call;
        if (!other->request.order || other->over || other == call)
            continue;
        bool follows = is_earlier && must_follow(call, other);
        bool shares_turns =
            other->running && is_same_kind(other->request.order, call->request.order);
        must_wait |= follows;
        running += shares_turns;
        has_company |= shares_turns && !other->overdue;
        bytes += other->running ? estimate_bytes(other) : 0;
        if ((follows || shares_turns) && alive_until_ms(other, now_ms) > call->since_ms)
            call->since_ms = alive_until_ms(other, now_ms);
    }
    return !must_wait && running < MAX_RUNNING_OF_A_KIND &&
           (!has_company || bytes <= call->service->limits.memory_bytes);
}

static void check_deadline(struct call *call, uint64_t now_ms)
{
    const struct storage_service *service = call->service;
    const char *operation = call->watch.operation;
    uint64_t alive_ms = alive_until_ms(call, now_ms);
    if (now_ms < alive_ms || now_ms - alive_ms < service->limits.timeout_ms)
        return;
    const char *job = call->request.order->job;
    if (!call->link.status.code)
        status_set(
            &call->link.status, CODE_DEADLINE,
            "the storage has not answered for %g s, when asked to %s %s; check the storage and "
            "the network, or raise %s",
            (double)service->limits.timeout_ms / 1000, operation ? operation : "use",
            blob_store_locate(&call->request.blobs, layout_job_folder(job).text).text,
            service->limits.timeout_flag);
    call->overdue = true;
    cancel(call);
}

/* The thread takes no signals, so a file over the size limit is an error like any other. */
static void start(struct call *call)
{
    struct status cause;
    call->running = system_start_thread(&call->thread, run, call, &cause);
    call->over = !call->running;
    if (call->over)
        status_set(&call->outcome, cause.code, "the checkpoint storage %s", cause.message);
}

static void join(struct call *call)
{
    pthread_join(call->thread, NULL);
    call->running = false;
    call->over = true;
    discard(call, &call->input);
}

static void log_notes(struct note *note, const struct log *log)
{
    for (struct note *next; note; note = next) {
        next = note->next;
        if (log->write)
            log->write(log->context, note->level, note->line);
        free(note);
    }
}

static void poll_call(struct call *call, uint64_t now_ms)
{
    struct link *link = &call->link;
    if (call->request.order && !call->since_ms)
        call->since_ms = now_ms;
    if (call->request.order && !call->running && !call->over && may_start(call, now_ms))
        start(call);
    pthread_mutex_lock(&call->lock);
    bool returned = call->returned;
    uint64_t backlog_bytes = returned ? 0 : backlog_of(call);
    struct note *notes = call->notes;
    call->notes = NULL;
    pthread_mutex_unlock(&call->lock);
    log_notes(notes, &call->service->log);
    if (returned && call->running)
        join(call);
    if (call->request.order && !call->over && !call->overdue)
        check_deadline(call, now_ms);
    if (call->closed || link->ended)
        return;
    call->changed |= backlog_bytes != link->backlog_bytes;
    link->backlog_bytes = backlog_bytes;
    if (!link->waiting)
        deliver(link);
    if (!link->waiting && (call->over || call->overdue)) {
        if (!link->status.code)
            link->status = call->outcome;
        call->changed = link->ended = true;
    }
}

static void call_free(struct call *call)
{
    discard(call, &call->input);
    discard(call, &call->output);
    log_notes(call->notes, &(struct log){0});
    message_free(call->opening);
    pthread_cond_destroy(&call->stirred);
    pthread_mutex_destroy(&call->lock);
    free(call);
}

bool storage_service_poll(struct storage_service *service)
{
    bool changed = false;
    uint64_t now_ms = system_now_ms();
    for (struct call **place = &service->calls, *call; (call = *place);) {
        poll_call(call, now_ms);
        changed |= call->changed && !call->closed;
        call->changed = false;
        if (call->closed && call->over) {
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
    for (const struct call *call = service->calls; call; call = call->next)
        if ((call->opening || call->over) && !call->link.ended)
            return true;
    return false;
}

/* ---- The archive */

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
    storage_service_poll(service);
    return status->code == CODE_OK;
}

void storage_service_close(struct storage_service *service)
{
    if (!service)
        return;
    for (struct call *call = service->calls; call; call = call->next)
        cancel(call);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += CLOSE_TIMEOUT_SECONDS;
    for (struct call *call; (call = service->calls);) {
        if (call->running && pthread_timedjoin_np(call->thread, NULL, &deadline) != 0)
            return;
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
