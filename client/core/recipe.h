/* What a trainer's caller has declared: the model, the rule, and each group's hyperparameters. */
#pragma once

#include "common/model.h"
#include "kernels/rule.h"
#include "stepwell/v1/training.pb-c.h"

enum {
    GROUP_NONE = -1
};

/* Starts zeroed but for the rule. The lists are kept ready to send. */
struct recipe {
    const struct rule *rule;
    struct model model;
    int32_t *tensor_groups;
    /* Whether steps carry its value. The model also marks as a buffer a frozen parameter of a type
     * that cannot be trained, since that is stored in its own type too. */
    bool *tensor_is_buffer;
    Wire__Group **groups;
    size_t group_count;
};

void recipe_free(struct recipe *recipe);

/* Each changes nothing that matters if it fails. A group comes into being when first named. */
bool recipe_add_tensor(struct recipe *recipe, const Wire__Tensor *tensor, int32_t group,
                       struct status *status);
bool recipe_set_group(struct recipe *recipe, size_t tensor, int32_t group, struct status *status);
bool recipe_set_option(struct recipe *recipe, int32_t group, const char *name, double value,
                       struct status *status);

/* Gives a step's Ready its hyperparameters, which it borrows. */
void recipe_fill(const struct recipe *recipe, Wire__Ready *ready);

/* Checks that each group's options suit each other. */
bool recipe_check(const struct recipe *recipe, struct status *status);
