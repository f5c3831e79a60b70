/* stepwell export: writes one step's weights as a safetensors file, which loads without
 * Stepwell. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/checkpoint_list.h"
#include "client/cli/model_file.h"
#include "client/cli/safe.h"
#include "client/cli/weight_reader.h"

struct export_context {
    uint64_t id;      /* from --checkpoint; 0 for the latest */
    enum dtype dtype; /* from --dtype; DTYPE_NONE for each parameter's own */
    struct atomic_file output;
    struct cli_endpoint endpoint;
    struct checkpoint_list checkpoints;
    struct weight_reader weights;
    struct model_file file;
};

static bool parse_flags(struct export_context *context, const struct arguments *arguments,
                        struct status *status)
{
    if (!arguments->output)
        return fail(status, CODE_INVALID,
                    "there is no file to write; try `stepwell export --output model.safetensors`");
    for (enum dtype dtype = DTYPE_F32; arguments->dtype && dtype_is_trainable(dtype); dtype++)
        if (strcmp(arguments->dtype, dtype_name(dtype)) == 0)
            context->dtype = dtype;
    if (arguments->dtype && !context->dtype)
        return fail(status, CODE_INVALID,
                    "--dtype: \"%.64s\" will not do; give float32, bfloat16 or float16",
                    arguments->dtype);
    return checkpoint_parse(arguments->checkpoint, &context->id, status);
}

static bool open_weights(struct export_context *context, struct status *status)
{
    struct cli_endpoint *endpoint = &context->endpoint;
    const Wire__Checkpoint *checkpoint = NULL;
    if (endpoint->arguments->checkpoint || endpoint->service) {
        if (!checkpoint_list_pick(&context->checkpoints, endpoint, context->id, status))
            return false;
        checkpoint = context->checkpoints.checkpoints[0];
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
    progress_bar_say(&endpoint->bar, "waiting for the weights");
    return weight_reader_open(&context->weights, endpoint, checkpoint, status);
}

static bool copy_weights(struct export_context *context, struct status *status)
{
    struct model_file *file = &context->file;
    while (!span_iter_is_over(&context->weights.iter)) {
        progress_bar_say(&context->endpoint.bar, "exporting: %s of %s",
                         text_bytes(file->written_bytes).text, text_bytes(file->bytes).text);
        struct span span;
        struct message *message =
            weight_reader_next(&context->weights, &context->endpoint, &span, status);
        if (!message)
            return false;
        bool ok = model_file_write(file, span, &message->payload, status);
        message_free(message);
        if (!ok)
            return false;
    }
    return weight_reader_finish(&context->endpoint, status);
}

static void report(const struct export_context *context, const char *output)
{
    const Wire__Tensor *overflowed = context->file.overflowed;
    if (overflowed)
        fprintf(stderr,
                "stepwell: warning: values of '%s', and perhaps of later tensors, were too large "
                "for their type and became infinite; --dtype float32 keeps them\n",
                safe(overflowed->name).text);
    const struct weight_reader *weights = &context->weights;
    for (size_t i = 0; i < weights->model.count; i++)
        if (weights->model.tensors[i]->buffer && !weights->arrays[i])
            fprintf(stderr,
                    "stepwell: warning: the buffer '%s' is left out: the job has no value for it, "
                    "as is so once a buffer has changed its shape\n",
                    safe(weights->model.tensors[i]->name).text);
    printf("Exported step %" PRIu64 " of job '%s': %s in %s\n", context->weights.step,
           safe(context->weights.job).text, text_bytes(context->file.bytes).text,
           safe(output).text);
}

static bool write_file(struct export_context *context, const struct arguments *arguments,
                       struct status *status)
{
    const struct weight_reader *weights = &context->weights;
    bool ok = endpoint_open(&context->endpoint, arguments, status);
    if (ok)
        ok = open_weights(context, status);
    if (ok)
        ok = model_file_begin(&context->file, &context->output, &weights->model, weights->arrays,
                              context->dtype, weights->step, status);
    if (ok)
        ok = copy_weights(context, status);
    checkpoint_list_free(&context->checkpoints);
    endpoint_close(&context->endpoint);
    return ok;
}

static int run(const struct arguments *arguments, struct status *status)
{
    struct export_context context = {0};
    if (!parse_flags(&context, arguments, status))
        return EXIT_USAGE;
    bool ok = atomic_file_open(&context.output, arguments->output, status);
    if (ok)
        ok = write_file(&context, arguments, status);
    if (ok)
        ok = atomic_file_commit(&context.output, status);
    if (ok)
        report(&context, arguments->output);
    model_file_free(&context.file);
    weight_reader_close(&context.weights);
    atomic_file_close(&context.output);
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
