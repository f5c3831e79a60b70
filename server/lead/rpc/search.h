/* Looks in the checkpoint storage for a job that a call names and the lead does not have. */
#pragma once

#include "server/lead/cluster.h"

/* Returns false if the call needs no search. Otherwise it takes the link, and hands it to
 * calls_dispatch() once the job is in the cluster or is known not to be in the storage. */
bool search_begin(struct cluster *cluster, struct link *link, size_t method);
