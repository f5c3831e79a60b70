/* A private view is a second, copy-on-write mapping of a backing in host memory.
 *
 * A page of it follows the backing, and so shows what the shards write, until this process writes
 * to it. Linux then gives the process a copy of its own, which the page table shows. So a trainer
 * whose weights lie in the view learns of every edit without reading them. */
#pragma once

#include <stddef.h>

#include "common/base/byte_range.h"
#include "common/shm/shm.h"

/* Maps the view, unless the backing has one already. False if this system's page table cannot be
 * read, as under gVisor, or there is no room. */
bool private_view_map(struct shm *shm);

/* Sets `written[i]` if this process has a copy of any page that `ranges[i]` touches. On any doubt,
 * it is set. */
void private_view_find_written(const struct byte_range *ranges, size_t count, bool *written);

/* Drops the process's copies of the pages that the range touches, so they follow the backing. */
void private_view_revert(struct byte_range range);
