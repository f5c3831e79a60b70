/* stepwell checkpoint verify: reads every byte of checkpoints, and names what is damaged. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/checkpoint_list.h"
#include "client/cli/safe.h"

struct verify_counts {
    size_t read;
    size_t damaged;
};

static void report(const Wire__Checkpoint *checkpoint, struct verify_counts *counts)
{
    printf("Checkpoint %" PRIu64 " of job '%s' ", checkpoint->id, safe(checkpoint->job).text);
    if (checkpoint->damage[0])
        printf("is damaged: %s\n", safe(checkpoint->damage).text);
    else
        printf("is whole: step %" PRIu64 ", %s.%s%s\n", checkpoint->step,
               text_bytes(checkpoint->bytes).text,
               checkpoint->nonfinite ? " Its state is NOT FINITE." : "",
               checkpoint->skipping ? " It was saved after a skipped step." : "");
    fflush(stdout);
    counts->read++;
    counts->damaged += checkpoint->damage[0] != '\0';
}

static bool verify_one(struct cli_endpoint *endpoint, const Wire__Checkpoint *checkpoint,
                       struct verify_counts *counts, struct status *status)
{
    struct checkpoint_list verified = {0};
    struct status failure;
    bool ok = checkpoint_list_verify(&verified, endpoint, checkpoint, &failure);
    /* Retention may have removed the checkpoint since it was listed. */
    if (!ok && failure.code == CODE_NOT_FOUND)
        ok = true;
    if (!ok)
        *status = failure;
    progress_bar_clear(&endpoint->bar);
    for (size_t i = 0; i < verified.count; i++)
        report(verified.checkpoints[i], counts);
    checkpoint_list_free(&verified);
    return ok;
}

/* Makes a call for each checkpoint, so that the progress bar can say which one is being read. */
static bool verify_all(struct cli_endpoint *endpoint, const struct checkpoint_list *checkpoints,
                       struct status *status)
{
    struct verify_counts counts = {0};
    for (size_t i = 0; i < checkpoints->count; i++) {
        const Wire__Checkpoint *checkpoint = checkpoints->checkpoints[i];
        progress_bar_say(&endpoint->bar,
                         "verifying %zu of %zu: checkpoint %" PRIu64 " of job '%s', %s", i + 1,
                         checkpoints->count, checkpoint->id, checkpoint->job,
                         text_bytes(checkpoint->bytes).text);
        if (!verify_one(endpoint, checkpoint, &counts, status))
            return false;
    }
    if (counts.read == 0)
        return fail(status, CODE_NOT_FOUND,
                    "there is no checkpoint to verify; check the storage and the job's name");
    if (counts.damaged > 0)
        return fail(status, CODE_DATA_LOSS, "found damage in %zu of the %zu that were read",
                    counts.damaged, counts.read);
    return true;
}

static int run(const struct arguments *arguments, struct status *status)
{
    uint64_t id;
    if (!checkpoint_parse(arguments->checkpoint, &id, status))
        return EXIT_USAGE;
    struct cli_endpoint endpoint;
    struct checkpoint_list checkpoints = {0};
    bool ok = endpoint_open(&endpoint, arguments, status);
    if (ok && arguments->checkpoint)
        ok = checkpoint_list_pick(&checkpoints, &endpoint, id, status);
    else if (ok)
        ok = checkpoint_list_fetch(&checkpoints, &endpoint, arguments->job, 0, status);
    if (ok)
        ok = verify_all(&endpoint, &checkpoints, status);
    checkpoint_list_free(&checkpoints);
    endpoint_close(&endpoint);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static const struct flag FLAGS[] = {
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME", .help = "Verify this job's alone."},
    CHECKPOINT_FLAG("Verify this one alone."),
    STORAGE_FLAG,
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_VERIFY = {
    .name = "verify",
    .brief = "Check every byte of checkpoints against their checksums",
    .usage.program = "stepwell checkpoint verify",
    .usage.summary = "Reads checkpoints whole and names each damaged file. It exits with 1 if any "
                     "is damaged, or if there is none.",
    .usage.flags = FLAGS,
    .run = run,
};
