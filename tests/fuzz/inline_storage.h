/* Runs the checkpoint storage's real code on the caller's thread, on files in memory. */
#pragma once

#include "common/wire/link.h"
#include "tests/fuzz/fuzz.h"
#include "tests/storage/memory_store.h"

/* Runs the storage request that waits on `link`, and closes the link. When the request needs a
 * message that has not come, it calls `wait`, unless that is NULL. The request is cancelled if
 * there is still no message. */
void inline_storage_serve(struct link *link, void (*wait)(void));
