/* Answers the State calls that the lead can answer from what it knows. */
#pragma once

#include "server/core/lead/job.h"

/* Sends the status of the cluster and of `jobs`, or of `only` if that is not NULL. The answer is
 * built in memory of the link's waiting request. */
bool report_status(struct link *link, const struct cluster *cluster, const struct job_list *jobs,
                   const struct job *only, struct status *status);

void report_tensors(struct link *link, const struct job *job);
