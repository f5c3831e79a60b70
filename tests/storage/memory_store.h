/* A store whose files are in memory, and appear whole as a bucket's do. There is one at a time. */
#pragma once

#include <sys/uio.h>

#include "storage/blob_store.h"

extern const struct blob_store_kind memory_store;

/* The bytes are the store's, and may be changed. The base is NULL if there is no such file. */
struct iovec memory_store_get(const char *path);
void memory_store_put(const char *path, const void *data, size_t bytes);
void memory_store_clear(void);

/* Changes a byte in the middle of one of the files. */
void memory_store_damage(size_t choice);
