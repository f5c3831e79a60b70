/* The members' weights in the mean gradient, as GradientWeight in training.proto defines them. The
 * shards apply the weights. The lead checks them, and divides the norms of the shards' sums. */
#pragma once

#include "server/lead/job/members.h"

/* The weights of one plan. */
struct gradient_weights {
    bool any_positive;           /* otherwise the mean is plain, over those that give no weight */
    float by_rank[MAX_TRAINERS]; /* as in Plan */
    double divisor;              /* turns the summed gradient into the mean, and is never 0 */
};

/* Checks the weight of a request that has passed plan_check(). */
bool gradient_weights_check(const struct model *model, const Wire__Ready *request,
                            struct status *status);

/* Fails if one of two working members gives a weight, and the other has gradients but no weight. */
bool gradient_weights_compare(const struct model *model, const struct member *member,
                              const struct member *other, struct status *status);

/* Returns the member whose request settles whether the mean is weighted, or NULL if none does.
 * Every member must have a request. */
const struct member *gradient_weights_find_senior(const struct job *job);

/* Removes each working member whose weight does not go with that of a more senior one. Every member
 * must have a request. */
void gradient_weights_remove_misfits(struct job *job);

/* Reads the weights from the working members' requests. */
void gradient_weights_collect(const struct job *job, struct gradient_weights *weights);
