#include "train.h"

#include <inttypes.h>
#include <stdio.h>

#include <stepwell.h>

#include "mlp.h"

#define PEAK_LEARNING_RATE 0.01
#define MAX_GRADIENT_NORM 1.0

enum {
    TENSORS = 2 * MLP_LAYERS,
    BATCH_POINTS = 32, /* on each rank */
    TEST_POINTS = 1000,
    REPORT_EVERY = 50,
};

/* Each function below returns false at the first call that fails; `status` then says why. */
struct run {
    stepwell_trainer *trainer;
    stepwell_status status;
    stepwell_report report;
    struct mlp mlp;
    size_t tensors;
    void *weights[TENSORS];
    const void *gradients[TENSORS];
    stepwell_arrays arrays; /* points at the two lists above */
};

static bool add_tensor(struct run *run, const char *name, const uint64_t *shape, size_t dimensions,
                       float *weights, const float *gradient)
{
    stepwell_tensor tensor = {
        .size = sizeof tensor,
        .name = name,
        .shape = shape,
        .dimensions = dimensions,
    };
    run->weights[run->tensors] = weights;
    run->gradients[run->tensors++] = gradient;
    return stepwell_add_tensor(run->trainer, &tensor, &run->status) == STEPWELL_OK;
}

static bool add_layer(struct run *run, int index)
{
    struct layer *layer = &run->mlp.layers[index];
    uint64_t shape[] = {(uint64_t)layer->outputs, (uint64_t)layer->inputs};
    char weight[32];
    char bias[32];
    snprintf(weight, sizeof weight, "layers.%d.weight", index);
    snprintf(bias, sizeof bias, "layers.%d.bias", index);
    if (!add_tensor(run, weight, shape, 2, layer->weight, layer->weight_gradient))
        return false;
    return add_tensor(run, bias, shape, 1, layer->bias, layer->bias_gradient);
}

/* Opens the trainer and joins its job. Afterwards every rank holds the same weights: rank 0's or,
 * if the job is resumed, the job's. */
static bool join(struct run *run, const struct train_settings *settings)
{
    run->report.size = sizeof run->report;
    stepwell_options options = {
        .size = sizeof options,
        .rule = "adamw",
        .transport = settings->transport,
        .rank = settings->rank,
        .world_size = settings->world_size,
        .report = &run->report,
    };
    if (stepwell_open(&options, &run->trainer, &run->status) != STEPWELL_OK)
        return false;
    for (int i = 0; i < MLP_LAYERS; i++)
        if (!add_layer(run, i))
            return false;
    run->arrays = (stepwell_arrays){
        .size = sizeof run->arrays, .weights = run->weights, .gradients = run->gradients};
    return stepwell_join(run->trainer, &run->arrays, &run->status) == STEPWELL_OK;
}

/* Sends the gradients and gets the new weights. The clip is of the mean gradient over all ranks. */
static bool step(struct run *run, double learning_rate)
{
    stepwell_trainer *trainer = run->trainer;
    stepwell_status *status = &run->status;
    if (stepwell_set_option(trainer, 0, "lr", learning_rate, status) != STEPWELL_OK)
        return false;
    if (stepwell_clip_grad_norm(trainer, &run->arrays, MAX_GRADIENT_NORM, 2, status) != STEPWELL_OK)
        return false;
    return stepwell_step(trainer, &run->arrays, status) == STEPWELL_OK;
}

/* The loop follows the job's step count, so that a resumed job goes on where it was. */
static bool fit(struct run *run, uint32_t steps)
{
    const stepwell_report *report = &run->report;
    while (report->step_count < steps) {
        uint64_t random = (report->step_count * report->world_size + report->rank + 1) << 20;
        struct score score = mlp_backward(&run->mlp, BATCH_POINTS, &random);
        if (!step(run, PEAK_LEARNING_RATE * (1 - (double)report->step_count / steps)))
            return false;
        bool due = report->step_count == 1 || report->step_count % REPORT_EVERY == 0;
        if (due && report->rank == 0)
            printf("step %4" PRIu64 "  loss %.4f  accuracy %5.1f%%  gradient norm %.3f\n",
                   report->step_count, score.loss, 100 * score.accuracy, report->norm);
    }
    return true;
}

bool train(const struct train_settings *settings)
{
    static struct run run;
    uint64_t random = 1;
    mlp_initialise(&run.mlp, &random);
    bool trained = join(&run, settings);
    if (trained)
        trained = fit(&run, settings->steps);
    if (trained)
        trained = stepwell_finish(run.trainer, &run.status) == STEPWELL_OK;
    else
        stepwell_close(run.trainer);
    if (!trained) {
        fprintf(stderr, "error: %s\n", run.status.message);
        return false;
    }
    struct score score = mlp_evaluate(&run.mlp, TEST_POINTS, &random);
    printf("rank %" PRIu32 ": test loss %.4f, accuracy %.1f%%, checksum %016" PRIx64 "\n",
           run.report.rank, score.loss, 100 * score.accuracy, mlp_checksum(&run.mlp));
    return true;
}
