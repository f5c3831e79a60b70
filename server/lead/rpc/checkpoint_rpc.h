/* The calls that the storage answers. Each takes the link, whose request is waiting, if it
 * succeeds.
 */
#pragma once

#include "server/lead/cluster.h"

/* ListCheckpoints or VerifyCheckpoints, as `kind` says. */
bool checkpoint_rpc_list(struct cluster *cluster, struct link *link,
                         Wire__StorageRequest__Kind kind, struct status *status);

/* Answers a DeleteJob once the job's checkpoints are retired, so that nothing resumes from them. */
bool checkpoint_rpc_retire(struct cluster *cluster, struct link *link, const char *job,
                           uint64_t step, struct status *status);

/* DeleteCheckpoints. */
bool checkpoint_rpc_delete(struct cluster *cluster, struct link *link, struct status *status);
