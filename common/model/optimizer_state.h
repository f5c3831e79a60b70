/* The *optimizer state* is what an optimizer that runs in the trainers keeps from step to step: a
 * list of named tensors. Any round that writes weights may replace it with another list, and the
 * shards only store it.
 *
 * The state is no part of the job's model, which is fixed. It has a map of its own, which everyone
 * works out from its tensors. A record lists those tensors after the model's, as buffers that are
 * marked `optimizer`, so that snapshots and checkpoints carry them as they do any other. */
#pragma once

#include "common/model/span_iter.h"

/* Checks the description of a state that is to go with `model`. NULL is allowed. The other
 * functions here take only descriptions that have passed. */
bool optimizer_state_check(const Wire__OptimizerState *state, const struct model *model,
                           struct status *status);

/* Returns the description that a message holds, or NULL for NULL. */
static inline Wire__OptimizerState *message_optimizer_state(const struct message *message)
{
    return message ? (Wire__OptimizerState *)message->body : NULL;
}

/* ---- How a state is divided among the shards */

/* A shard's *share* of a state is the elements that it owns, end to end in the order of its spans.
 * A layout starts zeroed. */
struct optimizer_layout {
    const Wire__OptimizerState *state; /* is borrowed, and must outlast any use of the layout */
    Wire__Map *map;
    uint8_t *arrays; /* the set of all the state's arrays */
};

/* The caller frees the layout even if this fails. */
bool optimizer_layout_make(struct optimizer_layout *layout, const Wire__OptimizerState *state,
                           uint32_t shards, struct status *status);
void optimizer_layout_free(struct optimizer_layout *layout);

/* Returns an iterator, not yet started, over one shard's share. */
struct span_iter optimizer_layout_iter(const struct optimizer_layout *layout, uint32_t shard);

/* ---- Records. Each must have been checked. */

/* Returns how many of a record's tensors are the model's. */
size_t record_model_count(const Wire__Record *record);

/* These return the two parts of a record, which point into it. `map` is storage for the second to
 * point to. */
Wire__OptimizerState record_optimizer_state(const Wire__Record *record);
Wire__Record record_without_optimizer_state(const Wire__Record *record, Wire__Map *map);

/* Returns a copy of a record that has a map and no optimizer state, with `state` added unless that
 * is NULL. Returns NULL if out of memory. */
struct message *record_with_optimizer_state(const Wire__Record *record,
                                            const Wire__OptimizerState *state);
