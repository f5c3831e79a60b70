/* What a trainer's caller has declared: the model, the rule, and each group's hyperparameters. */
#pragma once

#include "common/model/model.h"
#include "kernels/rule.h"
#include "stepwell/v1/training.pb-c.h"

enum {
    GROUP_NONE = -1
};

/* A spec starts as zero but for its rule. It owns its lists, and keeps them in the form in which a
 * Ready sends them. */
struct optimizer_spec {
    const struct rule *rule;
    struct model model;
    int32_t *tensor_groups; /* by tensor: its index in `groups`, or GROUP_NONE */
    /* By tensor: whether the caller declared it as a buffer, whose value travels with each step.
     * The model's own flag is also set for a frozen parameter of a type that cannot be trained,
     * since that is stored in its own type too. */
    bool *tensor_is_buffer;
    Wire__Group **groups;
    size_t group_count;
};

void optimizer_spec_free(struct optimizer_spec *spec);

/* These three functions create a group, with the default options, when it is first named. If one
 * fails, it has changed no tensor and no option. */
bool optimizer_spec_add_tensor(struct optimizer_spec *spec, const Wire__Tensor *tensor,
                               int32_t group, struct status *status);
bool optimizer_spec_set_group(struct optimizer_spec *spec, size_t tensor, int32_t group,
                              struct status *status);
bool optimizer_spec_set_option(struct optimizer_spec *spec, int32_t group, const char *name,
                               double value, struct status *status);

/* Points a step's Ready at the spec's hyperparameters. */
void optimizer_spec_fill(const struct optimizer_spec *spec, Wire__Ready *ready);

/* Checks that each group's options are valid together. */
bool optimizer_spec_check(const struct optimizer_spec *spec, struct status *status);
