/* stepwell checkpoint restore: takes a job back to a checkpoint. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/checkpoint_list.h"
#include "client/cli/safe.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"

static int run(const struct arguments *arguments, struct status *status)
{
    Wire__RestoreCheckpointRequest request = WIRE__RESTORE_CHECKPOINT_REQUEST__INIT;
    if (arguments->job)
        request.job = arguments->job;
    if (!checkpoint_parse(arguments->checkpoint, &request.id, status))
        return EXIT_USAGE;
    struct message *message =
        call_lead_once(arguments, "restoring", &METHOD_RESTORE_CHECKPOINT, &request.base, status);
    if (!message)
        return EXIT_FAILURE;
    const Wire__RestoreResponse *restored = (const Wire__RestoreResponse *)message->body;
    printf("Restored job '%s' to step %" PRIu64 ", from checkpoint %" PRIu64 ".\n",
           safe(restored->job).text, restored->step, restored->checkpoint);
    bool saved = !restored->save_failure[0];
    if (!saved)
        status_set(status, CODE_UNAVAILABLE, "a crash would undo the restore, since %s",
                   restored->save_failure);
    message_free(message);
    return saved ? EXIT_SUCCESS : EXIT_FAILURE;
}

static const struct flag FLAGS[] = {
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME",
     .help = "The job to restore. It may be left out if the cluster has just that one."},
    CHECKPOINT_FLAG("Which one. The default is the one that a resume would take."),
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_RESTORE = {
    .name = "restore",
    .brief = "Replace a job's state with a checkpoint's",
    .usage.program = "stepwell checkpoint restore",
    .usage.summary =
        "Replaces a job's weights, optimizer state and step count with those of one "
        "of its checkpoints, and makes the job if need be. Its trainers are told, "
        "and go on from there. The restored state is saved as a new checkpoint, which later "
        "resumes prefer to any that got further. If the load fails, the job stays as it was.",
    .usage.flags = FLAGS,
    .run = run,
};
