/* A lineage says where a job's state comes from: its history, and the checkpoints that it descends
 * from. Lineage, in training.proto, defines the fields. */
#pragma once

#include <stdbool.h>

#include "common/base/limits.h"
#include "stepwell/v1/training.pb-c.h"

/* The value of Lineage.restore from a restore until the next checkpoint is saved. */
#define RESTORE_PENDING UINT64_MAX

/* A Wire__Lineage with room for its ancestors. It points into itself, so copy it with
 * lineage_copy(), never by assignment. */
struct lineage {
    Wire__Lineage wire;
    Wire__CheckpointName *list[MAX_ANCESTORS];
    Wire__CheckpointName names[MAX_ANCESTORS];
};

/* Makes a lineage with no ancestors. */
void lineage_begin(struct lineage *lineage, uint64_t history, uint64_t writer);

/* Copies `from`, which must have been checked and must not be part of `lineage`. */
void lineage_copy(struct lineage *lineage, const Wire__Lineage *from);

/* Makes a checkpoint the parent. If the present parent has the same writer, the checkpoint replaces
 * it. */
void lineage_set_parent(struct lineage *lineage, uint64_t id, uint64_t writer);

/* Returns whether a state descends from the checkpoint that `ancestor_id` and `ancestor_writer`
 * name, given that both are of the same history. `id` is the state's own checkpoint, or UINT64_MAX
 * if the state is not saved yet. */
bool lineage_includes(const Wire__Lineage *lineage, uint64_t id, uint64_t ancestor_id,
                      uint64_t ancestor_writer);

/* Returns the id of the parent checkpoint, or 0 if there is none. */
static inline uint64_t lineage_parent(const Wire__Lineage *lineage)
{
    return lineage->n_ancestors > 0 ? lineage->ancestors[0]->id : 0;
}
