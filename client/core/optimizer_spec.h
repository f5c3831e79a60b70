/* What a trainer's caller has declared: the model, the rule, and each group's hyperparameters. */
#pragma once

#include "common/model/model.h"
#include "kernels/rule.h"
#include "stepwell/v1/training.pb-c.h"

enum {
    GROUP_NONE = -1
};

/* Starts zeroed but for the rule. The lists are kept ready to send. */
struct optimizer_spec {
    const struct rule *rule;
    struct model model;
    int32_t *tensor_groups;
    /* Whether steps carry its value. The model also marks as a buffer a frozen parameter of a type
     * that cannot be trained, since that is stored in its own type too. */
    bool *tensor_is_buffer;
    Wire__Group **groups;
    size_t group_count;
};

void optimizer_spec_free(struct optimizer_spec *spec);

/* Each changes nothing that matters if it fails. A group comes into being when first named. */
bool optimizer_spec_add_tensor(struct optimizer_spec *spec, const Wire__Tensor *tensor,
                               int32_t group, struct status *status);
bool optimizer_spec_set_group(struct optimizer_spec *spec, size_t tensor, int32_t group,
                              struct status *status);
bool optimizer_spec_set_option(struct optimizer_spec *spec, int32_t group, const char *name,
                               double value, struct status *status);

/* Gives a step's Ready its hyperparameters, which it borrows. */
void optimizer_spec_fill(const struct optimizer_spec *spec, Wire__Ready *ready);

/* Checks that each group's options suit each other. */
bool optimizer_spec_check(const struct optimizer_spec *spec, struct status *status);
