/* The real errands of the checkpoint storage, run on the caller's thread, on files in memory. */
#pragma once

#include "common/wire/link.h"
#include "tests/fuzz/fuzz.h"
#include "tests/storage/memory_store.h"

/* Runs the errand that waits on `link`, and closes the link. When the errand wants a message that
 * has not come it calls `wait`, if that is not NULL, and is cancelled if there is still none. */
void shelf_serve(struct link *link, void (*wait)(void));
