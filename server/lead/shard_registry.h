/* Keeps the lead's links to its shards: registers them, takes their messages, and notices their
 * loss.
 *
 * While a shard is away, no job changes. If it comes back with its partitions, it is sent whatever
 * it missed. If it comes back without them, every job goes back to its newest checkpoint. */
#pragma once

#include "server/lead/cluster.h"

/* Takes a Follow call, whose first message is waiting, if it succeeds. */
bool shard_registry_accept(struct cluster *cluster, struct link *link, struct status *status);

/* Takes at most one message from each shard. Returns whether there was anything to do. */
bool shard_registry_poll(struct cluster *cluster);
