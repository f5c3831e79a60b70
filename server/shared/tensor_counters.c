#include "server/shared/tensor_counters.h"

#include <stdlib.h>

#include "common/model/record.h"
#include "common/model/span_iter.h"

bool tensor_counters_init(struct tensor_counters *counters, const struct model *model,
                          struct status *status)
{
    counters->steps = calloc(model->count, sizeof *counters->steps);
    counters->arrays = calloc(model->count, 1);
    counters->scalars = calloc(model->count, sizeof *counters->scalars);
    if (!counters->steps || !counters->arrays || !counters->scalars)
        return fail_memory(status);
    tensor_counters_clear(counters, model);
    return true;
}

void tensor_counters_clear(struct tensor_counters *counters, const struct model *model)
{
    for (size_t i = 0; i < model->count; i++) {
        counters->steps[i] = 0;
        counters->scalars[i] = 0;
        /* A tensor with no elements has nothing to assign, so it counts as having its weights. */
        counters->arrays[i] = model->tensors[i]->elements == 0 ? ARRAYS_WEIGHTS : 0;
    }
}

void tensor_counters_free(struct tensor_counters *counters)
{
    free(counters->steps);
    free(counters->arrays);
    free(counters->scalars);
}

void tensor_counters_load(struct tensor_counters *counters, const Wire__Record *record)
{
    for (size_t i = 0; i < record->n_steps; i++) {
        counters->steps[i] = record->steps[i];
        counters->scalars[i] = record_scalar(record, i);
        counters->arrays[i] = record->arrays.data[i] | (counters->arrays[i] & ARRAYS_WEIGHTS);
    }
}
