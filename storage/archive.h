/* The checkpoint storage, as cores and commands use it: through links.
 *
 * Each link carries one errand (see Errand in training.proto), which a thread of the archive's own
 * runs. So no caller ever waits on a disk. Closing a link cancels its errand. The archive and its
 * links belong to one thread at a time. */
#pragma once

#include "common/link.h"
#include "common/log.h"

struct archive;

/* `storage` is as for --checkpoint-storage. Lines are logged only during archive_poll(). */
struct archive *archive_open(const char *storage, struct log log, struct status *status);

/* Writes, reads and removes a small file, and waits for that. */
bool archive_probe(struct archive *archive, struct status *status);

/* Every link must have been closed. NULL is allowed. */
void archive_close(struct archive *archive);

/* Its folder or URL, with no secret in it. */
const char *archive_location(const struct archive *archive);

/* A link of Frames, both ways, on which to send an Errand. NULL if out of memory. Payloads are not
 * copied, and their loans are dropped on any thread. */
struct link *archive_call(struct archive *archive);

/* Moves messages between the links and the threads, and returns whether any link has changed. */
bool archive_poll(struct archive *archive);

/* While true, poll every millisecond or so: nothing else tells of a thread's progress. */
bool archive_is_busy(const struct archive *archive);
