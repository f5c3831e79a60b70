#include "common/model/record.h"

#include "common/base/limits.h"
#include "common/model/data_cursor.h"
#include "common/model/map.h"
#include "common/model/optimizer_state.h"

/* This is far beyond any run, and far enough below 2^64 that counting on from it cannot wrap. */
#define MAX_STEPS (UINT64_C(1) << 53)

bool record_has_state(const Wire__Record *record, size_t tensor)
{
    return record->steps[tensor] > 0 || record->arrays.data[tensor] & ARRAYS_MOMENTS;
}

static bool check_moments(const Wire__Tensor *tensor, unsigned moments, const struct rule *rule,
                          struct status *status)
{
    if (moments == 0)
        return true;
    if (tensor->buffer)
        return fail(status, CODE_INVALID, "'%s' is a buffer, which has no moments; give it none",
                    tensor->name);
    if (!tensor_check_shape(tensor, rule, status))
        return false;
    uint32_t allowed = rule_shape_moments(rule, tensor_shape_of(tensor));
    uint32_t count = 0;
    for (; count < RULE_MAX_MOMENTS && rule->moments[count]; count++) {
        bool has = moments >> count & 1;
        if (has && !(allowed >> count & 1))
            return fail(status, CODE_INVALID, "%s keeps no '%s' for %s; leave it out", rule->name,
                        rule->moments[count], tensor_describe(tensor).text);
        if (!has && allowed >> count & 1 && rule->switches[count] == RULE_ALWAYS)
            return fail(status, CODE_INVALID, "the state of '%s' lacks '%s'; give all of it",
                        tensor->name, rule->moments[count]);
    }
    if (moments >> count != 0)
        return fail(status, CODE_INVALID, "'%s' has more moments than %s does", tensor->name,
                    rule_describe(rule));
    return true;
}

static bool check_scalars(const Wire__Record *record, size_t tensor, const char *name,
                          struct status *status)
{
    const struct rule *rule = record_rule(record, tensor);
    for (uint32_t i = 0; i < rule->scalar_count; i++) {
        if (record->n_scalars == 0 && record->arrays.data[tensor] & ARRAYS_MOMENTS)
            return fail(status, CODE_INVALID, "the state of '%s' lacks '%s'; give all of it", name,
                        rule->scalars[i].name);
        double value = (double)record_scalar(record, tensor, i);
        const char *range = rule_unmet_range(rule->scalars[i].range, value);
        if (range)
            return fail(status, CODE_INVALID, "the %s of '%s' is %g; it must be %s",
                        rule->scalars[i].name, name, value, range);
    }
    return true;
}

bool record_check_counters(const Wire__Record *record, const struct model *model,
                           struct status *status)
{
    if (!record || record->n_steps != model->count || record->arrays.len != model->count ||
        (record->n_scalars != 0 && record->n_scalars != model->count * RULE_MAX_SCALARS))
        return fail(status, CODE_INVALID,
                    "the state must give the steps and the arrays of each of %zu tensors",
                    model->count);
    if (!rules_check(record->rules, model->count, status))
        return false;
    bool in_range = record->step <= MAX_STEPS && record->skipped_steps <= MAX_STEPS;
    for (size_t i = 0; i < model->count; i++) {
        in_range &= record->steps[i] <= MAX_STEPS;
        if (!check_moments(model->tensors[i], record->arrays.data[i] >> 1U, record_rule(record, i),
                           status) ||
            !check_scalars(record, i, model->tensors[i]->name, status))
            return false;
    }
    if (!in_range)
        return fail(status, CODE_OUT_OF_RANGE, "a step count is over the limit of 2^53");
    return true;
}

static bool check_label(const char *what, const char *label, struct status *status)
{
    return !*label || name_check(what, label, MAX_JOB_NAME_BYTES, status);
}

bool progress_check(const Wire__Progress *progress, struct status *status)
{
    if (!progress)
        return true;
    if (progress->extra.len > MAX_EXTRA_BYTES)
        return fail(status, CODE_INVALID,
                    "the progress has %zu extra bytes and the limit is %u; keep larger things in "
                    "files of their own",
                    progress->extra.len, MAX_EXTRA_BYTES);
    if (progress->n_metrics > MAX_METRICS)
        return fail(status, CODE_INVALID, "there are %zu metrics and the limit is %u; give fewer",
                    progress->n_metrics, MAX_METRICS);
    for (size_t i = 0; i < progress->n_metrics; i++)
        if (!name_check("metric", progress->metrics[i]->name, MAX_JOB_NAME_BYTES, status))
            return false;
    return check_label("progress's experiment", progress->experiment, status) &&
           check_label("trial", progress->trial, status);
}

/* Checks that any tensors of the optimizer state follow the model's, and have their elements. */
static bool check_optimizer_tensors(const Wire__Record *record, struct status *status)
{
    size_t model_count = record_model_count(record);
    for (size_t i = 0; i < record->n_tensors; i++) {
        const Wire__Tensor *tensor = record->tensors[i];
        if (!tensor->optimizer)
            continue;
        if (i < model_count || model_count == 0 || record->arrays.data[i] != ARRAYS_WEIGHTS)
            return fail(status, CODE_INVALID,
                        "'%s' is optimizer state; list it after the model's tensors, and give its "
                        "elements",
                        tensor->name);
    }
    return true;
}

/* Loads a record's tensors into `model`, which the caller frees, and checks the fields that depend
 * on them. */
static bool check_against_model(const Wire__Record *record, struct model *model,
                                struct status *status)
{
    if (!model_load(model, record->tensors, record->n_tensors, status))
        return false;
    if (record->map && !map_check(record->map, model, status))
        return false;
    if (!record_check_counters(record, model, status))
        return false;
    return check_optimizer_tensors(record, status);
}

bool record_check(Wire__Record *record, struct status *status)
{
    if (!record)
        return fail(status, CODE_INVALID, "the state has no record");
    if (!name_check("job", record->job, MAX_JOB_NAME_BYTES, status))
        return false;

    struct model model = {0};
    bool ok = check_against_model(record, &model, status);
    if (ok)
        ok = progress_check(record->progress, status);
    for (size_t i = 0; ok && i < model.count; i++)
        record->tensors[i]->elements = model.tensors[i]->elements;
    model_free(&model);
    if (!ok)
        return false;

    if (record->lineage && record->lineage->n_ancestors > MAX_ANCESTORS)
        return fail(status, CODE_INVALID, "the state has too many ancestors");
    if (record->last && record->last->n_ranks > MAX_TRAINERS)
        return fail(status, CODE_INVALID, "the last step has too many members");
    return data_cursor_check(record->cursor, status);
}

struct model record_model(const Wire__Record *record)
{
    return (struct model){.tensors = record->tensors, .count = record_model_count(record)};
}

const struct rule *record_first_rule(const Wire__Record *record)
{
    struct model model = record_model(record);
    return rules_in_use(&model, record->rules.data).rules[0];
}
