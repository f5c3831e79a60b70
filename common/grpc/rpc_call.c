#include "common/grpc/rpc_call.h"

#include <stdlib.h>
#include <string.h>

#include <grpc/byte_buffer.h>
#include <grpc/support/alloc.h>

#include "common/base/system.h"
#include "common/base/text.h"
#include "common/grpc/congestion.h"

/* gRPC synchronises its threads and ours with locks that ThreadSanitizer cannot see, so these tell
 * it of the ordering. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define TSAN_RELEASE(object) __tsan_release(object)
#define TSAN_ACQUIRE(object) __tsan_acquire(object)
#else
#define TSAN_RELEASE(object) (void)(object)
#define TSAN_ACQUIRE(object) (void)(object)
#endif

enum {
    /* How long a closed link's last messages may wait for a peer that does not read. */
    LINGER_TIMEOUT_MS = 30000
};

/* The kinds of operation on a call, each of which is started as a gRPC batch of its own. gRPC
 * allows one of each kind at a time. */
enum batch_kind {
    BATCH_SEND_HEADERS,
    BATCH_RECEIVE_HEADERS,
    BATCH_RECEIVE,
    BATCH_SEND,
    BATCH_FINISH, /* tells the peer that this side will send no more */
    BATCH_END,    /* waits for the end of the call */
    BATCH_KINDS,
};

struct outgoing_message {
    STAILQ_ENTRY(outgoing_message) entry;
    grpc_byte_buffer *buffer;
    uint64_t bytes;
};

struct link_call {
    struct link link; /* first, so that a pointer to the link is one to the call */
    LIST_ENTRY(link_call) entry;
    const struct rpc_method *method;
    grpc_call *handle;
    grpc_channel *channel; /* NULL on the accepting side */
    struct completion completions[BATCH_KINDS];
    unsigned running; /* a bit for each kind of batch */

    STAILQ_HEAD(, outgoing_message) outbox; /* the first is being sent, if any is */
    grpc_byte_buffer *received;
    bool is_ready_for_bulk;
    bool exhausted;             /* no more messages will arrive */
    bool over;                  /* gRPC has ended the call */
    bool finishing;             /* once the outbox is empty, say that nothing follows */
    uint64_t closed_ms;         /* when the owner closed the link; 0 until then */
    struct status close_status; /* what the accepting side ends the call with */

    grpc_metadata authorization; /* on the dialling side */
    grpc_metadata_array headers;
    grpc_metadata_array trailers;
    grpc_status_code code;
    grpc_slice details;
    int cancelled;
};

static bool is_running(const struct link_call *call, enum batch_kind kind)
{
    return call->running >> kind & 1;
}

/* Ends the call from this side, with the same status for the owner and the peer. */
static void abandon(struct link_call *call, const struct status *status)
{
    if (call->link.ended)
        return;
    call->link.ended = true;
    call->link.status = *status;
    grpc_call_cancel_with_status(call->handle, (grpc_status_code)status->code, status->message,
                                 NULL);
}

static void abandon_for_memory(struct link_call *call)
{
    struct status status;
    status_set_memory(&status);
    abandon(call, &status);
}

static void start_batch(struct link_call *call, enum batch_kind kind, const grpc_op *op)
{
    grpc_call_error error =
        grpc_call_start_batch(call->handle, op, 1, &call->completions[kind], NULL);
    if (error == GRPC_CALL_OK) {
        call->running |= 1U << kind;
        return;
    }
    struct status status;
    status_set(&status, CODE_INTERNAL, "gRPC refused an operation (%s); please report this",
               grpc_call_error_to_string(error));
    abandon(call, &status);
}

static void drop_first_outgoing(struct link_call *call)
{
    struct outgoing_message *outgoing = STAILQ_FIRST(&call->outbox);
    STAILQ_REMOVE_HEAD(&call->outbox, entry);
    call->link.backlog_bytes -= outgoing->bytes;
    grpc_byte_buffer_destroy(outgoing->buffer);
    free(outgoing);
}

static void destroy(struct link_call *call)
{
    while (!STAILQ_EMPTY(&call->outbox))
        drop_first_outgoing(call);
    LIST_REMOVE(call, entry);
    grpc_metadata_array_destroy(&call->headers);
    grpc_metadata_array_destroy(&call->trailers);
    grpc_slice_unref(call->details);
    grpc_slice_unref(call->authorization.value);
    grpc_call_unref(call->handle);
    if (call->channel)
        grpc_channel_destroy(call->channel);
    free(call);
}

