/* Writes a file that appears whole or not at all. It is written under a temporary name, and removed
 * on a failure or a fatal signal. A process may have only one open at a time. */
#pragma once

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/status.h"

struct atomic_file {
    char path[PATH_MAX]; /* the name that it gets when it is committed */
    int descriptor;
};

/* Creates the temporary file. The caller closes it even if this fails. */
bool atomic_file_open(struct atomic_file *file, const char *path, struct status *status);

bool atomic_file_write(struct atomic_file *file, uint64_t offset, const void *data, size_t bytes,
                       struct status *status);

/* Makes the file durable, and renames it over any older file. */
bool atomic_file_commit(struct atomic_file *file, struct status *status);

/* Closes the file, and removes it unless it was committed. */
void atomic_file_close(struct atomic_file *file);
