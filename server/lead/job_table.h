/* The cluster's jobs, by name. */
#pragma once

#include "server/lead/job/job.h"

/* Returns the job of this name, or NULL. An empty name means the only job, if there is just one. */
struct job *job_table_lookup(const struct cluster *cluster, const char *name);

/* Returns the same, but with NULL it gives an error that lists the jobs that there are. */
struct job *job_table_find(const struct cluster *cluster, const char *name, struct status *status);

/* Each adds a job with no members, for a checked Join or Record whose name is free. */
struct job *job_table_add_joined(struct cluster *cluster, const Wire__Join *join,
                                 struct status *status);
struct job *job_table_add_recorded(struct cluster *cluster, const Wire__Record *record,
                                   struct status *status);

/* Frees the job. Whoever is waiting on it is told `reason`, and the shards drop its partitions. */
void job_table_remove(struct job *job, const struct status *reason);
