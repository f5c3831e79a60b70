/* The cluster's jobs, by name. */
#pragma once

#include "server/lead/job/job.h"

/* An empty name means the only job. NULL if there is none such. */
struct job *job_table_lookup(const struct cluster *cluster, const char *name);

/* The same, with an error that lists the names that there are. */
struct job *job_table_find(const struct cluster *cluster, const char *name, struct status *status);

/* Each adds a job with no members, for a checked Join or Record whose name is free. */
struct job *job_table_add_joined(struct cluster *cluster, const Wire__Join *join,
                                 struct status *status);
struct job *job_table_add_recorded(struct cluster *cluster, const Wire__Record *record,
                                   struct status *status);

/* Whoever is waiting on the job is told `reason`, and the shards free their parts. */
void job_table_remove(struct job *job, const struct status *reason);
