/* Where a job's state comes from: its history, and the checkpoints that it goes on from. Lineage,
 * in training.proto, defines the fields. */
#pragma once

#include <stdbool.h>

#include "common/base/limits.h"
#include "stepwell/v1/training.pb-c.h"

#define RESTORE_PENDING UINT64_MAX

/* It points into itself, so it is never copied by assignment. */
struct lineage {
    Wire__Lineage wire;
    Wire__CheckpointName *list[MAX_ANCESTORS];
    Wire__CheckpointName names[MAX_ANCESTORS];
};

/* Makes a lineage with no ancestors. */
void lineage_begin(struct lineage *lineage, uint64_t history, uint64_t writer);

/* `from` is checked, and is not `lineage`'s own. */
void lineage_copy(struct lineage *lineage, const Wire__Lineage *from);

/* Makes a checkpoint the parent, in place of any earlier one of its writer's. */
void lineage_set_parent(struct lineage *lineage, uint64_t id, uint64_t writer);

/* Whether the state goes on from the checkpoint with this name, if that is of the same history.
 * `id` is the state's own, or UINT64_MAX for one that is not saved yet. */
bool lineage_includes(const Wire__Lineage *lineage, uint64_t id, uint64_t ancestor_id,
                      uint64_t ancestor_writer);

/* 0 if there is none. */
static inline uint64_t lineage_parent(const Wire__Lineage *lineage)
{
    return lineage->n_ancestors > 0 ? lineage->ancestors[0]->id : 0;
}
