/* Answers the State calls that the lead can answer from what it knows. */
#pragma once

#include "server/lead/job/job.h"
#include "stepwell/v1/state.pb-c.h"

/* The status of the cluster and of its jobs, or of `only` if that is not NULL. It lies in `memory`
 * and points into the cluster. NULL if out of memory. */
Wire__GetStatusResponse *report_status(struct message *memory, const struct cluster *cluster,
                                       const struct job *only);

/* Lists a record's tensors, as having only those of their arrays that are in `mask`. With `parts`,
 * each message is a StatePart. */
void report_tensors(struct link *link, const Wire__Record *record, const struct rule *rule,
                    uint8_t mask, bool parts);
