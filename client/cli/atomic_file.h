/* A file that appears whole or not at all. It is written under a temporary name, which a failure
 * or a signal removes. A process has one at a time. */
#pragma once

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/status.h"

struct atomic_file {
    char path[PATH_MAX]; /* that it will have */
    int descriptor;
};

/* Close it even if this fails. */
bool atomic_file_open(struct atomic_file *file, const char *path, struct status *status);

bool atomic_file_write(struct atomic_file *file, uint64_t offset, const void *data, size_t bytes,
                       struct status *status);

/* Makes it durable, and gives it its name in place of any older file. */
bool atomic_file_commit(struct atomic_file *file, struct status *status);

/* Removes it, unless it was committed. */
void atomic_file_close(struct atomic_file *file);
