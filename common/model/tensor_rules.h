/* Each tensor of a job has a rule, which says what arrays the tensor can have and how long they
 * are. Array 0 is the weights, and array 1 + i is the rule's moment i.
 *
 * A list of `rules` has a byte for each tensor, which is its rule's number. */
#pragma once

#include "common/model/model.h"
#include "kernels/rule.h"

/* The released interfaces have room for one scalar with no name, which is this one of nadam's. */
#define UNNAMED_SCALAR "mu_product"

/* Checks that a peer's list has a known rule for each of `count` tensors. */
bool rules_check(ProtobufCBinaryData rules, size_t count, struct status *status);

/* Some rules, each once, in the order in which they were added. A set starts as zero. */
struct rule_set {
    const struct rule *rules[MAX_RULES];
    size_t count;
};

void rule_set_add(struct rule_set *set, const struct rule *rule);

/* Returns the rules of a model's parameters, in the model's order. The first is called the job's
 * rule, where only one can be named. So a model of buffers alone has its first buffer's. */
struct rule_set rules_in_use(const struct model *model, const uint8_t *rules);

static inline struct tensor_shape tensor_shape_of(const Wire__Tensor *tensor)
{
    return (struct tensor_shape){tensor->shape, tensor->n_shape};
}

/* Checks that a rule can step a tensor of this shape. The error names the tensor. */
bool tensor_check_shape(const Wire__Tensor *tensor, const struct rule *rule, struct status *status);

/* Returns the length of one of a tensor's arrays, which is never more than the tensor's own. So a
 * tensor with no elements stores none, whatever the shapes of its moments. */
uint64_t array_elements(const Wire__Tensor *tensor, const struct rule *rule, uint32_t array);

/* Returns torch.optim's name for a moment's array, or "weights" for array 0. */
static inline const char *array_name(const struct rule *rule, uint32_t array)
{
    return array ? rule->moments[array - 1] : "weights";
}

/* These find a moment's array, and a scalar's index, by torch.optim's name. */
bool rule_find_array(const struct rule *rule, const char *moment, uint32_t *array,
                     struct status *status);
bool rule_find_scalar(const struct rule *rule, const char *name, uint32_t *index,
                      struct status *status);
