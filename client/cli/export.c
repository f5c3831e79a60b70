/* stepwell export: one step's weights as a safetensors file that needs no Stepwell to load. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/checkpoint_list.h"
#include "client/cli/model_file.h"
#include "client/cli/safe.h"
#include "client/cli/weights.h"

struct task {
    uint64_t id;
    enum dtype dtype;
    struct atomic_file output;
    struct source source;
    struct checkpoint_list checkpoints;
    struct weights weights;
    struct model_file file;
};

static bool parse_flags(struct task *task, const struct arguments *arguments, struct status *status)
{
    if (!arguments->output)
        return fail(status, CODE_INVALID,
                    "there is no file to write; try `stepwell export --output model.safetensors`");
    for (enum dtype dtype = DTYPE_F32; arguments->dtype && dtype_is_trainable(dtype); dtype++)
        if (strcmp(arguments->dtype, dtype_name(dtype)) == 0)
            task->dtype = dtype;
    if (arguments->dtype && !task->dtype)
        return fail(status, CODE_INVALID,
                    "--dtype: \"%.64s\" will not do; give float32, bfloat16 or float16",
                    arguments->dtype);
    return checkpoint_parse(arguments->checkpoint, &task->id, status);
}

static bool open_weights(struct task *task, struct status *status)
{
    struct source *source = &task->source;
    const Wire__Checkpoint *checkpoint = NULL;
    if (source->arguments->checkpoint || source->service) {
        if (!checkpoint_list_pick(&task->checkpoints, source, task->id, status))
            return false;
        checkpoint = task->checkpoints.checkpoints[0];
        if (checkpoint->damage[0])
            return fail(status, CODE_DATA_LOSS,
                        "checkpoint %" PRIu64
                        " is damaged, so choose another with --checkpoint: %s",
                        checkpoint->id, checkpoint->damage);
        if (checkpoint->nonfinite)
            fprintf(stderr,
                    "stepwell: warning: checkpoint %" PRIu64 " holds values that are not finite\n",
                    checkpoint->id);
    }
    progress_bar_say(&source->bar, "waiting for the weights");
    return weights_open(&task->weights, source, checkpoint, status);
}

static bool copy_weights(struct task *task, struct status *status)
{
    struct model_file *file = &task->file;
    while (!span_iter_is_over(&task->weights.iter)) {
        progress_bar_say(&task->source.bar, "exporting: %s of %s",
                         text_bytes(file->written_bytes).text, text_bytes(file->bytes).text);
        struct span span;
        struct message *message = weights_read(&task->weights, &task->source, &span, status);
        bool ok = message && model_file_write(file, span, &message->payload, status);
        message_free(message);
        if (!ok)
            return false;
    }
    return weights_confirm(&task->source, status);
}

static void report(const struct task *task, const char *output)
{
    const Wire__Tensor *overflowed = task->file.overflowed;
    if (overflowed)
        fprintf(stderr,
                "stepwell: warning: values of '%s', and perhaps of later tensors, were too large "
                "for their type and became infinite; --dtype float32 keeps them\n",
                safe(overflowed->name).text);
    const struct weights *weights = &task->weights;
    for (size_t i = 0; i < weights->model.count; i++)
        if (weights->model.tensors[i]->buffer && !weights->arrays[i])
            fprintf(stderr,
                    "stepwell: warning: the buffer '%s' is left out: the job has no value for it, "
                    "as is so once a buffer has changed its shape\n",
                    safe(weights->model.tensors[i]->name).text);
    printf("Exported step %" PRIu64 " of job '%s': %s in %s\n", task->weights.step,
           safe(task->weights.job).text, text_bytes(task->file.bytes).text, safe(output).text);
}

static bool write_file(struct task *task, const struct arguments *arguments, struct status *status)
{
    bool ok = source_open(&task->source, arguments, status) && open_weights(task, status) &&
              model_file_begin(&task->file, &task->output, &task->weights.model,
                               task->weights.arrays, task->dtype, task->weights.step, status) &&
              copy_weights(task, status);
    checkpoint_list_free(&task->checkpoints);
    source_close(&task->source);
    return ok;
}

static int run(const struct arguments *arguments, struct status *status)
{
    struct task task = {0};
    if (!parse_flags(&task, arguments, status))
        return EXIT_USAGE;
    bool ok = atomic_file_open(&task.output, arguments->output, status) &&
              write_file(&task, arguments, status) && atomic_file_commit(&task.output, status);
    if (ok)
        report(&task, arguments->output);
    model_file_free(&task.file);
    weights_close(&task.weights);
    atomic_file_close(&task.output);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static const struct flag FLAGS[] = {
    {"output", FLAG_TEXT, ARGUMENT(output), "FILE", .no_variable = true,
     .help = "The file to write. An older one is replaced only once the new one is whole."},
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME",
     .help = "The job to export. It may be left out if there is only one."},
    CHECKPOINT_FLAG("Export this checkpoint, not the live job. With --checkpoint-storage the "
                    "default is latest."),
    {"dtype", FLAG_TEXT, ARGUMENT(dtype), "float32|bfloat16|float16", .no_variable = true,
     .help = "The parameters' type. The default is each one's own. Buffers always keep theirs."},
    STORAGE_FLAG,
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_EXPORT = {
    .name = "export",
    .brief = "Write a job's weights as one safetensors file",
    .usage.program = "stepwell export",
    .usage.summary = "Writes one step's parameters and buffers as a safetensors file, under the "
                     "model's own names. A tied tensor is written under each of its names. "
                     "Training goes on meanwhile.",
    .usage.flags = FLAGS,
    .run = run,
};
