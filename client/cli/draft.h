/* A file that appears whole or not at all. It is written under a temporary name, which a failure
 * or a signal removes. A process has one at a time. */
#pragma once

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#include "common/status.h"

struct draft {
    char path[PATH_MAX]; /* that it will have */
    int descriptor;
};

/* Close it even if this fails. */
bool draft_open(struct draft *draft, const char *path, struct status *status);

bool draft_write(struct draft *draft, uint64_t offset, const void *data, size_t bytes,
                 struct status *status);

/* Makes it durable, and gives it its name in place of any older file. */
bool draft_commit(struct draft *draft, struct status *status);

/* Removes it, unless it was committed. */
void draft_close(struct draft *draft);
