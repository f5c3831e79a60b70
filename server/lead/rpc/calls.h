/* Routes each new call to the handler of its method.
 *
 * A call that names a job which the cluster does not have waits while search.c looks for the job in
 * the checkpoint storage. So a cluster serves what is stored without reading any of it at start-up.
 */
#pragma once

#include "server/lead/cluster.h"

/* Takes a link whose first message is waiting. `method` is an index for lead_method(). */
void calls_accept(struct cluster *cluster, struct link *link, size_t method);

/* Takes such a link straight to its handler, with no search of the storage. */
void calls_dispatch(struct cluster *cluster, struct link *link, size_t method);
