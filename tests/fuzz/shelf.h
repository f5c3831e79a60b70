/* The real errands of the checkpoint storage, run on the caller's thread, on files in memory. */
#pragma once

#include "common/link.h"
#include "tests/fuzz/fuzz.h"

/* Runs the errand that waits on `link`, and closes the link. When the errand wants a message that
 * has not come it calls `wait`, if that is not NULL, and is cancelled if there is still none. */
void shelf_serve(struct link *link, void (*wait)(void));

/* The bytes are the shelf's, and may be changed. Empty if there is no such file. */
struct iovec shelf_get(const char *path);
void shelf_put(const char *path, struct input contents);
void shelf_clear(void);

/* Changes a byte in the middle of one of the files. */
void shelf_damage(size_t choice);
