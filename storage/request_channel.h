/* Carries messages between the thread that runs a storage request and the storage service's thread.
 *
 * The request's thread uses storage_request_receive() and storage_request_answer(), which block,
 * and the request's log. The functions here never block for long, and are for the service's thread
 * unless they say otherwise. */
#pragma once

#include <pthread.h>

#include "storage/storage_request.h"

struct channel_queue {
    struct message *first;
    struct message *last;
    uint64_t bytes;
};

struct request_channel {
    struct storage_request request; /* first, so that the channel can be found from it */
    struct blob_watch watch;

    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t wake;  /* the request's thread waits on this */
    struct channel_queue input;
    struct channel_queue output;
    struct queued_log_line *log_lines; /* oldest first */
    bool finished;                     /* the request has returned */
};

/* Sets up a zeroed channel and its request, all but the request's message. */
void request_channel_init(struct request_channel *channel, const struct blob_store_ops *kind,
                          const struct storage_config *config);

/* Frees whatever is still queued. The request's thread must have ended. */
void request_channel_destroy(struct request_channel *channel);

/* Makes a message that can be queued: a copy of the Frame that shares the payload. Any thread may
 * call this. */
struct message *request_channel_copy_frame(const ProtobufCMessage *frame,
                                           const struct payload *payload, struct status *status);

/* Queues a message for the request, which then owns it. */
void request_channel_push_input(struct request_channel *channel, struct message *message);

/* Returns by how many bytes the queued input is over its limit. */
uint64_t request_channel_excess_input(struct request_channel *channel);

void request_channel_discard_input(struct request_channel *channel);

/* Returns the request's next answer, which the caller frees, or NULL if none is queued. */
struct message *request_channel_pop_output(struct request_channel *channel);

/* Passes the lines that the request has logged so far to `log`. */
void request_channel_flush_log(struct request_channel *channel, const struct log *log);

/* Makes the request's waits and blob store operations fail, and discards its input. */
void request_channel_cancel(struct request_channel *channel);

/* The request's thread calls this last of all. */
void request_channel_finish(struct request_channel *channel);
bool request_channel_is_finished(struct request_channel *channel);
