/* Removes what is no longer needed without being asked to: the remains of unfinished saves, and the
 * checkpoints that retention does not keep. A failure here goes to the request's log, and never
 * fails the request. */
#pragma once

#include "storage/storage_request.h"

#define ALL_WRITERS UINT64_C(0)

/* Clears away the unfinished folders in the request's catalog: one writer's, or ALL_WRITERS'. */
void prune_unfinished(struct storage_request *request, uint64_t writer);

/* Clears away the unfinished saves that a new checkpoint has overtaken, and applies retention. The
 * overview covers the request's catalog, and `saved` is the index of the new checkpoint in it.
 * Other jobs' checkpoints may be added to the overview, after which it is fit only to be freed. */
void prune_after_commit(struct storage_request *request, struct overview *overview, size_t saved);

/* Logs "removed FOLDER, which WHY". */
void prune_log_removal(struct storage_request *request, const struct stored_checkpoint *stored,
                       const char *why);

/* Logs a failure as a warning, unless it is only that the request was cancelled. */
void prune_log_failure(struct storage_request *request, const struct status *status);
