/* stepwell checkpoint list: shows a storage's checkpoints, as a table or as JSON. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/checkpoint_list.h"
#include "client/cli/json.h"
#include "client/cli/safe.h"

static void print_notes(const Wire__Checkpoint *checkpoint)
{
    const Wire__Progress *progress = checkpoint->progress;
    if (checkpoint->retired)
        printf("  retired");
    if (checkpoint->latest)
        printf("  latest");
    else if (checkpoint->ends_branch && checkpoint->version > 1)
        printf("  end of a branch");
    if (checkpoint->nonfinite)
        printf("  NOT FINITE");
    if (checkpoint->skipping)
        printf("  after a skipped step");
    if (progress && progress->batches > 0)
        printf("  batches=%" PRIu64, progress->batches);
    for (size_t i = 0; progress && i < progress->n_metrics; i++)
        printf("  %s=%g", safe(progress->metrics[i]->name).text, progress->metrics[i]->value);
}

static void print_row(const Wire__Checkpoint *checkpoint)
{
    printf("%6" PRIu64, checkpoint->id);
    if (checkpoint->damage[0]) {
        printf("  damaged: %s\n", safe(checkpoint->damage).text);
        return;
    }
    char parent[24] = "-";
    if (checkpoint->parent)
        text_format(parent, sizeof parent, "%" PRIu64, checkpoint->parent);
    printf("  %10" PRIu64 "  %10s  %-24s  %-16s  %6s  %s", checkpoint->step,
           text_bytes(checkpoint->bytes).text, safe(checkpoint->time).text,
           safe(checkpoint->history).text, parent,
           checkpoint->version == 1 ? "(version 1)" : safe(checkpoint->writer).text);
    print_notes(checkpoint);
    putchar('\n');
}

static void print_table(const struct checkpoint_list *checkpoints)
{
    if (checkpoints->count == 0)
        puts("No checkpoints.");
    for (size_t i = 0; i < checkpoints->count; i++) {
        const char *job = checkpoints->checkpoints[i]->job;
        if (i == 0 || strcmp(job, checkpoints->checkpoints[i - 1]->job) != 0)
            printf("%sJob '%s'\n%6s  %10s  %10s  %-24s  %-16s  %6s  %s\n", i ? "\n" : "",
                   safe(job).text, "id", "step", "size", "saved", "history", "parent", "writer");
        print_row(checkpoints->checkpoints[i]);
    }
}

static int run(const struct arguments *arguments, struct status *status)
{
    struct cli_endpoint endpoint;
    struct checkpoint_list checkpoints = {0};
    bool ok = endpoint_open(&endpoint, arguments, status);
    if (ok)
        ok = checkpoint_list_fetch(&checkpoints, &endpoint, arguments->job, 0, status);
    progress_bar_clear(&endpoint.bar);
    if (ok && arguments->json)
        ok = json_print_list((const ProtobufCMessage *const *)checkpoints.checkpoints,
                             checkpoints.count, stdout, status);
    else if (ok)
        print_table(&checkpoints);
    checkpoint_list_free(&checkpoints);
    endpoint_close(&endpoint);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static const struct flag FLAGS[] = {
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME", .help = "List this job's alone."},
    {"json", FLAG_SWITCH, ARGUMENT(json), .no_variable = true,
     .help = "Print an array of stepwell.v1.Checkpoint as JSON, with every field present."},
    STORAGE_FLAG,
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_LIST = {
    .name = "list",
    .brief = "Show the checkpoints that there are",
    .usage.program = "stepwell checkpoint list",
    .usage.summary =
        "Lists checkpoints by job, oldest first, each with its history, its parent and the process "
        "that wrote it. The latest is the one that a resume takes. It reads only their manifests.",
    .usage.flags = FLAGS,
    .run = run,
};
