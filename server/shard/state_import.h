/* Loads a state into a partition, from a peer's upload or from a checkpoint.
 *
 * The new state waits in a copy beside the old one. Only when the lead has heard that every shard
 * has its part does it send CommitLoad, so a load that fails anywhere has changed nothing. A job
 * with no state to lose needs no copy, and is loaded in place. */
#pragma once

#include "server/shard/optimizer_store.h"
#include "server/shard/state_copy.h"
#include "server/shard/transfer_progress.h"

/* An import passes through these phases in order, and then is idle again. A failure, or another
 * Load, makes it idle at once. Only state_import.c changes the phase. */
enum state_import_phase {
    STATE_IMPORT_IDLE,
    STATE_IMPORT_FILLING,    /* receiving spans */
    STATE_IMPORT_FULL,       /* waiting for the lead's CommitLoad */
    STATE_IMPORT_COMMITTING, /* writing the new state into the param store, a slice at a time */
};

/* Starts zeroed but for the first three fields. */
struct state_import {
    struct shard_context *context;
    struct param_store *params;
    struct optimizer_store *optimizer;
    enum state_import_phase phase;
    struct message *order;   /* the Load */
    struct link *source;     /* the storage's or the uploader's; NULL until the Upload comes */
    struct state_copy *copy; /* NULL if the load is in place */
    struct span_iter iter;   /* the spans that have yet to come */
    struct optimizer_share *new_state; /* NULL if the job keeps its optimizer state */
    struct span_iter state_iter;       /* its spans, which follow those of `iter` */
    struct transfer_progress progress;
    uint8_t *committed_arrays; /* the set of arrays that the commit writes */
    struct state_copier copier;
};

/* Gives up any load in progress, and closes its source with `reason`. */
void state_import_clear(struct state_import *import, const struct status *reason);

/* Takes the lead's Load, which replaces any load in progress. A failure is reported to the lead. */
void state_import_on_load(struct state_import *import, const char *job, struct message *order);

static inline bool state_import_awaits_upload(const struct state_import *import, uint64_t ticket)
{
    return import->phase == STATE_IMPORT_FILLING && !import->source &&
           import->progress.id == ticket;
}

/* Takes a link on which the awaited Upload is waiting. */
void state_import_on_upload(struct state_import *import, struct link *link);

/* Begins to make the loaded state the job's. Fails unless the import is full. */
bool state_import_commit(struct state_import *import, struct status *status);

/* Does a bounded amount of work, and sets `*active` if there was any. Fails only if the device
 * does during a commit. */
bool state_import_poll(struct state_import *import, bool *active, struct status *status);
