/* A checkpoint storage in memory, which answers StorageRequests as training.proto says, after
 * random delays. It checks each checkpoint against the reference when that is committed. The
 * product's own rules choose what to delete and what to resume from, by the lead's lineages, and
 * those choices are checked too. */
#pragma once

#include "server/shared/storage.h"
#include "tests/simulator/world.h"

void fake_storage_begin(void);
void fake_storage_end(void);

/* Returns the storage that a server's cores are to call. */
struct storage fake_storage_for(struct process *user);

/* Fails one of the next few requests. */
void fake_storage_fail_soon(void);
void fake_storage_fail_until(uint64_t until_ms);

/* Adds a second lead, which is frozen at the newest checkpoint's state, and later thaws and saves
 * that state. Returns false if there is no checkpoint, or if there is such a lead already. */
bool fake_storage_add_stale_lead(void);