static void finish(struct link_call *call)
{
    call->finishing = false;
    if (call->channel) {
        start_batch(call, BATCH_FINISH, &(grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT});
        return;
    }
    call->details = grpc_slice_from_copied_string(call->close_status.message);
    grpc_op op = {.op = GRPC_OP_SEND_STATUS_FROM_SERVER};
    op.data.send_status_from_server.status = (grpc_status_code)call->close_status.code;
    op.data.send_status_from_server.status_details = &call->details;
    start_batch(call, BATCH_FINISH, &op);
}

/* Starts the next receive and the next send, if they can start. */
static void advance(struct link_call *call)
{
    struct link *link = &call->link;
    /* A last message and the end of the call can complete in either order. */
    if (call->over && !is_running(call, BATCH_RECEIVE))
        link->ended = true;
    bool open = !link->ended && !call->over;
    if (open && !call->closed_ms && !call->exhausted && !link->waiting &&
        !is_running(call, BATCH_RECEIVE))
        start_batch(call, BATCH_RECEIVE,
                    &(grpc_op){.op = GRPC_OP_RECV_MESSAGE,
                               .data.recv_message.recv_message = &call->received});
    if (open && !is_running(call, BATCH_SEND)) {
        struct outgoing_message *next = STAILQ_FIRST(&call->outbox);
        if (next)
            start_batch(call, BATCH_SEND,
                        &(grpc_op){.op = GRPC_OP_SEND_MESSAGE,
                                   .data.send_message.send_message = next->buffer});
        else if (call->finishing)
            finish(call);
    }
}

static void advance_or_destroy(struct link_call *call)
{
    advance(call);
    if (call->closed_ms && !call->running)
        destroy(call);
}

static void complete(struct link_call *call, enum batch_kind kind)
{
    call->running &= ~(1U << kind);
    advance_or_destroy(call);
}

/* Owns a buffer that gRPC has received. The message that is parsed from it holds a reference, since
 * its payload points into the buffer. */
struct received_buffer {
    struct refcount refcount;
    grpc_byte_buffer *buffer;
    struct iovec parts[];
};

static void received_buffer_release(struct refcount *refcount)
{
    grpc_byte_buffer_destroy(((struct received_buffer *)refcount)->buffer);
    free(refcount);
}

static void parse(struct link_call *call, grpc_byte_buffer *buffer)
{
    grpc_slice_buffer *slices = &buffer->data.raw.slice_buffer;
    struct received_buffer *owner = malloc(sizeof *owner + slices->count * sizeof(struct iovec));
    if (!owner) {
        grpc_byte_buffer_destroy(buffer);
        abandon_for_memory(call);
        return;
    }
    atomic_init(&owner->refcount.holders, 1);
    owner->refcount.release = received_buffer_release;
    owner->buffer = buffer;
    for (size_t i = 0; i < slices->count; i++)
        owner->parts[i] = (struct iovec){GRPC_SLICE_START_PTR(slices->slices[i]),
                                         GRPC_SLICE_LENGTH(slices->slices[i])};
    struct payload wire = {owner->parts, slices->count, slices->length, &owner->refcount};
    const ProtobufCMessageDescriptor *type =
        call->channel ? call->method->response : call->method->request;
    struct status status;
    call->link.waiting = message_decode(type, &wire, &status);
    refcount_release(&owner->refcount);
    if (!call->link.waiting)
        abandon(call, &status);
}

static void on_received(void *context, bool ok)
{
    struct link_call *call = context;
    grpc_byte_buffer *buffer = call->received;
    call->received = NULL;
    if (!buffer) {
        call->exhausted = true;
        /* A dialler's link ends only with the status, which is still to come. */
        call->link.finished = ok && !call->channel;
    } else if (call->closed_ms || call->link.ended) {
        grpc_byte_buffer_destroy(buffer);
    } else {
        parse(call, buffer);
    }
    complete(call, BATCH_RECEIVE);
}

/* A failed send needs no handling of its own: the call's end follows, with the reason. */
static void on_sent(void *context, bool ok)
{
    (void)ok;
    drop_first_outgoing(context);
    complete(context, BATCH_SEND);
}

