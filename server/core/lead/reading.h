/* One ReadTensor call. The lead asks every shard for its part of the range, puts the parts
 * together, and gives them out at the reader's own pace, so a slow reader holds nothing up. */
#pragma once

#include "server/core/lead/job.h"
#include "stepwell/v1/state.pb-c.h"

struct reading {
    LIST_ENTRY(reading) entry;
    struct link *link;
    struct stamp stamp;
    uint64_t id;
    uint64_t first;
    uint64_t count;
    enum dtype dtype;
    bool raw;
    struct roll answers;
    struct status failure;
    uint64_t sent; /* elements */
    uint64_t deadline_ms;
    _Alignas(8) unsigned char elements[];
};

/* Takes the link if it succeeds. `id` tells its excerpts from those of other readings. */
struct reading *reading_start(struct link *link, const struct job *job,
                              const Wire__ReadTensorRequest *request, uint64_t id,
                              struct status *status);

/* Fails if the excerpt is one that no shard should send. */
bool reading_add_excerpt(struct reading *reading, uint32_t shard, const struct message *message,
                         struct status *status);

/* False once the reading is over. Sets `*active` if there was anything to do. */
bool reading_poll(struct reading *reading, const struct cluster *cluster, bool *active);

/* Ends the call with the reading's `failure`, if it has one. */
void reading_free(struct reading *reading);
