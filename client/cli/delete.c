/* stepwell delete: frees a job. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/endpoint.h"
#include "client/cli/safe.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"

static int run(const struct arguments *arguments, struct status *status)
{
    Wire__DeleteJobRequest request = WIRE__DELETE_JOB_REQUEST__INIT;
    if (arguments->job)
        request.job = arguments->job;
    request.force = arguments->force;
    struct message *message =
        call_lead_once(arguments, "deleting", &METHOD_DELETE_JOB, &request.base, status);
    if (!message)
        return EXIT_FAILURE;
    const Wire__DeleteJobResponse *deleted = (const Wire__DeleteJobResponse *)message->body;
    printf("Deleted job '%s' at step %" PRIu64 ".\n", safe(deleted->job).text, deleted->step);
    puts("Any checkpoints of it are kept, but retired: `resume` will not take them.");
    message_free(message);
    return EXIT_SUCCESS;
}

static const struct flag FLAGS[] = {
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME",
     .help = "The job to delete. It may be left out if there is only one."},
    {"force", FLAG_SWITCH, ARGUMENT(force), .no_variable = true,
     .help = "Delete it even if trainers are attached, who get an error, or if its last steps "
             "cannot be saved."},
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_DELETE = {
    .name = "delete",
    .brief = "Free a job's weights and optimizer state",
    .usage.program = "stepwell delete",
    .usage.summary = "Frees a job's weights and optimizer state. Its checkpoints are kept, but "
                     "retired: no trainer resumes from them, though `stepwell checkpoint restore "
                     "--checkpoint ID` can bring one back.",
    .usage.flags = FLAGS,
    .run = run,
};
