/* stepwell checkpoint save: has a job write a checkpoint, and waits until it is durable. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/endpoint.h"
#include "client/cli/safe.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"

static int run(const struct arguments *arguments, struct status *status)
{
    Wire__SaveCheckpointRequest request = WIRE__SAVE_CHECKPOINT_REQUEST__INIT;
    if (arguments->job)
        request.job = arguments->job;
    struct message *message =
        call_lead_once(arguments, "saving", &METHOD_SAVE_CHECKPOINT, &request.base, status);
    if (!message)
        return EXIT_FAILURE;
    const Wire__Checkpoint *saved = (const Wire__Checkpoint *)message->body;
    printf("Saved step %" PRIu64 " of job '%s' as checkpoint %" PRIu64 ": %s in %s\n", saved->step,
           safe(saved->job).text, saved->id, text_bytes(saved->bytes).text,
           safe(saved->location).text);
    if (saved->notice[0])
        fprintf(stderr, "stepwell: warning: %s\n", safe(saved->notice).text);
    message_free(message);
    return EXIT_SUCCESS;
}

static const struct flag FLAGS[] = {
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME",
     .help = "The job to save. It may be left out if there is only one."},
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_SAVE = {
    .name = "save",
    .brief = "Write a checkpoint of a job, while it trains",
    .usage.program = "stepwell checkpoint save",
    .usage.summary = "Writes one step of a job to the cluster's checkpoint storage, and returns "
                     "once it is durable. Training goes on meanwhile.",
    .usage.flags = FLAGS,
    .run = run,
};
