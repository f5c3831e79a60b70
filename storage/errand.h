/* An errand as its own thread sees it. Everything here may block. */
#pragma once

#include "common/frame.h"
#include "common/log.h"
#include "storage/catalog.h"

struct errand {
    Wire__Errand *order;
    struct store store;
    struct log log;
    struct catalog catalog; /* of the order's job; not loaded at first */
};

/* ---- From archive.c. Both fail once the caller has closed the link. */

/* The caller's next message, which the errand frees. */
struct message *errand_receive(struct errand *errand, struct status *status);

/* Sends one of a Frame's alternatives, waiting while the caller is far behind. */
bool errand_answer(struct errand *errand, const ProtobufCMessage *body,
                   const struct payload *payload, struct status *status);

/* ---- The work */

bool errand_run(struct errand *errand, struct status *status);

bool errand_write(struct errand *errand, struct status *status);
bool errand_read(struct errand *errand, struct status *status);

/* Reads every byte of the shards' files. */
bool shards_verify(const struct stored *stored, const struct store *store,
                   const struct manifest *manifest, struct status *status);

/* Applies retention to the experiment of `committed` or, if that is NULL, to each that the job has
 * checkpoints in. Trouble goes to the log. */
void errand_prune(struct errand *errand, const struct manifest *committed);
