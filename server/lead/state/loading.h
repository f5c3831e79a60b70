/* Replaces a job's state: from a checkpoint, from a Restore call, or from the lowest member.
 *
 * Every shard takes its share in beside the state that it has, while training goes on. Only when
 * all have does the lead tell them to adopt it, under a new epoch, and welcome the members anew. */
#pragma once

#include "server/lead/cluster.h"

/* Each takes the caller's link if it succeeds, and answers it with a RestoreResponse. With no
 * caller, it is the job that needs the checkpoint. An id of 0 is the one to resume from. */
bool loading_from_checkpoint(struct job *job, uint64_t id, struct link *caller,
                             struct status *status);

/* Takes the checked record too. The elements are the caller's next messages. */
bool loading_from_caller(struct job *job, struct message *record, struct link *caller,
                         struct status *status);

/* Carries out the ballot's plan. */
bool loading_from_member(struct job *job, struct status *status);

/* Whether the shards are being filled directly, and so can seat nobody. */
bool loading_is_in_place(const struct job *job);

void loading_on(struct job *job, uint32_t shard, const Wire__TransferProgress *transfer_progress);

/* Returns whether there was anything to do. */
bool loading_poll(struct job *job);

/* Gives up the load in hand, and tells whoever needed it. */
void loading_fail(struct job *job, const struct status *cause);

/* Quietly gives up the load in hand, if there is one; with `members_only`, only if it is a
 * member's. */
void loading_cancel(struct job *job, bool members_only, const struct status *reason);

/* Appends what the load in hand, if any, is doing. */
void loading_describe(const struct job *job, char *text, size_t size);
