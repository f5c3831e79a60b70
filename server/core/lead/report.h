/* Answers the State calls that the lead can answer from what it knows. */
#pragma once

#include "server/core/lead/job.h"

/* Sends the status of the cluster and of its jobs, or of `only` if that is not NULL. The answer is
 * built in memory of the link's waiting request. */
bool report_status(struct link *link, const struct cluster *cluster, const struct job *only,
                   struct status *status);

/* Lists a record's tensors, as having only those of their arrays that are in `mask`. With `parts`,
 * each message is a StatePart. */
void report_tensors(struct link *link, const Wire__Record *record, const struct rule *rule,
                    uint8_t mask, bool parts);