static void on_ended(void *context, bool ok)
{
    (void)ok;
    struct link_call *call = context;
    call->over = true;
    if (!call->link.ended && call->channel)
        status_set(&call->link.status, (enum code)call->code, "%.*s",
                   (int)GRPC_SLICE_LENGTH(call->details),
                   (const char *)GRPC_SLICE_START_PTR(call->details));
    else if (!call->link.ended)
        status_set(&call->link.status, CODE_CANCELLED, "the connection closed");
    complete(call, BATCH_END);
}

static void on_headers_sent(void *context, bool ok)
{
    (void)ok;
    complete(context, BATCH_SEND_HEADERS);
}

static void on_headers_received(void *context, bool ok)
{
    (void)ok;
    complete(context, BATCH_RECEIVE_HEADERS);
}

static void on_finished(void *context, bool ok)
{
    (void)ok;
    complete(context, BATCH_FINISH);
}

static void on_slice_released(void *refcount)
{
    TSAN_ACQUIRE(refcount);
    refcount_release(refcount);
}

/* Adds memory to an outgoing buffer without copying it. gRPC may keep a slice after its send has
 * completed, so each slice holds a reference of its own. */
static void add_slice(grpc_byte_buffer *buffer, struct iovec part, struct refcount *refcount)
{
    if (part.iov_len == 0)
        return;
    refcount_acquire(refcount);
    TSAN_RELEASE(refcount);
    grpc_slice_buffer_add(
        &buffer->data.raw.slice_buffer,
        grpc_slice_new_with_user_data(part.iov_base, part.iov_len, on_slice_released, refcount));
}

static bool is_loopback(const char *peer)
{
    return strstr(peer, "ipv4:127.") == peer || strstr(peer, "ipv6:%5B::1%5D") == peer;
}

/* Readies the call's connection for bulk data. */
static void prepare_for_bulk(struct link_call *call)
{
    call->is_ready_for_bulk = true;
    char *peer = grpc_call_get_peer(call->handle);
    if (!is_loopback(peer))
        congestion_avoid_bbr(peer);
    gpr_free(peer);
}

static void carrier_send(struct link *link, const ProtobufCMessage *body,
                         const struct payload *payload)
{
    struct link_call *call = (struct link_call *)link;
    /* A call that is still waiting for its peer's headers may have no connection yet. */
    if (payload->bytes > 0 && !call->is_ready_for_bulk && !is_running(call, BATCH_RECEIVE_HEADERS))
        prepare_for_bulk(call);
    size_t header_bytes;
    struct counted_buffer *header = message_encode(body, payload->bytes, &header_bytes);
    struct outgoing_message *outgoing = malloc(sizeof *outgoing);
    if (!header || !outgoing) {
        free(header);
        free(outgoing);
        abandon_for_memory(call);
        return;
    }
    outgoing->bytes = header_bytes + payload->bytes;
    outgoing->buffer = grpc_raw_byte_buffer_create(NULL, 0);
    add_slice(outgoing->buffer, (struct iovec){header->bytes, header_bytes}, &header->refcount);
    refcount_release(&header->refcount);
    for (size_t i = 0; i < payload->count; i++)
        add_slice(outgoing->buffer, payload->parts[i], payload->refcount);
    STAILQ_INSERT_TAIL(&call->outbox, outgoing, entry);
    link->backlog_bytes += outgoing->bytes;
    call->finishing = call->channel && !call->method->streams_requests;
    advance(call);
}

static void carrier_taken(struct link *link)
{
    advance((struct link_call *)link);
}

static void carrier_close(struct link *link, const struct status *status)
{
    struct link_call *call = (struct link_call *)link;
    call->closed_ms = system_now_ms() + 1;
    if (call->channel) {
        link->ended = true;
        grpc_call_cancel(call->handle, NULL);
    } else {
        call->close_status = *status;
        call->finishing = true;
    }
    advance_or_destroy(call);
}

static struct link_call *create(struct call_list *list, grpc_channel *channel, grpc_call *handle,
                                const struct rpc_method *method)
{
    static const struct link_carrier carrier = {carrier_send, carrier_taken, carrier_close};
    static void (*const handlers[BATCH_KINDS])(void *, bool) = {
        [BATCH_SEND_HEADERS] = on_headers_sent, [BATCH_RECEIVE_HEADERS] = on_headers_received,
        [BATCH_RECEIVE] = on_received,          [BATCH_SEND] = on_sent,
        [BATCH_FINISH] = on_finished,           [BATCH_END] = on_ended,
    };
    struct link_call *call = calloc(1, sizeof *call);
    if (!call) {
        grpc_call_unref(handle);
        if (channel)
            grpc_channel_destroy(channel);
        return NULL;
    }
    call->link.carrier = &carrier;
    call->method = method;
    call->handle = handle;
    call->channel = channel;
    call->details = call->authorization.value = grpc_empty_slice();
    for (int kind = 0; kind < BATCH_KINDS; kind++)
        call->completions[kind] = (struct completion){handlers[kind], call};
    STAILQ_INIT(&call->outbox);
    LIST_INSERT_HEAD(list, call, entry);
    return call;
}

