/* The calls that the lead passes on to the checkpoint storage. Each function is given a link whose
 * request is waiting, and takes the link if it succeeds. */
#pragma once

#include "server/lead/cluster.h"

/* These handle ListCheckpoints, VerifyCheckpoints and DeleteCheckpoints. */
bool checkpoint_rpc_list(struct cluster *cluster, struct link *link, struct status *status);
bool checkpoint_rpc_verify(struct cluster *cluster, struct link *link, struct status *status);
bool checkpoint_rpc_delete(struct cluster *cluster, struct link *link, struct status *status);

/* Retires a job's checkpoints, so that nothing resumes from them, and then answers a DeleteJob. */
bool checkpoint_rpc_retire(struct cluster *cluster, struct link *link, const char *job,
                           uint64_t step, struct status *status);
