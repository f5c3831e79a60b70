/* An errand as its own thread sees it. Everything here may block. */
#pragma once

#include "common/frame.h"
#include "common/log.h"
#include "storage/overview.h"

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

/* The folder that the order names. */
static inline struct checkpoint_name errand_checkpoint(const struct errand *errand)
{
    return (struct checkpoint_name){errand->order->checkpoint, errand->order->writer};
}

/* One for each kind, as Errand in training.proto describes them. */
bool errand_begin(struct errand *errand, struct status *status);
bool errand_write(struct errand *errand, struct status *status);
bool errand_commit(struct errand *errand, struct status *status);
bool errand_abandon(struct errand *errand, struct status *status);
bool errand_open(struct errand *errand, struct status *status);
bool errand_read(struct errand *errand, struct status *status);
bool errand_list(struct errand *errand, struct status *status);
bool errand_retire(struct errand *errand, struct status *status);
bool errand_delete(struct errand *errand, struct status *status);
bool errand_probe(struct errand *errand, struct status *status);
bool errand_identify(struct errand *errand, struct status *status);

/* Reads every byte of the shards' files, and says whether the state is finite. */
bool shards_verify(const struct stored *stored, const struct store *store,
                   const struct manifest *manifest, bool *nonfinite, struct status *status);

/* Clears away the unfinished saves of one writer or, with 0, of all. Trouble goes to the log. */
void errand_clear_unfinished(struct errand *errand, uint64_t writer);

/* Clears what unfinished saves have left, and applies retention. The overview is of the errand's
 * catalog, and its item `saved` has just been committed. It may grow. Trouble goes to the log. */
void errand_prune(struct errand *errand, struct overview *overview, size_t saved);
