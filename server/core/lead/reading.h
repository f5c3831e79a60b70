/* The calls that read a job's state. Each takes the link, whose request is waiting, if it succeeds.
 */
#pragma once

#include "common/courier.h"
#include "server/core/lead/duty.h"
#include "server/core/lead/job.h"
#include "server/core/lead/opening.h"

/* lending.c: libstepwell fetches from the shards itself, so the lead only holds the state for it.
 */
bool lending_accept(struct job *job, struct link *link, struct status *status);

/* read_tensor.c and consolidate.c: anyone else gets it through the lead, as a reading. */
bool read_tensor_accept(struct job *job, struct link *link, struct status *status);
bool consolidate_accept(struct cluster *cluster, struct link *link, struct status *status);

/* A reading passes spans on, from the shards or from a checkpoint, as fast as its caller takes them
 * and no faster. Its request stays in the link. */
struct reading {
    struct duty duty;
    const struct reading_style *style;
    struct hold hold; /* its first fields say what to read, from a checkpoint too */
    uint32_t tensor;  /* for the hold's `only` */
    uint64_t first;
    uint64_t count;
    struct opening opening;
    const Wire__Record *record; /* NULL until it has begun */
    const struct rule *rule;
    uint8_t *arrays;
    struct courier courier;
    uint64_t deadline_ms;
};

struct reading_style {
    void (*begin)(const struct reading *reading);
    /* Sends the payload, which is the start of the walk's `next`. */
    void (*pass)(const struct reading *reading, const struct payload *payload);
};

/* The caller goes on to begin the hold or the opening. */
struct reading *reading_new(struct cluster *cluster, const struct reading_style *style,
                            struct link *link, struct status *status);