struct link *call_accept(struct call_list *list, grpc_call *handle, const struct rpc_method *method)
{
    struct link_call *call = create(list, NULL, handle, method);
    if (!call)
        return NULL;
    char *peer = grpc_call_get_peer(handle);
    text_format(call->link.peer, sizeof call->link.peer, "%s", peer);
    call->link.loopback = is_loopback(peer);
    gpr_free(peer);

    /* Keep the calls of one connection together in the list, for call_count(). */
    struct link_call *sibling = LIST_NEXT(call, entry);
    while (sibling && (sibling->channel || strcmp(sibling->link.peer, call->link.peer) != 0))
        sibling = LIST_NEXT(sibling, entry);
    if (sibling) {
        LIST_REMOVE(call, entry);
        LIST_INSERT_AFTER(sibling, call, entry);
    }

    start_batch(call, BATCH_SEND_HEADERS, &(grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA});
    start_batch(call, BATCH_END,
                &(grpc_op){.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                           .data.recv_close_on_server.cancelled = &call->cancelled});
    advance(call);
    return &call->link;
}

struct link *call_dial(struct call_list *list, grpc_channel *channel, grpc_call *handle,
                       const struct rpc_method *method, const char *address,
                       const struct token *token, bool wait_for_ready)
{
    struct link_call *call = create(list, channel, handle, method);
    if (!call)
        return NULL;
    text_format(call->link.peer, sizeof call->link.peer, "%s", address);
    char bearer[sizeof BEARER + sizeof *token];
    text_format(bearer, sizeof bearer, BEARER "%s", token->text);
    call->authorization.key = grpc_slice_from_static_string("authorization");
    call->authorization.value = grpc_slice_from_copied_string(bearer);
    start_batch(call, BATCH_SEND_HEADERS,
                &(grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA,
                           .data.send_initial_metadata = {.count = *token->text != '\0',
                                                          .metadata = &call->authorization},
                           .flags = wait_for_ready ? GRPC_INITIAL_METADATA_WAIT_FOR_READY : 0});
    start_batch(call, BATCH_RECEIVE_HEADERS,
                &(grpc_op){.op = GRPC_OP_RECV_INITIAL_METADATA,
                           .data.recv_initial_metadata.recv_initial_metadata = &call->headers});
    start_batch(call, BATCH_END,
                &(grpc_op){.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
                           .data.recv_status_on_client = {.trailing_metadata = &call->trailers,
                                                          .status = &call->code,
                                                          .status_details = &call->details}});
    advance(call);
    return &call->link;
}

static bool is_accepted_and_open(const struct link_call *call)
{
    return !call->channel && !call->over;
}

/* A connection's calls are adjacent in the list, so each change of peer is another connection. */
struct call_counts call_count(const struct call_list *list, const char *peer)
{
    struct call_counts counts = {0};
    const char *last = "";
    const struct link_call *call;
    LIST_FOREACH (call, list, entry) {
        if (!is_accepted_and_open(call))
            continue;
        counts.connections += strcmp(call->link.peer, last) != 0;
        counts.from_peer += strcmp(call->link.peer, peer) == 0;
        last = call->link.peer;
    }
    return counts;
}

size_t call_sweep(struct call_list *list, uint64_t now_ms)
{
    size_t count = 0;
    struct link_call *call;
    LIST_FOREACH (call, list, entry) {
        count++;
        if (call->closed_ms && now_ms > call->closed_ms + LINGER_TIMEOUT_MS)
            grpc_call_cancel(call->handle, NULL);
        /* After failed look-ups of a name, gRPC backs off for up to two minutes, and has no setting
         * to shorten that. */
        if (call->channel && !call->closed_ms && is_running(call, BATCH_SEND_HEADERS))
            grpc_channel_reset_connect_backoff(call->channel);
    }
    return count;
}

void call_cancel_all(struct call_list *list)
{
    struct link_call *call;
    LIST_FOREACH (call, list, entry)
        grpc_call_cancel(call->handle, NULL);
}
