/* The lead's side of its shards' coming and going.
 *
 * While a shard is away, no job changes. One that comes back with its parts is told again the last
 * thing that changed them. One that comes back without sends every job back to a checkpoint. One
 * that is told to stop stays until each job has a checkpoint of where it stands. */
#pragma once

#include "server/lead/cluster.h"

/* Takes a Follow call, whose first message is waiting, if it succeeds. */
bool shard_registry_accept(struct cluster *cluster, struct link *link, struct status *status);

/* Hears the shards. Returns whether there was anything to do. */
bool shard_registry_poll(struct cluster *cluster);
