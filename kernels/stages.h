/* What a whole-tensor rule writes its update with.
 *
 * A rule has one function that lists its update's stages from first to last, by the calls below.
 * That function is run again for each slice of the update. These calls then pass over the stages
 * that are already queued, and over those that the slice has no room for. It is also run with no
 * workspace, to measure how much it takes. So it must list the same stages each time, and must not
 * touch the memory that it is given. */
#pragma once

#include "kernels/stage.h"
#include "kernels/tensor_update.h"

struct stages {
    struct tensor_update *update;
    uint64_t *queued_elements; /* the slice's work so far; NULL while measuring */
    uint64_t listed;           /* the number of stages so far */
    uint64_t workspace_bytes;  /* taken so far */
};

/* Returns more of the workspace, aligned to MATRIX_ALIGNMENT. Its contents are undefined. */
void *stages_take(struct stages *stages, uint64_t count, uint64_t element_bytes);

/* Returns memory that overlaps the gradient and is as large, aligned to MATRIX_ALIGNMENT. */
void *stages_reuse_gradient(const struct stages *stages);

/* Lists an elementwise stage over a grid. `arguments` points to the function's struct. */
#define stages_elementwise(stages, kind, arguments, rows, columns) \
    stages_elementwise_bytes(stages, kind, arguments, sizeof *(arguments), rows, columns)
void stages_elementwise_bytes(struct stages *stages, enum elementwise_kind kind,
                              const void *arguments, size_t bytes, uint64_t rows, uint64_t columns);

/* Lists the stages that sum the terms of a float32 array of `outer` by `length` by `inner` elements
 * along its middle dimension. Returns where the `outer` by `inner` sums will be. */
const double *stages_sum(struct stages *stages, enum reduction_terms terms, const float *elements,
                         uint64_t outer, uint64_t length, uint64_t inner);

void stages_multiply(struct stages *stages, struct matrix_product product);
