/* Lays a model out as a safetensors file, and writes its elements as they come. */
#pragma once

#include "client/cli/atomic_file.h"
#include "common/model/span_iter.h"

/* A model file starts zeroed. */
struct model_file {
    struct atomic_file *output;
    const struct model *model;
    enum dtype dtype;  /* of parameters; DTYPE_NONE means each one's own */
    uint64_t *offsets; /* each tensor's place in the file; the copies for its aliases follow it */
    uint64_t bytes;
    uint64_t written_bytes;
    const Wire__Tensor *overflowed; /* the first tensor in which rounding made a value infinite */
};

/* Writes the header, which leaves out the buffers that `arrays` does not have. `output` and `model`
 * must outlive the file. The caller frees the file even if this fails. */
bool model_file_begin(struct model_file *file, struct atomic_file *output,
                      const struct model *model, const uint8_t *arrays, enum dtype dtype,
                      uint64_t step, struct status *status);

/* Writes a span's elements. They are float32 in the payload, or of a buffer's own type. */
bool model_file_write(struct model_file *file, struct span span, const struct payload *payload,
                      struct status *status);

void model_file_free(struct model_file *file);
