/* Writes the shard's metrics, and on shard 0 every job's, in Prometheus's text format. */
#pragma once

#include <event2/buffer.h>

#include "server/lead/lead.h"
#include "server/shard/shard.h"

/* Appends the metrics to `out`. `lead` may be NULL. Returns false if out of memory. */
bool metrics_write(struct evbuffer *out, const struct shard *shard, struct lead *lead);
