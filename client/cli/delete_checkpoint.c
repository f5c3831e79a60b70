/* stepwell checkpoint delete: removes a checkpoint, or all of a history's, for good. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/checkpoint_list.h"
#include "client/cli/safe.h"

/* Returns the one job that has such a checkpoint, for when there is no --job. The name points into
 * the list. Returns NULL on failure. */
static const char *find_job(const struct checkpoint_list *checkpoints, uint64_t id,
                            const char *history, struct status *status)
{
    const char *job = NULL;
    for (size_t i = 0; i < checkpoints->count; i++) {
        const Wire__Checkpoint *checkpoint = checkpoints->checkpoints[i];
        if ((id && checkpoint->id != id) || (*history && strcmp(checkpoint->history, history) != 0))
            continue;
        if (job && strcmp(job, checkpoint->job) != 0) {
            status_set(status, CODE_INVALID,
                       "both job '%s' and job '%s' have such a checkpoint; choose one with --job",
                       job, checkpoint->job);
            return NULL;
        }
        job = checkpoint->job;
    }
    if (!job)
        status_set(status, CODE_NOT_FOUND,
                   "there is no such checkpoint; `stepwell checkpoint list` shows the ids and the "
                   "histories that there are");
    return job;
}

static int run(const struct arguments *arguments, struct status *status)
{
    uint64_t id;
    const char *history = arguments->history ? arguments->history : "";
    if (!checkpoint_parse(arguments->checkpoint, &id, status))
        return EXIT_USAGE;
    if (!id && (arguments->checkpoint || !*history)) {
        status_set(status, CODE_INVALID,
                   "say what to delete: a number as --checkpoint, or a --history, from `stepwell "
                   "checkpoint list`");
        return EXIT_USAGE;
    }
    struct cli_endpoint endpoint;
    struct checkpoint_list listed = {0};
    struct checkpoint_list deleted = {0};
    const char *job = arguments->job;
    bool ok = endpoint_open(&endpoint, arguments, status);
    if (ok && !job) {
        if (checkpoint_list_fetch(&listed, &endpoint, NULL, 0, status))
            job = find_job(&listed, id, history, status);
        ok = job != NULL;
    }
    if (ok)
        ok = checkpoint_list_delete(&deleted, &endpoint, job, id, history, status);
    progress_bar_clear(&endpoint.bar);
    for (size_t i = 0; i < deleted.count; i++)
        printf("Deleted checkpoint %" PRIu64 " of job '%s'.\n", deleted.checkpoints[i]->id,
               safe(job).text);
    checkpoint_list_free(&deleted);
    checkpoint_list_free(&listed);
    endpoint_close(&endpoint);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static const struct flag FLAGS[] = {
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME",
     .help = "The job. It may be left out if no other has such a checkpoint."},
    {"checkpoint", FLAG_TEXT, ARGUMENT(checkpoint), "ID", .no_variable = true,
     .help = "Delete this one."},
    {"history", FLAG_TEXT, ARGUMENT(history), "HISTORY", .no_variable = true,
     .help = "Delete every checkpoint of this history."},
    STORAGE_FLAG,
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_DELETE_CHECKPOINT = {
    .name = "delete",
    .brief = "Remove a checkpoint, or a whole history, for good",
    .usage.program = "stepwell checkpoint delete",
    .usage.summary = "Removes checkpoints from the storage. Retention never removes the last of a "
                     "branch or of a history, so this is the way to free their room. A job that a "
                     "cluster holds is not changed.",
    .usage.flags = FLAGS,
    .run = run,
};
