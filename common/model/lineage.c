#include "common/model/lineage.h"

#include <string.h>

void lineage_begin(struct lineage *lineage, uint64_t history, uint64_t writer)
{
    wire__lineage__init(&lineage->wire);
    lineage->wire.history = history;
    lineage->wire.writer = writer;
    lineage->wire.ancestors = lineage->list;
    for (size_t i = 0; i < MAX_ANCESTORS; i++)
        lineage->list[i] = &lineage->names[i];
}

void lineage_copy(struct lineage *lineage, const Wire__Lineage *from)
{
    lineage_begin(lineage, from->history, from->writer);
    lineage->wire.restore = from->restore;
    lineage->wire.n_ancestors = from->n_ancestors;
    for (size_t i = 0; i < from->n_ancestors; i++)
        lineage->names[i] = *from->ancestors[i];
}

void lineage_set_parent(struct lineage *lineage, uint64_t id, uint64_t writer)
{
    Wire__CheckpointName *parent = &lineage->names[0];
    size_t *count = &lineage->wire.n_ancestors;
    if (*count == 0 || parent->writer != writer) {
        if (*count < MAX_ANCESTORS)
            ++*count;
        memmove(parent + 1, parent, (*count - 1) * sizeof *parent);
    }
    wire__checkpoint_name__init(parent);
    parent->id = id;
    parent->writer = writer;
    if (lineage->wire.restore > id)
        lineage->wire.restore = id;
}

bool lineage_includes(const Wire__Lineage *lineage, uint64_t id, uint64_t ancestor_id,
                      uint64_t ancestor_writer)
{
    /* Every earlier checkpoint of the same writer counts, listed or not, because a save may have
     * been committed although its lead was told that it had failed. */
    if (ancestor_writer == lineage->writer)
        return ancestor_id < id;
    for (size_t i = 0; i < lineage->n_ancestors; i++)
        if (lineage->ancestors[i]->writer == ancestor_writer)
            return ancestor_id <= lineage->ancestors[i]->id;
    return false;
}
