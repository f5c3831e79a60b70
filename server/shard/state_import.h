/* An inlet takes a state in, from a peer or from a checkpoint.
 *
 * It waits in an image until the lead, having heard that every shard has its share, says to adopt
 * it. So a load that fails anywhere has changed nothing. A job with no state to lose skips that. */
#pragma once

#include "server/shard/shard_context.h"
#include "server/shard/state_copy.h"

enum state_import_phase {
    STATE_IMPORT_IDLE,
    STATE_IMPORT_FILLING,
    STATE_IMPORT_FULL,
    STATE_IMPORT_COMMITTING,
};

/* Starts zeroed but for the first two fields. */
struct state_import {
    struct shard_context *context;
    struct param_store *params;
    enum state_import_phase phase;
    struct message *order;   /* the Load */
    struct link *source;     /* NULL until the Upload comes */
    struct state_copy *copy; /* NULL if it goes straight into the store */
    struct span_iter iter;
    struct transfer_progress transfer_progress;
    uint8_t *adopted; /* the arrays that adopting writes */
    struct copying copying;
};

/* Gives up the load in hand. Its source is told `reason`. */
void state_import_clear(struct state_import *import, const struct status *reason);

/* Takes a Load. */
void state_import_load(struct state_import *import, const char *job, struct message *order);

static inline bool state_import_awaits(const struct state_import *import, uint64_t ticket)
{
    return import->phase == STATE_IMPORT_FILLING && !import->source &&
           import->transfer_progress.id == ticket;
}

/* Takes a link whose Upload is waiting. */
void state_import_accept_upload(struct state_import *import, struct link *link);

/* Fails if the inlet is not full. */
bool state_import_commit(struct state_import *import, struct status *status);

/* Sets `*active` if there was anything to do. Fails only if the device does. */
bool state_import_poll(struct state_import *import, bool *active, struct status *status);
