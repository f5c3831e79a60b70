#include "storage/request_channel.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* What may wait in each direction: several polls' worth for the fastest disk. */
    QUEUE_LIMIT_BYTES = 8 << 20,
};

struct queued_log_line {
    struct queued_log_line *next;
    enum log_level level;
    char text[];
};

/* ---- Queues */

static uint64_t bytes_held(const struct message *message)
{
    return message->payload.bytes + message->arena_bytes;
}

static void queue_push(struct channel_queue *queue, struct message *message)
{
    if (queue->first)
        queue->last->next = message;
    else
        queue->first = message;
    queue->last = message;
    queue->bytes += bytes_held(message);
}

static struct message *queue_pop(struct channel_queue *queue)
{
    struct message *message = queue->first;
    if (message) {
        queue->first = message->next;
        queue->bytes -= bytes_held(message);
        message->next = NULL;
    }
    return message;
}

/* Empties a queue. The messages are freed outside the lock, because releasing a payload calls its
 * owner, which may do anything. */
static void discard(struct request_channel *channel, struct channel_queue *queue)
{
    pthread_mutex_lock(&channel->lock);
    struct channel_queue taken = *queue;
    *queue = (struct channel_queue){0};
    pthread_mutex_unlock(&channel->lock);
    while (taken.first)
        message_free(queue_pop(&taken));
}

struct message *request_channel_copy_frame(const ProtobufCMessage *frame,
                                           const struct payload *payload, struct status *status)
{
    size_t header_bytes;
    struct counted_buffer *header = message_encode(frame, payload->bytes, &header_bytes);
    struct iovec *parts = calloc(1 + payload->count, sizeof *parts);
    struct message *message = NULL;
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

/* ---- The request's thread */

static struct request_channel *channel_of(struct storage_request *request)
{
    return (struct request_channel *)request;
}

struct message *storage_request_receive(struct storage_request *request, struct status *status)
{
    struct request_channel *channel = channel_of(request);
    struct message *message = NULL;
    pthread_mutex_lock(&channel->lock);
    while (blob_store_check_not_cancelled(&request->blobs, status)) {
        message = queue_pop(&channel->input);
        if (message)
            break;
        pthread_cond_wait(&channel->wake, &channel->lock);
    }
    pthread_mutex_unlock(&channel->lock);
    return message;
}

/* Acts as a link's `send`, but leaves the frame in the link as its waiting message. */
static void capture_frame(struct link *link, const ProtobufCMessage *frame,
                          const struct payload *payload)
{
    link->waiting = request_channel_copy_frame(frame, payload, &link->status);
}

bool storage_request_answer(struct storage_request *request, const ProtobufCMessage *body,
                            const struct payload *payload, struct status *status)
{
    /* frame_send() wraps the body in a Frame, but can only send that on a link. */
    static const struct link_carrier capturing = {.send = capture_frame};
    struct link captured = {.carrier = &capturing};
    frame_send(&captured, (struct round_id){0}, body, payload);
    if (!captured.waiting) {
        *status = captured.status;
        return false;
    }

    struct request_channel *channel = channel_of(request);
    pthread_mutex_lock(&channel->lock);
    while (!channel->watch.cancelled && channel->output.bytes >= QUEUE_LIMIT_BYTES)
        pthread_cond_wait(&channel->wake, &channel->lock);
    bool ok = blob_store_check_not_cancelled(&request->blobs, status);
    queue_push(&channel->output, captured.waiting);
    pthread_mutex_unlock(&channel->lock);
    return ok;
}

/* Keeps a line for the service's thread to log. The line is dropped if there is no memory. */
static void queue_log_line(void *context, enum log_level level, const char *text)
{
    struct request_channel *channel = context;
    struct queued_log_line *line = calloc(1, sizeof *line + strlen(text) + 1);
    if (!line)
        return;
    line->level = level;
    stpcpy(line->text, text);
    pthread_mutex_lock(&channel->lock);
    struct queued_log_line **tail = &channel->log_lines;
    while (*tail)
        tail = &(*tail)->next;
    *tail = line;
    pthread_mutex_unlock(&channel->lock);
}

void request_channel_finish(struct request_channel *channel)
{
    pthread_mutex_lock(&channel->lock);
    channel->finished = true;
    pthread_mutex_unlock(&channel->lock);
}

/* ---- The service's thread */

void request_channel_init(struct request_channel *channel, const struct blob_store_ops *kind,
                          const struct storage_config *config)
{
    channel->request.blobs = (struct blob_store){kind, config, &channel->watch};
    channel->request.log = (struct log){queue_log_line, channel};
    pthread_mutex_init(&channel->lock, NULL);
    pthread_cond_init(&channel->wake, NULL);
}

void request_channel_destroy(struct request_channel *channel)
{
    discard(channel, &channel->input);
    discard(channel, &channel->output);
    request_channel_flush_log(channel, &(struct log){0});
    pthread_cond_destroy(&channel->wake);
    pthread_mutex_destroy(&channel->lock);
}

void request_channel_push_input(struct request_channel *channel, struct message *message)
{
    pthread_mutex_lock(&channel->lock);
    queue_push(&channel->input, message);
    pthread_cond_signal(&channel->wake);
    pthread_mutex_unlock(&channel->lock);
}

uint64_t request_channel_excess_input(struct request_channel *channel)
{
    pthread_mutex_lock(&channel->lock);
    uint64_t bytes = channel->input.bytes;
    pthread_mutex_unlock(&channel->lock);
    return bytes > QUEUE_LIMIT_BYTES ? bytes - QUEUE_LIMIT_BYTES : 0;
}

void request_channel_discard_input(struct request_channel *channel)
{
    discard(channel, &channel->input);
}

struct message *request_channel_pop_output(struct request_channel *channel)
{
    pthread_mutex_lock(&channel->lock);
    struct message *message = queue_pop(&channel->output);
    if (message)
        pthread_cond_signal(&channel->wake);
    pthread_mutex_unlock(&channel->lock);
    return message;
}

void request_channel_flush_log(struct request_channel *channel, const struct log *log)
{
    pthread_mutex_lock(&channel->lock);
    struct queued_log_line *line = channel->log_lines;
    channel->log_lines = NULL;
    pthread_mutex_unlock(&channel->lock);
    while (line) {
        struct queued_log_line *next = line->next;
        if (log->write)
            log->write(log->context, line->level, line->text);
        free(line);
        line = next;
    }
}

void request_channel_cancel(struct request_channel *channel)
{
    pthread_mutex_lock(&channel->lock);
    channel->watch.cancelled = true;
    pthread_cond_signal(&channel->wake);
    pthread_mutex_unlock(&channel->lock);
    discard(channel, &channel->input);
}

bool request_channel_is_finished(struct request_channel *channel)
{
    pthread_mutex_lock(&channel->lock);
    bool finished = channel->finished;
    pthread_mutex_unlock(&channel->lock);
    return finished;
}
