/* An errand as its own thread sees it. Everything here may block. */
#pragma once

#include "common/base/log.h"
#include "common/wire/frame.h"
#include "storage/overview.h"

struct storage_request {
    Wire__StorageRequest *order;
    struct blob_store blobs;
    struct log log;
    struct catalog catalog; /* of the order's job; not loaded at first */
};

/* ---- From storage_service.c. Both fail once the caller has closed the link. */

/* The caller's next message, which the errand frees. */
struct message *storage_request_receive(struct storage_request *request, struct status *status);

/* Sends one of a Frame's alternatives, waiting while the caller is far behind. */
bool storage_request_answer(struct storage_request *request, const ProtobufCMessage *body,
                            const struct payload *payload, struct status *status);

/* ---- The work */

bool storage_request_run(struct storage_request *request, struct status *status);

/* The folder that the order names. */
static inline struct checkpoint_name
storage_request_checkpoint(const struct storage_request *request)
{
    return (struct checkpoint_name){request->order->checkpoint, request->order->writer};
}

/* One for each kind, as StorageRequest in training.proto describes them. */
bool storage_request_begin(struct storage_request *request, struct status *status);
bool storage_request_write(struct storage_request *request, struct status *status);
bool storage_request_commit(struct storage_request *request, struct status *status);
bool storage_request_abandon(struct storage_request *request, struct status *status);
bool storage_request_open(struct storage_request *request, struct status *status);
bool storage_request_read(struct storage_request *request, struct status *status);
bool storage_request_list(struct storage_request *request, struct status *status);
bool storage_request_retire(struct storage_request *request, struct status *status);
bool storage_request_delete(struct storage_request *request, struct status *status);
bool storage_request_probe(struct storage_request *request, struct status *status);
bool storage_request_identify(struct storage_request *request, struct status *status);

/* Reads every byte of the shards' files, and says whether the state is finite. */
bool shards_verify(const struct stored *stored, const struct blob_store *blobs,
                   const struct manifest *manifest, bool *nonfinite, struct status *status);

/* Clears away the unfinished saves of one writer or, with 0, of all. Trouble goes to the log. */
void storage_request_clear_unfinished(struct storage_request *request, uint64_t writer);

/* Clears what unfinished saves have left, and applies retention. The overview is of the errand's
 * catalog, and its item `saved` has just been committed. It may grow. Trouble goes to the log. */
void storage_request_prune(struct storage_request *request, struct overview *overview,
                           size_t saved);
