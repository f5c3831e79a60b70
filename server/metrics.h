/* A shard's figures, and the lead's of every job, in Prometheus's text format. */
#pragma once

#include <event2/buffer.h>

#include "server/lead/lead.h"
#include "server/shard/shard.h"

/* `lead` may be NULL. False if out of memory. */
bool metrics_write(struct evbuffer *out, const struct shard *shard, struct lead *lead);
