#include "server/shard/optimizer_store.h"

#include <stdlib.h>

#include "common/base/text.h"

enum {
    /* Blocks are multiples of this, so that a state which grows by a few bytes reuses its own. */
    BLOCK_UNIT_BYTES = 64 << 10
};

/* ---- Memory */

static uint64_t block_bytes_for(const struct optimizer_share *share)
{
    return (share->bytes + BLOCK_UNIT_BYTES - 1) / BLOCK_UNIT_BYTES * BLOCK_UNIT_BYTES;
}

static void free_block(struct optimizer_store *store, struct host_block *block)
{
    if (block->memory)
        store->host->ops->release(store->host, block->memory, block->bytes);
    budget_refund(store->params->budget, block->bytes);
    store->params->optimizer_bytes -= block->bytes;
    *block = (struct host_block){0};
}

/* Adds what the memory was for to the error of an allocation. Returns false. */
static bool fail_no_room(const struct optimizer_share *share, struct status *status)
{
    return fail(status, status->code,
                "the trainers' optimizer state needs %s here, beside the state that it replaces: "
                "%s; add shards, or give them more host memory",
                text_bytes(share->bytes).text, status->message);
}

static bool allocate_block(struct optimizer_store *store, struct optimizer_share *share,
                           struct status *status)
{
    struct host_block block = {.bytes = block_bytes_for(share)};
    if (block.bytes == 0)
        return true;
    block.memory =
        param_store_allocate(store->params, store->host, block.bytes, &block.backed_bytes, status);
    if (!block.memory)
        return fail_no_room(share, status);
    store->params->optimizer_bytes += block.bytes;
    share->block = block;
    return true;
}

/* Gives the share the spare block if that is about the right size, and otherwise a new one. */
static bool reuse_or_allocate_block(struct optimizer_store *store, struct optimizer_share *share,
                                    struct status *status)
{
    if (store->spare.bytes < share->bytes || store->spare.bytes > 2 * block_bytes_for(share)) {
        free_block(store, &store->spare);
        return allocate_block(store, share, status);
    }
    share->block = store->spare;
    store->spare = (struct host_block){0};
    return true;
}

/* Handles a lack of memory for an empty share, which `status` describes. Training never waits for a
 * reader, so a round's share takes the kept snapshot's memory. Returns whether it has got that. */
static bool reclaim_block(struct optimizer_store *store, struct optimizer_share *share,
                          struct status *status)
{
    if (share->source != SHARE_FROM_ROUND)
        return false;
    if (store->kept && store->kept != store->current) {
        optimizer_store_keep(store, false);
        status_set(&store->kept_failure, CODE_EXHAUSTED,
                   "training moved on, and there is no room to keep the snapshot's optimizer state "
                   "too; add shards, or give them more host memory");
    }
    if (!store->spare.memory)
        return false;
    free_block(store, &share->block);
    return reuse_or_allocate_block(store, share, status);
}

bool optimizer_store_back_slice(struct optimizer_store *store, struct optimizer_share *share,
                                struct status *status)
{
    struct host_block *block = &share->block;
    struct device *host = store->host;
    if (cache_pool_back_array(store->params->caches, host, block->memory, block->bytes,
                              &block->backed_bytes, status))
        return true;
    fail_no_room(share, status);
    return reclaim_block(store, share, status);
}

/* ---- The life of a share */

void optimizer_store_drop(struct optimizer_store *store, struct optimizer_share *share)
{
    if (!share || share == store->current || share == store->kept)
        return;
    if (store->spare.memory)
        free_block(store, &share->block);
    else
        store->spare = share->block;
    optimizer_layout_free(&share->layout);
    message_free(share->description);
    free(share);
}

/* Copies the state's description into the share, and works out where its elements will lie. */
static bool lay_out(const struct optimizer_store *store, struct optimizer_share *share,
                    const Wire__OptimizerState *state, struct status *status)
{
    share->description = message_clone(&state->base);
    if (!share->description)
        return fail_memory(status);
    if (!optimizer_layout_make(&share->layout, message_optimizer_state(share->description),
                               store->params->map->shards, status))
        return false;
    struct span_iter iter = optimizer_store_iter(store, share);
    for (span_iter_start(&iter); !span_iter_is_over(&iter);
         span_iter_advance(&iter, iter.next.count)) {
        if (iter.next.position == 0)
            share->offsets[iter.next.tensor] = share->bytes;
        share->bytes += iter.next.count * dtype_bytes(span_iter_dtype(&iter, DTYPE_F32));
    }
    return true;
}

static bool take_block(struct optimizer_store *store, struct optimizer_share *share,
                       struct status *status)
{
    if (share->source == SHARE_FROM_LOAD)
        return allocate_block(store, share, status);
    if (reuse_or_allocate_block(store, share, status))
        return true;
    return reclaim_block(store, share, status);
}

struct optimizer_share *optimizer_store_begin(struct optimizer_store *store,
                                              const Wire__OptimizerState *state,
                                              enum share_source source, struct status *status)
{
    struct optimizer_share *share =
        calloc(1, sizeof *share + state->n_tensors * sizeof *share->offsets);
    if (!share) {
        status_set_memory(status);
        return NULL;
    }
    share->id = ++store->last_id;
    share->source = source;
    bool ok = lay_out(store, share, state, status);
    if (ok)
        ok = take_block(store, share, status);
    if (ok)
        return share;
    optimizer_store_drop(store, share);
    return NULL;
}

/* Puts another share in one of the store's places, and drops the old one unless it has another. */
static void replace(struct optimizer_store *store, struct optimizer_share **place,
                    struct optimizer_share *share)
{
    struct optimizer_share *former = *place;
    *place = share;
    optimizer_store_drop(store, former);
}

void optimizer_store_commit(struct optimizer_store *store, struct optimizer_share *share)
{
    if (share)
        replace(store, &store->current, share);
}

void optimizer_store_keep(struct optimizer_store *store, bool keep)
{
    replace(store, &store->kept, keep ? store->current : NULL);
    status_set(&store->kept_failure, CODE_NOT_FOUND, "the snapshot has no optimizer state");
}

void optimizer_store_free(struct optimizer_store *store)
{
    replace(store, &store->kept, NULL);
    replace(store, &store->current, NULL);
    free_block(store, &store->spare);
}

/* ---- Elements */

void optimizer_share_append(struct optimizer_share *share, const struct payload *payload)
{
    struct payload_reader reader = {.payload = payload};
    payload_copy(&reader, share->block.memory + share->filled_bytes, payload->bytes);
    share->filled_bytes += payload->bytes;
}

struct span_iter optimizer_store_iter(const struct optimizer_store *store,
                                      const struct optimizer_share *share)
{
    struct span_iter iter = optimizer_layout_iter(&share->layout, store->params->shard);
    iter.first_tensor = (uint32_t)store->params->model.count;
    return iter;
}

struct operand optimizer_share_span(const struct optimizer_share *share,
                                    const struct span_iter *iter)
{
    struct operand start = {share->block.memory + share->offsets[iter->next.tensor],
                            span_iter_dtype(iter, DTYPE_F32), false};
    return operand_at(start, iter->next.position);
}
