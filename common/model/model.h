/* A model's list of tensors, checked as it is built: whoever holds one can trust its sizes. */
#pragma once

#include "common/base/dtype.h"
#include "common/base/status.h"
#include "stepwell/v1/model.pb-c.h"

/* Starts zeroed. It owns its tensors, which are ready to send. */
struct model {
    Wire__Tensor **tensors;
    size_t count;
    uint64_t elements;
    uint64_t parameters; /* elements that are not in buffers */
};

/* Copies the tensor, working out its `elements`. */
bool model_add(struct model *model, const Wire__Tensor *tensor, struct status *status);

/* Checks what only the whole can show: that there are tensors, and that their names differ. */
bool model_check(const struct model *model, struct status *status);

/* Adds all, and checks. On failure the model still needs freeing. */
bool model_load(struct model *model, Wire__Tensor *const *tensors, size_t count,
                struct status *status);
void model_free(struct model *model);

/* If they differ, describes the first difference, calling them `name` and `other_name`. */
bool model_compare(const struct model *model, const char *name, const struct model *other,
                   const char *other_name, struct status *status);

bool tensor_same_shape(const Wire__Tensor *a, const Wire__Tensor *b);

/* Such as "float32 [3, 4] 'weight'". Returned by value, for use inside a format call. */
struct description {
    char text[320];
};
struct description tensor_describe(const Wire__Tensor *tensor);

/* Every name and alias in a model, for looking up. Its owner frees `sorted`. */
struct names {
    struct name {
        const char *text;
        uint32_t tensor;
    } * sorted;
    size_t count;
};

bool names_make(struct names *names, const struct model *model, struct status *status);

/* Failing the name itself, finds the one name that differs from it only in parts "module.". */
const struct name *names_find(const struct names *names, const char *text);

/* Checks a job's or a tensor's name, as `what` says. */
bool name_check(const char *what, const char *name, size_t max_bytes, struct status *status);

/* The types that a trainer's parameters travel in. DTYPE_NONE means each one's own. */
struct wire_dtypes {
    enum dtype gradient;
    enum dtype weight;
};

bool wire_dtypes_check(struct wire_dtypes dtypes, struct status *status);

/* A tensor's type where parameters are held as `parameter_dtype`. Buffers keep their own. */
static inline enum dtype tensor_dtype(const Wire__Tensor *tensor, enum dtype parameter_dtype)
{
    return tensor->buffer || !parameter_dtype ? (enum dtype)tensor->dtype : parameter_dtype;
}
