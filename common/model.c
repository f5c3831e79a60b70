#include "common/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/limits.h"
#include "common/text.h"

_Static_assert((int)DTYPE_BOOL == (int)WIRE__DTYPE__DTYPE_BOOL, "enum dtype follows the wire");

bool name_check(const char *what, const char *name, size_t max_bytes, struct status *status)
{
    if (!name || !*name)
        return fail(status, CODE_INVALID, "a %s has no name; give it one", what);
    if (!text_is_utf8(name))
        return fail(status, CODE_INVALID, "a %s's name is not UTF-8; rename it", what);
    if (strlen(name) > max_bytes)
        return fail(status, CODE_INVALID,
                    "a %s's name has %zu bytes and the limit is %zu; shorten it", what,
                    strlen(name), max_bytes);
    return true;
}

bool wire_dtypes_check(struct wire_dtypes dtypes, struct status *status)
{
    if ((!dtypes.gradient || dtype_is_trainable(dtypes.gradient)) &&
        (!dtypes.weight || dtype_is_trainable(dtypes.weight)))
        return true;
    return fail(status, CODE_INVALID,
                "gradient_dtype and weight_dtype must each be float32, bfloat16 or float16, or be "
                "left unset");
}

static bool check_dtype(const Wire__Tensor *tensor, struct status *status)
{
    int dtype = (int)tensor->dtype;
    if (dtype <= DTYPE_NONE || dtype >= DTYPE_COUNT)
        return fail(status, CODE_INVALID, "tensor '%s' has the unknown type %d; give it a real one",
                    tensor->name, dtype);
    if (!tensor->buffer && !dtype_is_trainable((enum dtype)dtype))
        return fail(status, CODE_UNSUPPORTED,
                    "parameter '%s' is %s, which Stepwell cannot train; convert it to float32, "
                    "bfloat16 or float16",
                    tensor->name, dtype_name((enum dtype)dtype));
    return true;
}

static bool count_elements(const struct model *model, const Wire__Tensor *tensor,
                           uint64_t *elements, struct status *status)
{
    if (tensor->n_shape > MAX_DIMENSIONS)
        return fail(status, CODE_INVALID,
                    "tensor '%s' has %zu dimensions and the limit is %u; reshape it", tensor->name,
                    tensor->n_shape, MAX_DIMENSIONS);
    *elements = 1;
    bool overflow = false;
    for (size_t i = 0; i < tensor->n_shape; i++)
        overflow |= __builtin_mul_overflow(*elements, tensor->shape[i], elements);
    if (overflow || *elements > MAX_MODEL_ELEMENTS - model->elements)
        return fail(status, CODE_INVALID,
                    "tensor '%s' takes the model past the limit of %" PRIu64
                    " elements; check its shape, or split the model among jobs",
                    tensor->name, MAX_MODEL_ELEMENTS);
    return true;
}

/* One allocation holds the tensor, its shape and its name. */
static Wire__Tensor *copy_tensor(const Wire__Tensor *tensor, uint64_t elements)
{
    size_t name_bytes = strlen(tensor->name) + 1;
    Wire__Tensor *copy = malloc(sizeof *copy + tensor->n_shape * sizeof(uint64_t) + name_bytes);
    if (!copy)
        return NULL;
    *copy = (Wire__Tensor)WIRE__TENSOR__INIT;
    copy->dtype = tensor->dtype;
    copy->buffer = tensor->buffer;
    copy->elements = elements;
    copy->shape = (uint64_t *)(copy + 1);
    for (; copy->n_shape < tensor->n_shape; copy->n_shape++)
        copy->shape[copy->n_shape] = tensor->shape[copy->n_shape];
    copy->name = memcpy(copy->shape + copy->n_shape, tensor->name, name_bytes);
    return copy;
}

bool model_add(struct model *model, const Wire__Tensor *tensor, struct status *status)
{
    if (model->count == MAX_TENSORS)
        return fail(status, CODE_INVALID,
                    "a job may have at most %u tensors; split the model among jobs", MAX_TENSORS);
    uint64_t elements;
    if (!name_check("tensor", tensor->name, MAX_TENSOR_NAME_BYTES, status) ||
        !check_dtype(tensor, status) || !count_elements(model, tensor, &elements, status))
        return false;
    if ((model->count & (model->count - 1)) == 0) {
        Wire__Tensor **grown = reallocarray(model->tensors, 2 * model->count + 1, sizeof(void *));
        if (!grown)
            return fail_memory(status);
        model->tensors = grown;
    }
    model->tensors[model->count] = copy_tensor(tensor, elements);
    if (!model->tensors[model->count])
        return fail_memory(status);
    model->count++;
    model->elements += elements;
    model->parameters += tensor->buffer ? 0 : elements;
    return true;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

bool model_check(const struct model *model, struct status *status)
{
    if (model->count == 0)
        return fail(status, CODE_INVALID, "the model has no tensors; add them before joining");
    const char **names = calloc(model->count, sizeof *names);
    if (!names)
        return fail_memory(status);
    for (size_t i = 0; i < model->count; i++)
        names[i] = model->tensors[i]->name;
    qsort(names, model->count, sizeof *names, compare_names);
    bool ok = true;
    for (size_t i = 1; ok && i < model->count; i++)
        if (strcmp(names[i - 1], names[i]) == 0)
            ok = fail(status, CODE_INVALID, "two tensors are named '%s'; rename one", names[i]);
    free(names);
    return ok;
}

bool model_load(struct model *model, Wire__Tensor *const *tensors, size_t count,
                struct status *status)
{
    for (size_t i = 0; i < count; i++)
        if (!model_add(model, tensors[i], status))
            return false;
    return model_check(model, status);
}

void model_free(struct model *model)
{
    for (size_t i = 0; i < model->count; i++)
        free(model->tensors[i]);
    free(model->tensors);
    *model = (struct model){0};
}

static bool same_tensor(const Wire__Tensor *a, const Wire__Tensor *b)
{
    return strcmp(a->name, b->name) == 0 && a->dtype == b->dtype && a->buffer == b->buffer &&
           a->n_shape == b->n_shape &&
           memcmp(a->shape, b->shape, a->n_shape * sizeof(uint64_t)) == 0;
}

static void describe(const struct model *model, size_t index, char *text, size_t size)
{
    if (index >= model->count) {
        text_format(text, size, "missing");
        return;
    }
    const Wire__Tensor *tensor = model->tensors[index];
    text_format(text, size, "%s %s", dtype_name((enum dtype)tensor->dtype),
                tensor->buffer ? "buffer [" : "[");
    for (size_t i = 0; i < tensor->n_shape; i++)
        text_append(text, size, "%s%" PRIu64, i ? ", " : "", tensor->shape[i]);
    text_append(text, size, "] '%s'", tensor->name);
}

bool model_compare(const struct model *model, const char *name, const struct model *other,
                   const char *other_name, struct status *status)
{
    size_t index = 0;
    while (index < model->count && index < other->count &&
           same_tensor(model->tensors[index], other->tensors[index]))
        index++;
    if (index == model->count && index == other->count)
        return true;
    char ours[320];
    char theirs[320];
    describe(model, index, ours, sizeof ours);
    describe(other, index, theirs, sizeof theirs);
    return fail(status, CODE_INVALID,
                "the models differ: tensor %zu is %s on %s, but %s on %s; every trainer of a job "
                "must build the same model",
                index, ours, name, theirs, other_name);
}
