/* A model is a list of tensors. Each tensor is checked as it is added, so code that is given a
 * model can trust its sizes. */
#pragma once

#include "common/base/dtype.h"
#include "common/base/status.h"
#include "stepwell/v1/model.pb-c.h"

/* A model starts zeroed. It owns its tensors, which can be put in a message as they are. */
struct model {
    Wire__Tensor **tensors;
    size_t count;
    uint64_t elements;
    uint64_t parameters; /* elements that are not in buffers */
};

/* Checks a tensor that is to follow the model's, and works out its elements from its shape. */
bool model_check_next(const struct model *model, const Wire__Tensor *tensor, uint64_t *elements,
                      struct status *status);

/* Checks a tensor, and appends a copy of it with `elements` worked out from the shape. */
bool model_add(struct model *model, const Wire__Tensor *tensor, struct status *status);

/* Checks the model as a whole: that it has tensors, and that their names differ. */
bool model_check(const struct model *model, struct status *status);

/* Adds all the tensors and checks the model. The caller frees the model even if this fails. */
bool model_load(struct model *model, Wire__Tensor *const *tensors, size_t count,
                struct status *status);
void model_free(struct model *model);

/* Fails if two models differ. The error describes the first difference, and calls the models'
 * owners `name` and `other_name`. */
bool model_compare(const struct model *model, const char *name, const struct model *other,
                   const char *other_name, struct status *status);

bool tensor_same_shape(const Wire__Tensor *a, const Wire__Tensor *b);

/* Describes a tensor, such as "float32 [3, 4] 'weight'". The text is returned by value, for use
 * inside a format call. */
struct description {
    char text[320];
};
struct description tensor_describe(const Wire__Tensor *tensor);

/* An index of every name and alias in a model. It points into the model, and its owner frees
 * `sorted`. */
struct names {
    struct name {
        const char *text;
        uint32_t tensor;
    } * sorted;
    size_t count;
};

bool names_make(struct names *names, const struct model *model, struct status *status);

/* Looks a name up. If there is no exact match, finds the one tensor whose name differs only in
 * "module." components, which PyTorch's wrappers add. Returns NULL if there is none, or more than
 * one. */
const struct name *names_find(const struct names *names, const char *text);

/* Checks that a name is UTF-8, and neither empty nor too long. `what` is a word for the error, such
 * as "job" or "tensor". */
bool name_check(const char *what, const char *name, size_t max_bytes, struct status *status);

/* The types in which a trainer's gradients and weights travel. DTYPE_NONE means each parameter's
 * own type. */
struct wire_dtypes {
    enum dtype gradient;
    enum dtype weight;
};

bool wire_dtypes_check(struct wire_dtypes dtypes, struct status *status);

/* Returns a tensor's type in a place where parameters are held as `parameter_dtype`, for which
 * DTYPE_NONE means each one's own. Buffers always keep their own type. */
static inline enum dtype tensor_dtype(const Wire__Tensor *tensor, enum dtype parameter_dtype)
{
    return tensor->buffer || !parameter_dtype ? (enum dtype)tensor->dtype : parameter_dtype;
}
