/* An optimizer store keeps one shard's share of a job's optimizer state, in host memory. See
 * common/model/optimizer_state.h.
 *
 * A share is filled once, beside the job's, and never changes afterwards. So a commit only swaps a
 * pointer, an aborted attempt has nothing to undo, and a snapshot needs no copy. The memory of the
 * share that a commit replaces is used for the next. */
#pragma once

#include "common/model/optimizer_state.h"
#include "server/shard/param_store.h"

struct host_block {
    char *memory; /* NULL if `bytes` is 0 */
    uint64_t bytes;
    uint64_t backed_bytes;
};

enum share_source {
    /* A round's share takes the spare memory and, if there is no other, the kept snapshot's. */
    SHARE_FROM_ROUND,
    /* A load's takes neither, as steps may go on meanwhile. */
    SHARE_FROM_LOAD,
};

struct optimizer_share {
    uint64_t id; /* differs from those of the store's other shares, past and present */
    enum share_source source;
    struct message *description; /* an OptimizerState, which the layout points to */
    struct optimizer_layout layout;
    struct host_block block;
    uint64_t bytes;
    uint64_t filled_bytes;
    uint64_t offsets[]; /* by the state's tensor: where the shard's elements of it begin */
};

/* Starts zeroed but for the first two fields. */
struct optimizer_store {
    struct param_store *params;
    struct device *host;
    struct optimizer_share *current; /* NULL until a round or a load has brought a state */
    struct optimizer_share *kept;    /* of the kept snapshot; may be `current`, or NULL */
    struct status kept_failure;      /* why `kept` is NULL */
    struct host_block spare;
    uint64_t last_id;
};

/* Frees the store. Any share that is being filled must have been dropped. */
void optimizer_store_free(struct optimizer_store *store);

/* Returns an empty share of `state`, which the caller must back, then fill, and then commit or
 * drop. Returns NULL if memory is short. */
struct optimizer_share *optimizer_store_begin(struct optimizer_store *store,
                                              const Wire__OptimizerState *state,
                                              enum share_source source, struct status *status);

/* Backs the next slice of a share's memory. Fails if memory is short. */
bool optimizer_store_back_slice(struct optimizer_store *store, struct optimizer_share *share,
                                struct status *status);

/* These two take a share. The first makes it the job's. Both do nothing for NULL. */
void optimizer_store_commit(struct optimizer_store *store, struct optimizer_share *share);
void optimizer_store_drop(struct optimizer_store *store, struct optimizer_share *share);

/* Lets go of the kept snapshot's share and, if `keep` is set, keeps the current one instead. */
void optimizer_store_keep(struct optimizer_store *store, bool keep);

/* NULL counts as backed and as full. */
static inline bool optimizer_share_is_backed(const struct optimizer_share *share)
{
    return !share || share->block.backed_bytes == share->block.bytes;
}

static inline bool optimizer_share_is_full(const struct optimizer_share *share)
{
    return !share || share->filled_bytes == share->bytes;
}

/* Appends a payload, which must fit, to the share. */
void optimizer_share_append(struct optimizer_share *share, const struct payload *payload);

/* Returns an iterator, not yet started, over a share's spans. It numbers their tensors on the wire
 * as a record does. */
struct span_iter optimizer_store_iter(const struct optimizer_store *store,
                                      const struct optimizer_share *share);

/* Returns where the next span of such an iterator lies. */
struct operand optimizer_share_span(const struct optimizer_share *share,
                                    const struct span_iter *iter);
