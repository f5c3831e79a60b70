/* The second phase of replacing a job's state, once every shard has taken the new state in. */
#pragma once

#include "server/lead/job/job.h"

/* Has the shards switch to the loaded state under a new epoch, and brings the lead's picture of the
 * job up to date. The members are admitted again, and a caller is answered. */
void load_commit(struct job *job);
