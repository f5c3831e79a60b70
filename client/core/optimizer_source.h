/* The optimizer state that a caller has given to a call: its description, and where its elements
 * are. See common/model/optimizer_state.h. */
#pragma once

#include "client/core/state_tensor.h"
#include "common/model/optimizer_state.h"
#include "kernels/batch.h"

/* A source starts zeroed, which means that the caller has given no list. */
struct optimizer_source {
    struct model described;     /* owns the tensors' descriptions */
    Wire__OptimizerState state; /* lists the same ones */
    struct operand *tensors;    /* the caller's memory; the source owns the list */
};

/* Checks the caller's list, which may be NULL, and makes a source of it. A failure leaves
 * the source zeroed. */
bool optimizer_source_make(struct optimizer_source *source, const struct state_tensor *tensors,
                           size_t count, const struct model *model, struct device *device,
                           struct status *status);
void optimizer_source_free(struct optimizer_source *source);

/* Returns the state's description, or NULL if the caller has given no list. */
static inline const Wire__OptimizerState *
optimizer_source_state(const struct optimizer_source *source)
{
    return source->tensors ? &source->state : NULL;
}
