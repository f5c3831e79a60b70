/* torch.optim.Adafactor, which keeps a matrix's variance as the product of a row and a column. */
#include "kernels/rules/adafactor.h"

#include "kernels/power.h"
#include "kernels/stages.h"

enum adafactor_option {
    ADAFACTOR_LR,
    ADAFACTOR_BETA2_DECAY,
    ADAFACTOR_EPS1,
    ADAFACTOR_EPS2,
    ADAFACTOR_D,
    ADAFACTOR_WEIGHT_DECAY,
    ADAFACTOR_MAXIMIZE,
    ADAFACTOR_OPTIONS,
};

enum adafactor_moment {
    ADAFACTOR_ROW_VAR,
    ADAFACTOR_COL_VAR,
    ADAFACTOR_VARIANCE,
};

enum {
    /* The stages take about as long as this many AdamW updates. */
    ADAFACTOR_WORK_PER_ELEMENT = 2,
};

/* Returns the number of matrices in a tensor of two or more dimensions. */
static uint64_t matrices_in(struct tensor_shape shape)
{
    return tensor_shape_elements((struct tensor_shape){shape.sizes, shape.dimensions - 2});
}

/* Lists the stages that update both factors, and divide the gradient by the root of their
 * product. */
static void divide_by_factors(struct stages *stages, struct adafactor_step *step)
{
    const struct tensor_update *update = stages->update;
    uint64_t matrices = matrices_in(update->shape);
    uint64_t height = update->shape.sizes[update->shape.dimensions - 2];
    uint64_t width = update->shape.sizes[update->shape.dimensions - 1];

    struct adafactor_factor by_row = {
        .means = update->moments[ADAFACTOR_ROW_VAR],
        .squares = stages_sum(stages, REDUCE_SQUARES, step->direction, matrices * height, width, 1),
        .terms = (double)width,
        .one_minus_beta2 = step->one_minus_beta2,
    };
    stages_elementwise(stages, ADAFACTOR_AVERAGE, &by_row, 1, matrices * height);
    struct adafactor_factor by_column = {
        .means = update->moments[ADAFACTOR_COL_VAR],
        .squares = stages_sum(stages, REDUCE_SQUARES, step->direction, matrices, height, width),
        .terms = (double)height,
        .one_minus_beta2 = step->one_minus_beta2,
    };
    stages_elementwise(stages, ADAFACTOR_AVERAGE, &by_column, 1, matrices * width);

    step->rows = height;
    step->columns = width;
    step->row_means = by_row.means;
    step->column_means = by_column.means;
    step->row_totals = stages_sum(stages, REDUCE_FLOATS, by_row.means, matrices, height, 1);
    step->row_shares = stages_take(stages, matrices * height, sizeof *step->row_shares);
    stages_elementwise(stages, ADAFACTOR_ROW_SHARE, step, matrices, height);
    stages_elementwise(stages, ADAFACTOR_FACTORED, step, matrices * height, width);
}

static void list_stages(struct stages *stages)
{
    const struct tensor_update *update = stages->update;
    const double *options = update->options;
    uint64_t count = tensor_shape_elements(update->shape);
    double number = (double)update->past.steps + 1;
    double relative_step = fmin(options[ADAFACTOR_LR], 1 / sqrt(number));
    /* The floors are at least FLT_MIN, since a smaller variance counts as 0. */
    double eps1 = fmax(options[ADAFACTOR_EPS1], (double)FLT_MIN);
    struct adafactor_step step = {
        .weights = update->weights,
        .direction = update->workspace,
        .variance = update->moments[ADAFACTOR_VARIANCE],
        .count = (double)count,
        .eps1 = eps1,
        .eps2 = options[ADAFACTOR_EPS2],
        .threshold = options[ADAFACTOR_D],
        .relative_step = options[ADAFACTOR_MAXIMIZE] != 0 ? -relative_step : relative_step,
        .least_variance = (float)fmax(eps1 * eps1, (double)FLT_MIN),
        .one_minus_beta2 = f64_narrow(real_power(number, options[ADAFACTOR_BETA2_DECAY])),
        .decay = (float)(1 - options[ADAFACTOR_LR] * options[ADAFACTOR_WEIGHT_DECAY]),
    };
    step.step_size = stages_take(stages, 1, sizeof *step.step_size);

    if (update->shape.dimensions >= 2)
        divide_by_factors(stages, &step);
    else
        stages_elementwise(stages, ADAFACTOR_UNFACTORED, &step, 1, count);
    step.direction_squares = stages_sum(stages, REDUCE_SQUARES, step.direction, 1, count, 1);
    step.weight_squares = stages_sum(stages, REDUCE_SQUARES, step.weights, 1, count, 1);
    stages_elementwise(stages, ADAFACTOR_FIND_SIZE, &step, 1, 1);
    stages_elementwise(stages, ADAFACTOR_APPLY, &step, 1, count);
}

static uint32_t shape_moments(struct tensor_shape shape)
{
    if (shape.dimensions < 2)
        return 1U << ADAFACTOR_VARIANCE;
    return 1U << ADAFACTOR_ROW_VAR | 1U << ADAFACTOR_COL_VAR;
}

static uint64_t moment_elements(uint32_t moment, struct tensor_shape shape)
{
    if (moment == ADAFACTOR_VARIANCE)
        return tensor_shape_elements(shape);
    size_t kept = shape.dimensions - (moment == ADAFACTOR_ROW_VAR ? 2 : 1);
    return matrices_in(shape) * shape.sizes[kept];
}

static uint64_t work(struct tensor_shape shape)
{
    return ADAFACTOR_WORK_PER_ELEMENT * tensor_shape_elements(shape);
}

static const struct rule_option adafactor_options[ADAFACTOR_OPTIONS] = {
    [ADAFACTOR_LR] = {"lr", 1e-2, RULE_NOT_NEGATIVE},
    [ADAFACTOR_BETA2_DECAY] = {"beta2_decay", -0.8, RULE_NOT_POSITIVE},
    [ADAFACTOR_EPS1] = {"eps1", (double)FLT_EPSILON, RULE_NOT_NEGATIVE},
    [ADAFACTOR_EPS2] = {"eps2", 1e-3, RULE_NOT_NEGATIVE},
    [ADAFACTOR_D] = {"d", 1, RULE_AT_LEAST_ONE},
    [ADAFACTOR_WEIGHT_DECAY] = {"weight_decay", 0, RULE_NOT_NEGATIVE},
    [ADAFACTOR_MAXIMIZE] = {"maximize", 0, RULE_FLAG},
};

static const struct whole_rule adafactor_whole = {
    .shape_moments = shape_moments,
    .moment_elements = moment_elements,
    .work = work,
    .list_stages = list_stages,
};

const struct rule adafactor_rule = {
    .name = "adafactor",
    .option_count = ADAFACTOR_OPTIONS,
    .options = adafactor_options,
    .moments = {"row_var", "col_var", "variance"},
    .whole = &adafactor_whole,
};
