/* Opens the attempts of a job's rounds. An attempt has a fixed set of members, which the lead names
 * to the shards and to the trainers in an Open. Everything that was pushed to an earlier attempt is
 * dropped, and the members that remain push again. */
#pragma once

#include "server/lead/job/job.h"

/* Opens the next attempt if one is called for, or else ends the calls that no attempt could
 * complete. The job's partitions must be ready. Returns whether there was anything to do. */
bool attempts_advance(struct job *job);
