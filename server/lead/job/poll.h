/* The two ways in which a job is driven: by its shards' messages, and by being polled. */
#pragma once

#include "server/lead/job/job.h"

/* Handles a Created, Vote, TransferProgress or FaultReport. Fails if the message is one that no
 * shard should send. */
bool job_on_shard_message(struct job *job, uint32_t shard, const Wire__Frame *frame,
                          struct status *status);

/* Takes one message from each member, and moves the job on as far as it can go. Returns whether
 * there was anything to do. */
bool job_poll(struct job *job);
