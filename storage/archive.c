/* The carrier of an archive's links: two queues for each, between the caller and a thread. */
#include "storage/archive.h"

#include <poll.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/limits.h"
#include "common/system.h"
#include "common/text.h"
#include "storage/errand.h"

enum {
    /* What may wait in each direction: several polls' worth for the fastest disk. */
    WINDOW_BYTES = 8 << 20,
    MAX_RUNNING_OF_A_KIND = 4,
    /* What an errand takes at most: its queues and buffers, and the descriptions of its tensors. */
    ERRAND_BYTES = 24 << 20,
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
    struct archive *archive;
    struct call *next;
    struct message *opening; /* holds the Errand */
    pthread_t thread;
    bool running; /* started and not yet joined */
    bool over;    /* joined, or never to start; `outcome` is then the caller's */
    bool closed;
    bool changed;
    bool overdue;      /* its link has been ended, though its thread may not have */
    uint64_t since_ms; /* while it waits to start: when what it waits for last got on */

    struct errand errand;
    struct status outcome;
    struct watch watch;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t stirred;
    struct queue input;
    struct queue output;
    struct note *notes;
    bool returned;
};

struct archive {
    struct storage_config config;
    struct log log;
    struct archive_limits limits;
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
    struct parcel *header = message_encode(body, payload->bytes, &header_bytes);
    struct iovec *parts = calloc(1 + payload->count, sizeof *parts);
    if (header && parts) {
        parts[0] = (struct iovec){header->bytes, header_bytes};
        for (size_t i = 0; i < payload->count; i++)
            parts[1 + i] = payload->parts[i];
        struct payload wire = {parts, 1 + payload->count, header_bytes + payload->bytes,
                               payload->loan};
        message = message_decode(&wire__frame__descriptor, &wire, status);
    } else {
        status_set_memory(status);
    }
    free(header);
    free(parts);
    return message;
}

/* ---- The errand's thread */

static struct call *call_of(struct errand *errand)
{
    return (struct call *)((char *)errand - offsetof(struct call, errand));
}

