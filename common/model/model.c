#include "common/model/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/limits.h"
#include "common/base/text.h"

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
    if (tensor->optimizer && !tensor->buffer)
        return fail(status, CODE_INVALID, "tensor '%s' is marked `optimizer`; mark it `buffer` too",
                    tensor->name);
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

static bool check_names(const Wire__Tensor *tensor, struct status *status)
{
    if (!name_check("tensor", tensor->name, MAX_TENSOR_NAME_BYTES, status))
        return false;
    if (tensor->n_aliases > MAX_ALIASES)
        return fail(status, CODE_INVALID, "tensor '%s' has %zu other names and the limit is %u",
                    tensor->name, tensor->n_aliases, MAX_ALIASES);
    for (size_t i = 0; i < tensor->n_aliases; i++)
        if (!name_check("tied tensor", tensor->aliases[i], MAX_TENSOR_NAME_BYTES, status))
            return false;
    return true;
}

/* Copies a tensor, its shape and its names into one allocation. */
static Wire__Tensor *copy_tensor(const Wire__Tensor *tensor, uint64_t elements)
{
    size_t bytes = sizeof *tensor + tensor->n_shape * sizeof(uint64_t) + strlen(tensor->name) + 1;
    for (size_t i = 0; i < tensor->n_aliases; i++)
        bytes += sizeof(char *) + strlen(tensor->aliases[i]) + 1;
    Wire__Tensor *copy = malloc(bytes);
    if (!copy)
        return NULL;
    *copy = (Wire__Tensor)WIRE__TENSOR__INIT;
    copy->dtype = tensor->dtype;
    copy->buffer = tensor->buffer;
    copy->optimizer = tensor->optimizer;
    copy->elements = elements;
    copy->shape = (uint64_t *)(copy + 1);
    copy->n_shape = tensor->n_shape;
    for (size_t i = 0; i < tensor->n_shape; i++)
        copy->shape[i] = tensor->shape[i];
    copy->aliases = (const char **)(copy->shape + tensor->n_shape);
    copy->n_aliases = tensor->n_aliases;

    char *text = (char *)(copy->aliases + tensor->n_aliases);
    copy->name = text;
    text = stpcpy(text, tensor->name) + 1;
    for (size_t i = 0; i < tensor->n_aliases; i++) {
        copy->aliases[i] = text;
        text = stpcpy(text, tensor->aliases[i]) + 1;
    }
    return copy;
}

bool model_check_next(const struct model *model, const Wire__Tensor *tensor, uint64_t *elements,
                      struct status *status)
{
    if (model->count == MAX_TENSORS)
        return fail(status, CODE_INVALID,
                    "a job may have at most %u tensors; split the model among jobs", MAX_TENSORS);
    if (!check_names(tensor, status) || !check_dtype(tensor, status))
        return false;
    return count_elements(model, tensor, elements, status);
}

