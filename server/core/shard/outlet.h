/* An outlet gives a part's state out, to readers and to the checkpoint storage.
 *
 * A snapshot begins as a name for the store as it stands, and costs nothing. Only if training is
 * about to move on while it is still being read does the lead have it copied, into an image. */
#pragma once

#include <sys/queue.h>

#include "server/core/shard/image.h"
#include "server/core/shard/site.h"

/* Starts zeroed but for the first three fields. */
struct outlet {
    struct site *site;
    const struct store *store;
    /* Page faults are most of what a copy costs. So for a job that is saved often, an
     * image stays mapped between snapshots, for the kernel to take back if it has need. */
    bool keeps_spare;
    struct image *spare;
    bool spare_offered;
    uint64_t spare_for_bytes; /* the store's when it was last sized */
    uint64_t live;            /* the tickets, as in Snapshots */
    uint64_t kept;
    struct image *image;
    struct status no_image; /* why `kept` has none */
    struct message *order;  /* that the copy is being made for */
    struct copying copying;
    LIST_HEAD(, outflow) flows;
};

/* Ends every flow with `reason`, and both snapshots. */
void outlet_clear(struct outlet *outlet, const struct status *reason);

/* While true, the store must not change. */
static inline bool outlet_is_busy(const struct outlet *outlet)
{
    return copying_is_busy(&outlet->copying);
}

static inline bool outlet_has_ticket(const struct outlet *outlet, uint64_t ticket)
{
    return ticket && (ticket == outlet->live || ticket == outlet->kept);
}

/* Each takes the order: a Snapshots, or a Save. */
void outlet_set_snapshots(struct outlet *outlet, struct message *order);
void outlet_save(struct outlet *outlet, struct message *order);

/* Takes a link whose Fetch is waiting. */
void outlet_fetch(struct outlet *outlet, struct link *link);

/* A reader's window has arrived, perhaps for one of these flows. The descriptor stays the caller's.
 */
void outlet_offer_window(struct outlet *outlet, const struct handover *handover);

/* Sets `*active` if there was anything to do. Fails only if the device does. */
bool outlet_poll(struct outlet *outlet, bool *active, struct status *status);