struct message *errand_receive(struct errand *errand, struct status *status)
{
    struct call *call = call_of(errand);
    pthread_mutex_lock(&call->lock);
    bool wanted;
    while ((wanted = store_goes_on(&errand->store, status)) && !call->input.first)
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

bool errand_answer(struct errand *errand, const ProtobufCMessage *body,
                   const struct payload *payload, struct status *status)
{
    static const struct link_carrier keeper = {.send = keep_frame};
    struct link framed = {.carrier = &keeper};
    frame_send(&framed, (struct stamp){0}, body, payload);
    if (!framed.waiting) {
        *status = framed.status;
        return false;
    }
    struct call *call = call_of(errand);
    pthread_mutex_lock(&call->lock);
    bool wanted;
    while ((wanted = store_goes_on(&errand->store, status)) && call->output.bytes >= WINDOW_BYTES)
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
    if (errand_run(&call->errand, &status))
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
    if (frame->body_case != WIRE__FRAME__BODY_ERRAND)
        return fail_unexpected(status, frame, "in place of an Errand");
    call->errand.order = frame->errand;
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

struct link *archive_call(struct archive *archive)
{
    static const struct link_carrier carrier = {call_send, deliver, call_close};
    struct call *call = calloc(1, sizeof *call);
    if (!call)
        return NULL;
    call->link.carrier = &carrier;
    text_format(call->link.peer, sizeof call->link.peer, "the checkpoint storage");
    call->archive = archive;
    call->errand.store = store_make(&archive->config, &call->watch);
    call->errand.log = (struct log){keep_note, call};
    pthread_mutex_init(&call->lock, NULL);
    pthread_cond_init(&call->stirred, NULL);
    struct call **tail = &archive->calls;
    while (*tail)
        tail = &(*tail)->next;
    *tail = call;
    return &call->link;
}

/* ---- Polling */

static bool changes_catalog(Wire__Errand__Kind kind)
{
    return kind == WIRE__ERRAND__KIND__KIND_BEGIN || kind == WIRE__ERRAND__KIND__KIND_COMMIT ||
           kind == WIRE__ERRAND__KIND__KIND_ABANDON || kind == WIRE__ERRAND__KIND__KIND_RETIRE;
}

/* Changes to a job's folder happen in the order asked for, and a cancelled write clears up before
 * the next begins. Otherwise an ABANDON could pull the files from under a COMMIT. An overdue errand
 * is cancelled and may never end, so it holds nothing up. */
static bool must_follow(const struct call *call, const struct call *earlier)
{
    const Wire__Errand *order = earlier->errand.order;
    return !earlier->overdue && strcmp(order->job, call->errand.order->job) == 0 &&
           (changes_catalog(order->kind) ||
            (order->kind == WIRE__ERRAND__KIND__KIND_WRITE && earlier->closed));
}

/* An errand with no record may meet a checkpoint of any size. */
static uint64_t estimate_bytes(const struct call *call)
{
    const Wire__Errand *order = call->errand.order;
    bool reads_tensors = order->kind == WIRE__ERRAND__KIND__KIND_OPEN ||
                         order->kind == WIRE__ERRAND__KIND__KIND_LIST ||
                         order->kind == WIRE__ERRAND__KIND__KIND_VERIFY;
    uint64_t tensors = reads_tensors ? MAX_TENSORS : 0;
    if (order->record)
        tensors = order->record->n_tensors;
    uint64_t rclone_bytes = *call->archive->config.remote ? RCLONE_BYTES : 0;
    return ERRAND_BYTES + rclone_bytes + tensors * BYTES_PER_TENSOR;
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
static bool is_same_kind(const Wire__Errand *a, const Wire__Errand *b)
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
    for (const struct call *other = call->archive->calls; other; other = other->next) {
        is_earlier &= other != call;
        if (!other->errand.order || other->over || other == call)
            continue;
        bool follows = is_earlier && must_follow(call, other);
        bool shares_turns = other->running && is_same_kind(other->errand.order, call->errand.order);
        must_wait |= follows;
        running += shares_turns;
        has_company |= shares_turns && !other->overdue;
        bytes += other->running ? estimate_bytes(other) : 0;
        if ((follows || shares_turns) && alive_until_ms(other, now_ms) > call->since_ms)
            call->since_ms = alive_until_ms(other, now_ms);
    }
    return !must_wait && running < MAX_RUNNING_OF_A_KIND &&
           (!has_company || bytes <= call->archive->limits.memory_bytes);
}

static void check_deadline(struct call *call, uint64_t now_ms)
{
    const struct archive *archive = call->archive;
    const char *operation = call->watch.operation;
    uint64_t alive_ms = alive_until_ms(call, now_ms);
    if (now_ms < alive_ms || now_ms - alive_ms < archive->limits.timeout_ms)
        return;
    const char *job = call->errand.order->job;
    if (!call->link.status.code)
        status_set(
            &call->link.status, CODE_DEADLINE,
            "the storage has not answered for %g s, when asked to %s %s; check the storage and "
            "the network, or raise %s",
            (double)archive->limits.timeout_ms / 1000, operation ? operation : "use",
            store_locate(&call->errand.store, layout_job_folder(job).text).text,
            archive->limits.timeout_flag);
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
    if (call->errand.order && !call->since_ms)
        call->since_ms = now_ms;
    if (call->errand.order && !call->running && !call->over && may_start(call, now_ms))
        start(call);
    pthread_mutex_lock(&call->lock);
    bool returned = call->returned;
    uint64_t backlog_bytes = returned ? 0 : backlog_of(call);
    struct note *notes = call->notes;
    call->notes = NULL;
    pthread_mutex_unlock(&call->lock);
    log_notes(notes, &call->archive->log);
    if (returned && call->running)
        join(call);
    if (call->errand.order && !call->over && !call->overdue)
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

bool archive_poll(struct archive *archive)
{
    bool changed = false;
    uint64_t now_ms = system_now_ms();
    for (struct call **place = &archive->calls, *call; (call = *place);) {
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

bool archive_is_busy(const struct archive *archive)
{
    for (const struct call *call = archive->calls; call; call = call->next)
        if ((call->opening || call->over) && !call->link.ended)
            return true;
    return false;
}

/* ---- The archive */

struct archive *archive_open(const char *storage, struct log log, struct status *status)
{
    struct archive *archive = calloc(1, sizeof *archive);
    if (!archive) {
        status_set_memory(status);
        return NULL;
    }
    archive->log = log;
    archive->limits = (struct archive_limits){UINT64_MAX, UINT64_MAX, ""};
    if (!storage_config_load(&archive->config, storage, status)) {
        archive_close(archive);
        return NULL;
    }
    return archive;
}

void archive_set_limits(struct archive *archive, struct archive_limits limits)
{
    archive->limits = limits;
}

bool archive_probe(struct archive *archive, Wire__Errand__Kind kind, uint64_t *storage_id,
                   struct status *status)
{
    *storage_id = 0;
    struct link *link = archive_call(archive);
    if (!link)
        return fail_memory(status);
    Wire__Errand errand = WIRE__ERRAND__INIT;
    errand.kind = kind;
    frame_send(link, (struct stamp){0}, &errand.base, NULL);
    while (!link->ended) {
        if (!archive_poll(archive))
            poll(NULL, 0, 1);
        for (; link->waiting; link_skip(link))
            *storage_id = message_frame(link->waiting)->checkpoint->id;
    }
    *status = link->status;
    link_close(link, NULL);
    archive_poll(archive);
    return status->code == CODE_OK;
}

void archive_close(struct archive *archive)
{
    if (!archive)
        return;
    for (struct call *call = archive->calls; call; call = call->next)
        cancel(call);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += CLOSE_TIMEOUT_SECONDS;
    for (struct call *call; (call = archive->calls);) {
        if (call->running && pthread_timedjoin_np(call->thread, NULL, &deadline) != 0)
            return;
        archive->calls = call->next;
        call_free(call);
    }
    storage_config_free(&archive->config);
    free(archive);
}

const char *archive_location(const struct archive *archive)
{
    return archive->config.location;
}
