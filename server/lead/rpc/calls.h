/* The lead's front door: each method, and what its first message sets going.
 *
 * A call that names a job which the cluster does not have waits while that is looked for in the
 * checkpoint storage. So a cluster offers what is stored without reading any of it at start-up. */
#pragma once

#include "server/lead/cluster.h"

/* Takes a link whose first message is waiting. `method` is an index for lead_method(). */
void calls_admit(struct cluster *cluster, struct link *link, size_t method);

/* The same, with no look in the storage. */
void calls_handle(struct cluster *cluster, struct link *link, size_t method);
