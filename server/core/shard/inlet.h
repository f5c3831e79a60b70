/* An inlet takes a state in, from a peer or from a checkpoint.
 *
 * It waits in an image until the lead, having heard that every shard has its share, says to adopt
 * it. So a load that fails anywhere has changed nothing. A job with no state to lose skips that. */
#pragma once

#include "server/core/shard/image.h"
#include "server/core/shard/site.h"

enum inlet_phase {
    INLET_IDLE,
    INLET_FILLING,
    INLET_FULL,
    INLET_ADOPTING,
};

/* Starts zeroed but for the first two fields. */
struct inlet {
    struct site *site;
    struct store *store;
    enum inlet_phase phase;
    struct message *order; /* the Load */
    struct link *source;   /* NULL until the Fill comes */
    struct image *image;   /* NULL if it goes straight into the store */
    struct walk walk;
    struct headway headway;
    uint8_t *adopted; /* the arrays that adopting writes */
    struct copying copying;
};

/* Gives up the load in hand. Its source is told `reason`. */
void inlet_clear(struct inlet *inlet, const struct status *reason);

/* Takes a Load. */
void inlet_load(struct inlet *inlet, const char *job, struct message *order);

static inline bool inlet_awaits(const struct inlet *inlet, uint64_t ticket)
{
    return inlet->phase == INLET_FILLING && !inlet->source && inlet->headway.id == ticket;
}

/* Takes a link whose Fill is waiting. */
void inlet_fill(struct inlet *inlet, struct link *link);

/* Fails if the inlet is not full. */
bool inlet_adopt(struct inlet *inlet, struct status *status);

/* Sets `*active` if there was anything to do. Fails only if the device does. */
bool inlet_poll(struct inlet *inlet, bool *active, struct status *status);
