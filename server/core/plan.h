/* A plan is what a round's members agreed to do: a Ready message. The lead and every shard read it
 * the same way, so each keeps the same tally of every tensor, whoever owns its chunks. */
#pragma once

#include "common/model.h"
#include "kernels/norm.h"
#include "kernels/rule.h"
#include "stepwell/v1/training.pb-c.h"

/* Checks all of a peer's plan, which may be NULL. The functions below rely on that. */
bool plan_check(const Wire__Ready *plan, const struct model *model, const struct rule *rule,
                struct status *status);

/* If they differ, `present` apart, says how, calling their senders by their ranks. */
bool plan_compare(const Wire__Ready *plan, uint32_t rank, const Wire__Ready *other,
                  uint32_t other_rank, const struct model *model, const struct rule *rule,
                  struct status *status);

/* Whether the sender of `plan` has already made the clip that `other` asks for, and gone on. So it
 * is when a trainer joins between the others' clip and their step. */
bool plan_is_past(const Wire__Ready *plan, const Wire__Ready *other);

/* The hyperparameters that a step applies to a tensor; NULL if it is absent or is assigned. */
const double *plan_options(const Wire__Ready *plan, const struct model *model, size_t tensor);

enum norm_kind plan_norm_kind(const Wire__Ready *plan, size_t clip);

struct tally {
    uint64_t steps;
    uint32_t moments; /* how many of the rule's have been written */
};

/* Counts an applied plan. */
void plan_record(const Wire__Ready *plan, const struct model *model, const struct rule *rule,
                 struct tally *tallies);
