/* What must always be true of a job at the lead. Release builds check it too. Only a bug in
 * Stepwell can break an invariant, since whatever comes from a peer is checked as it arrives.
 *
 * Each function fails with an internal error that names the first broken invariant. Its caller
 * passes that to recovery_fail_internally(), before a shard or the storage is told to change
 * anything. Each takes time in proportion to the members and the readers, never to the model. */
#pragma once

#include "server/lead/job/job.h"

/* Checks which states may occur together. It holds between any two stages of a poll. */
bool invariants_check_job(const struct job *job, struct status *status);

/* Checks what the lead needs before it asks the shards to vote. */
bool invariants_check_plan(const struct job *job, struct status *status);

/* Checks what the lead needs before it decides. */
bool invariants_check_decision(const struct job *job, struct status *status);
