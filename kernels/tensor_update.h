/* One step of one tensor under a whole-tensor rule, queued a slice at a time.
 *
 * The caller queues work that writes the gradient, as float32, to the start of a workspace. It then
 * begins the update, and advances it until all of it is queued. Other work may be queued between
 * the slices. The next update may use the same workspace as soon as this one is all queued.
 *
 * The results do not depend on the slices, the threads, or where the arrays lie. They are the same
 * on every device too, unless the rule multiplies matrices. */
#pragma once

#include "kernels/device.h"

struct tensor_update {
    struct device *device;
    const struct rule *rule;
    double options[RULE_MAX_OPTIONS];
    struct rule_history past;
    struct tensor_shape shape; /* the sizes are borrowed until all of the update is queued */

    /* These are in the device's memory, and aligned to 4 bytes. A moment has rule_moment_elements()
     * elements, and may be NULL if that is 0. The workspace has tensor_update_workspace_bytes(),
     * and the update overwrites the gradient in it. */
    float *weights;
    float *moments[RULE_MAX_MOMENTS];
    void *workspace;

    /* Private: how much has been queued. */
    uint64_t stage;
    uint64_t position;
};

/* Makes the device able to run the rule, which may be any rule. For one that multiplies matrices,
 * the first call loads a library and claims that library's memory. An error has a remedy, and the
 * device goes on working. Call this before promising an update. */
bool tensor_update_ready(struct device *device, const struct rule *rule, struct status *status);

/* Returns the size of the workspace, which is 0 only for a tensor with no elements. The shape must
 * have passed rule_check_shape(). */
uint64_t tensor_update_workspace_bytes(struct device *device, const struct rule *rule,
                                       struct tensor_shape shape);

/* Begins the step that follows `past`, and queues nothing. It copies the options, which must have
 * passed rule_check(), and the list of moments. An update holds no resources, so it has no end. */
void tensor_update_begin(struct tensor_update *update, struct device *device,
                         const struct rule *rule, const double *options, struct rule_history past,
                         struct tensor_shape shape, float *weights, float *const *moments,
                         void *workspace);

/* Queues more of the update, and returns whether all of it has been queued. It adds the work that
 * it queues to `*queued_elements`, and stops once that reaches the device's `slice_elements`. So
 * several small updates can share a slice, and a new slice starts from 0. */
bool tensor_update_advance(struct tensor_update *update, uint64_t *queued_elements);
