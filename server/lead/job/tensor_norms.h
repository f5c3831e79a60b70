/* A survey measures each tensor's gradient. It takes the shards a pass of its own, so a step has
 * one only if somebody has asked since the last. */
#pragma once

#include "server/lead/cluster.h"

/* Starts zeroed. */
struct tensor_norms {
    bool wanted;
    double *squares; /* by tensor, of the votes so far; NULL unless the open round has a survey */
    double *norms;   /* by tensor, of the last one */
    double norm;
    uint64_t step;
    uint64_t count; /* so far */
};

/* Takes a GetGradientNorms call if it succeeds. */
bool tensor_norms_accept(struct job *job, struct link *link, struct status *status);

/* Returns whether the plan that is being made has a survey. */
bool tensor_norms_begin(struct job *job, const Wire__Ready *plan);
void tensor_norms_on(struct job *job, const Wire__Vote *vote);

/* Once the round is decided, for a mean over `members`; or with 0, when it is given up. */
void tensor_norms_end(struct job *job, uint32_t members);

void tensor_norms_free(struct tensor_norms *tensor_norms);
