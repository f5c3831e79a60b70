/* Tells a job's members the settings that the job's tuner is trying or has kept. */
#pragma once

#include "server/lead/job/job.h"

/* Sends the settings to a member that has just reported its paths. If its paths are slower than any
 * so far, the tuner starts again and every member is told. */
void tuning_on_paths(struct job *job, const struct member *member);

/* Counts a step that is about to be applied, and tells the members of any change for the next. */
void tuning_count_step(struct job *job);
