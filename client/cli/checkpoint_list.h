/* Lists, verifies and deletes checkpoints, in the same way through the lead as through the storage,
 * and picks the one that --checkpoint names. */
#pragma once

#include "client/cli/endpoint.h"

/* Checkpoints by job, oldest first. A list starts zeroed, and its owner frees it even if a function
 * that fills it fails. */
struct checkpoint_list {
    const Wire__Checkpoint **checkpoints;
    size_t count;
    struct message *messages; /* own the checkpoints' memory */
};

/* Parses the value of --checkpoint into an id. "latest" and NULL both give 0. */
bool checkpoint_parse(const char *text, uint64_t *id, struct status *status);

/* Lists checkpoints. A NULL job means every job, and an id of 0 means every checkpoint. */
bool checkpoint_list_fetch(struct checkpoint_list *checkpoints, struct cli_endpoint *endpoint,
                           const char *job, uint64_t id, struct status *status);

/* Has every byte of one checkpoint read, and lists it with any damage that was found. */
bool checkpoint_list_verify(struct checkpoint_list *checkpoints, struct cli_endpoint *endpoint,
                            const Wire__Checkpoint *checkpoint, struct status *status);

/* Deletes a job's checkpoints that match `id`, unless that is 0, and `history`, unless that is
 * empty. Lists those that were deleted. */
bool checkpoint_list_delete(struct checkpoint_list *deleted, struct cli_endpoint *endpoint,
                            const char *job, uint64_t id, const char *history,
                            struct status *status);

/* Lists only the checkpoint that --job and `id` name. An id of 0 names the one that a resume would
 * try first. */
bool checkpoint_list_pick(struct checkpoint_list *checkpoints, struct cli_endpoint *endpoint,
                          uint64_t id, struct status *status);

void checkpoint_list_free(struct checkpoint_list *checkpoints);
