/* Builds the answers that need only what the lead itself knows: the status, and lists of tensors.
 */
#pragma once

#include "server/lead/job/job.h"
#include "stepwell/v1/state.pb-c.h"

/* Returns the status of the cluster and of all its jobs, or of `only` if that is not NULL. The
 * answer lies in `memory` and points into the cluster. Returns NULL if out of memory. */
Wire__GetStatusResponse *report_status(struct message *memory, const struct cluster *cluster,
                                       const struct job *only);

/* Sends a list of a record's tensors, which shows only those of their arrays that are in `mask`.
 * The messages are ListTensorsResponses or, with `as_parts`, StateParts that hold those. */
void report_tensors(struct link *link, const Wire__Record *record, uint8_t mask, bool as_parts);
