/* A blob store for the simulator and the fuzzers. Its files are in memory, and appear whole as
 * those of an object store do. A process has only one set of files, and no lock guards it. */
#pragma once

#include <sys/uio.h>

#include "storage/blob_store.h"

extern const struct blob_store_ops memory_store;

/* Returns a file's bytes, which the store owns and the caller may change. `iov_base` is NULL if
 * there is no such file. */
struct iovec memory_store_get(const char *path);
void memory_store_put(const char *path, const void *data, size_t bytes);
void memory_store_clear(void);

/* Changes a byte in the middle of one of the files, which `choice` selects. */
void memory_store_damage(size_t choice);
