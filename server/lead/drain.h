/* A shard that is told to stop first *drains*: it asks the lead to save every job, and stays until
 * the lead says that it may go. The jobs then wait in the storage for the cluster to be whole
 * again. */
#pragma once

#include "server/lead/cluster.h"

void cluster_drain_begin(struct cluster *cluster, uint32_t shard, const Wire__Drain *request);

/* Has the jobs saved, and lets the draining shards go once all are. Returns whether it let them go.
 */
bool cluster_drain_poll(struct cluster *cluster);
