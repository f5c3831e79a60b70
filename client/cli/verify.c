/* stepwell checkpoint verify: reads every byte of checkpoints, and names what is damaged. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/checkpoint_list.h"
#include "client/cli/safe.h"

struct tally {
    size_t read;
    size_t damaged;
};

static void report(const Wire__Checkpoint *checkpoint, struct tally *tally)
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
    tally->read++;
    tally->damaged += checkpoint->damage[0] != '\0';
}

static bool verify_one(struct source *source, const Wire__Checkpoint *checkpoint,
                       struct tally *tally, struct status *status)
{
    struct checkpoint_list verdicts = {0};
    struct status failure;
    /* Retention may have removed it since it was listed. */
    bool ok = checkpoint_list_verify(&verdicts, source, checkpoint, &failure) ||
              failure.code == CODE_NOT_FOUND;
    if (!ok)
        *status = failure;
    progress_bar_clear(&source->bar);
    for (size_t i = 0; i < verdicts.count; i++)
        report(verdicts.checkpoints[i], tally);
    checkpoint_list_free(&verdicts);
    return ok;
}

/* One call for each, so that the meter can say which it is. */
static bool verify_all(struct source *source, const struct checkpoint_list *checkpoints,
                       struct status *status)
{
    struct tally tally = {0};
    for (size_t i = 0; i < checkpoints->count; i++) {
        const Wire__Checkpoint *checkpoint = checkpoints->checkpoints[i];
        progress_bar_say(&source->bar,
                         "verifying %zu of %zu: checkpoint %" PRIu64 " of job '%s', %s", i + 1,
                         checkpoints->count, checkpoint->id, checkpoint->job,
                         text_bytes(checkpoint->bytes).text);
        if (!verify_one(source, checkpoint, &tally, status))
            return false;
    }
    if (tally.read == 0)
        return fail(status, CODE_NOT_FOUND,
                    "there is no checkpoint to verify; check the storage and the job's name");
    if (tally.damaged > 0)
        return fail(status, CODE_DATA_LOSS, "found damage in %zu of the %zu that were read",
                    tally.damaged, tally.read);
    return true;
}

static int run(const struct arguments *arguments, struct status *status)
{
    uint64_t id;
    if (!checkpoint_parse(arguments->checkpoint, &id, status))
        return EXIT_USAGE;
    struct source source;
    struct checkpoint_list checkpoints = {0};
    bool ok = source_open(&source, arguments, status) &&
              (arguments->checkpoint
                   ? checkpoint_list_pick(&checkpoints, &source, id, status)
                   : checkpoint_list_fetch(&checkpoints, &source, arguments->job, 0, status)) &&
              verify_all(&source, &checkpoints, status);
    checkpoint_list_free(&checkpoints);
    source_close(&source);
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