bool model_add(struct model *model, const Wire__Tensor *tensor, struct status *status)
{
    uint64_t elements;
    if (!model_check_next(model, tensor, &elements, status))
        return false;
    /* The list grows whenever its length is 0 or a power of two. */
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

/* Skips any "module." components at the start of a name. */
static const char *skip_wrappers(const char *name)
{
    static const char wrapper[] = "module.";
    while (strncmp(name, wrapper, sizeof wrapper - 1) == 0)
        name += sizeof wrapper - 1;
    return name;
}

/* As strcmp(), but ignores the "module." components that DistributedDataParallel puts in names. A
 * stored job may have them while its reader has no such wrapper, or the other way round. */
static int compare_unwrapped(const char *a, const char *b)
{
    for (bool at_component = true;; at_component = *a == '.', a++, b++) {
        if (at_component) {
            a = skip_wrappers(a);
            b = skip_wrappers(b);
        }
        if (*a != *b || !*a)
            return (unsigned char)*a - (unsigned char)*b;
    }
}

static int compare_names_unwrapped(const void *a, const void *b)
{
    return compare_unwrapped(((const struct name *)a)->text, ((const struct name *)b)->text);
}

static int compare_names_exactly(const void *a, const void *b)
{
    return strcmp(((const struct name *)a)->text, ((const struct name *)b)->text);
}

static int compare_names(const void *a, const void *b)
{
    int order = compare_names_unwrapped(a, b);
    return order ? order : compare_names_exactly(a, b);
}

static bool sort_names(struct names *names, const struct model *model,
                       int (*compare)(const void *, const void *), struct status *status)
{
    size_t count = model->count;
    for (size_t i = 0; i < model->count; i++)
        count += model->tensors[i]->n_aliases;
    *names = (struct names){calloc(count + 1, sizeof(struct name)), 0};
    if (!names->sorted)
        return fail_memory(status);
    for (uint32_t i = 0; i < model->count; i++) {
        const Wire__Tensor *tensor = model->tensors[i];
        names->sorted[names->count++] = (struct name){tensor->name, i};
        for (size_t k = 0; k < tensor->n_aliases; k++)
            names->sorted[names->count++] = (struct name){tensor->aliases[k], i};
    }
    qsort(names->sorted, count, sizeof(struct name), compare);
    return true;
}

bool names_make(struct names *names, const struct model *model, struct status *status)
{
    return sort_names(names, model, compare_names, status);
}

const struct name *names_find(const struct names *names, const char *text)
{
    const struct name key = {.text = text};
    const struct name *found =
        bsearch(&key, names->sorted, names->count, sizeof key, compare_names);
    if (found)
        return found;
    found = bsearch(&key, names->sorted, names->count, sizeof key, compare_names_unwrapped);
    if (!found)
        return NULL;
    /* With two candidates, such as a model's tensor and its AveragedModel's, neither is right. */
    const struct name *first = found == names->sorted ? found : found - 1;
    const struct name *end = names->sorted + names->count;
    for (const struct name *other = first; other <= found + 1 && other < end; other++)
        if (other->tensor != found->tensor && compare_names_unwrapped(other, &key) == 0)
            return NULL;
    return found;
}

bool model_check(const struct model *model, struct status *status)
{
    if (model->count == 0)
        return fail(status, CODE_INVALID, "the model has no tensors; add them first");
    struct names names;
    bool ok = sort_names(&names, model, compare_names_exactly, status);
    for (size_t i = 1; ok && i < names.count; i++)
        if (compare_names_exactly(&names.sorted[i - 1], &names.sorted[i]) == 0)
            ok = fail(status, CODE_INVALID, "two tensors are named '%s'; rename one",
                      names.sorted[i].text);
    free(names.sorted);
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

bool tensor_same_shape(const Wire__Tensor *a, const Wire__Tensor *b)
{
    return a->n_shape == b->n_shape &&
           (a->n_shape == 0 || memcmp(a->shape, b->shape, a->n_shape * sizeof(uint64_t)) == 0);
}

static bool same_tensor(const Wire__Tensor *a, const Wire__Tensor *b)
{
    return compare_unwrapped(a->name, b->name) == 0 && a->dtype == b->dtype &&
           a->buffer == b->buffer && tensor_same_shape(a, b);
}

struct description tensor_describe(const Wire__Tensor *tensor)
{
    struct description out;
    text_format(out.text, sizeof out.text, "%s %s", dtype_name((enum dtype)tensor->dtype),
                tensor->buffer ? "buffer [" : "[");
    for (size_t i = 0; i < tensor->n_shape; i++)
        text_append(out.text, sizeof out.text, "%s%" PRIu64, i ? ", " : "", tensor->shape[i]);
    text_append(out.text, sizeof out.text, "] '%s'", tensor->name);
    return out;
}

static struct description describe(const struct model *model, size_t index)
{
    return index < model->count ? tensor_describe(model->tensors[index])
                                : (struct description){"missing"};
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
    return fail(status, CODE_INVALID,
                "the models differ: tensor %zu is %s on %s, but %s on %s; every trainer of a job "
                "must build the same model, and ignore the same tensors",
                index, describe(model, index).text, name, describe(other, index).text, other_name);
}
