/* The handlers of the calls that may have to wait, each of which has a file of its own. A handler
 * is given a link whose first message is waiting, and takes the link if it succeeds. */
#pragma once

#include "server/lead/job/job.h"

/* lease_rpc.c: a Control call that opens with RenewLease. */
bool lease_rpc_accept(struct cluster *cluster, struct link *link, struct status *status);

/* pin_rpc.c: a Control call that opens with PinSnapshot. */
bool pin_rpc_accept(struct cluster *cluster, struct link *link, struct status *status);

/* read_tensor_rpc.c: ReadTensor. */
bool read_tensor_rpc_accept(struct cluster *cluster, struct link *link, struct status *status);

/* consolidate_rpc.c: Consolidate. */
bool consolidate_rpc_accept(struct cluster *cluster, struct link *link, struct status *status);

/* gradient_norms_rpc.c: GetGradientNorms. */
bool gradient_norms_rpc_accept(struct cluster *cluster, struct link *link, struct status *status);

/* restore_rpc.c: Restore. */
bool restore_rpc_accept(struct cluster *cluster, struct link *link, struct status *status);

/* delete_job_rpc.c: DeleteJob. */
bool delete_job_rpc_accept(struct cluster *cluster, struct link *link, struct status *status);
