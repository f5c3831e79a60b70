#include "client/cli/checkpoint_list.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "common/wire/frame.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"
#include "storage/storage_service.h"

bool checkpoint_parse(const char *text, uint64_t *id, struct status *status)
{
    *id = 0;
    if (!text || strcmp(text, "latest") == 0)
        return true;
    errno = 0;
    *id = strtoull(text, NULL, 10);
    if (errno || *id == 0 || text[strspn(text, "0123456789")])
        return fail(status, CODE_INVALID,
                    "--checkpoint: \"%.64s\" will not do; give latest, or an id from `stepwell "
                    "checkpoint list`",
                    text);
    return true;
}

/* Starts a call straight to the storage. */
static bool request_from_storage(struct cli_endpoint *endpoint, Wire__StorageRequest__Kind kind,
                                 const char *job, uint64_t id, const char *history,
                                 struct status *status)
{
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = kind;
    request.job = job;
    request.checkpoint = id;
    request.history = history;
    return call_storage(endpoint, &request, status);
}

/* Starts a ListCheckpoints or a VerifyCheckpoints call. */
static bool request_from_lead(struct cli_endpoint *endpoint, const struct rpc_method *method,
                              const char *job, uint64_t id, struct status *status)
{
    Wire__CheckpointsRequest request = WIRE__CHECKPOINTS_REQUEST__INIT;
    request.job = job;
    request.id = id;
    return call_lead(endpoint, method, &request.base, status);
}

static bool add(struct checkpoint_list *checkpoints, const Wire__Checkpoint *checkpoint,
                struct status *status)
{
    /* The list grows whenever its length is 0 or a power of two. */
    if ((checkpoints->count & (checkpoints->count - 1)) == 0) {
        const Wire__Checkpoint **grown =
            reallocarray(checkpoints->checkpoints, 2 * checkpoints->count + 1, sizeof(void *));
        if (!grown)
            return fail_memory(status);
        checkpoints->checkpoints = grown;
    }
    checkpoints->checkpoints[checkpoints->count++] = checkpoint;
    return true;
}

/* Adds the checkpoints with which the current call answers, until the call ends. */
static bool collect(struct checkpoint_list *checkpoints, struct cli_endpoint *endpoint,
                    struct status *status)
{
    for (;;) {
        struct message *answer;
        if (!call_next(endpoint, &answer, status))
            return false;
        if (!answer)
            return true;
        answer->next = checkpoints->messages;
        checkpoints->messages = answer;
        const Wire__Checkpoint *checkpoint = endpoint->service
                                                 ? message_frame(answer)->checkpoint
                                                 : (const Wire__Checkpoint *)answer->body;
        if (!add(checkpoints, checkpoint, status))
            return false;
    }
}

bool checkpoint_list_fetch(struct checkpoint_list *checkpoints, struct cli_endpoint *endpoint,
                           const char *job, uint64_t id, struct status *status)
{
    progress_bar_say(&endpoint->bar, "listing checkpoints");
    if (!job)
        job = "";
    bool started;
    if (endpoint->service)
        started = request_from_storage(endpoint, WIRE__STORAGE_REQUEST__KIND__KIND_LIST, job, id,
                                       "", status);
    else
        started = request_from_lead(endpoint, &METHOD_LIST_CHECKPOINTS, job, id, status);
    if (!started)
        return false;
    return collect(checkpoints, endpoint, status);
}

bool checkpoint_list_verify(struct checkpoint_list *checkpoints, struct cli_endpoint *endpoint,
                            const Wire__Checkpoint *checkpoint, struct status *status)
{
    bool started;
    if (endpoint->service)
        started = request_from_storage(endpoint, WIRE__STORAGE_REQUEST__KIND__KIND_VERIFY,
                                       checkpoint->job, checkpoint->id, "", status);
    else
        started = request_from_lead(endpoint, &METHOD_VERIFY_CHECKPOINTS, checkpoint->job,
                                    checkpoint->id, status);
    if (!started)
        return false;
    return collect(checkpoints, endpoint, status);
}

bool checkpoint_list_delete(struct checkpoint_list *deleted, struct cli_endpoint *endpoint,
                            const char *job, uint64_t id, const char *history,
                            struct status *status)
{
    bool started;
    if (endpoint->service) {
        started = request_from_storage(endpoint, WIRE__STORAGE_REQUEST__KIND__KIND_DELETE, job, id,
                                       history, status);
    } else {
        Wire__DeleteCheckpointsRequest request = WIRE__DELETE_CHECKPOINTS_REQUEST__INIT;
        request.job = job;
        request.id = id;
        request.history = history;
        started = call_lead(endpoint, &METHOD_DELETE_CHECKPOINTS, &request.base, status);
    }
    if (!started)
        return false;
    return collect(deleted, endpoint, status);
}

/* Explains why none of the listed checkpoints could be picked. */
static bool fail_to_find(const struct checkpoint_list *checkpoints,
                         const struct cli_endpoint *endpoint, uint64_t id, struct status *status)
{
    const char *job = endpoint->arguments->job;
    if (checkpoints->count == 0 && endpoint->service && !job)
        return fail(status, CODE_NOT_FOUND,
                    "there is no checkpoint in %s; give the folder that holds the jobs' folders, "
                    "and choose with --job and --checkpoint",
                    storage_service_location(endpoint->service));
    for (size_t i = 0; !id && i < checkpoints->count; i++)
        if (!checkpoints->checkpoints[i]->retired)
            return fail(
                status, CODE_EXISTS,
                "unrelated runs have saved job '%s', so none of its checkpoints is the latest; "
                "choose one from `stepwell checkpoint list` with --checkpoint",
                checkpoints->checkpoints[i]->job);
    char which[sizeof status->message] = "";
    if (id)
        text_append(which, sizeof which, " %" PRIu64, id);
    if (job)
        text_append(which, sizeof which, " of job '%s'", job);
    return fail(status, CODE_NOT_FOUND,
                "there is no checkpoint%s%s; `stepwell checkpoint list` shows those that there are",
                which, id || checkpoints->count == 0 ? "" : " that is not retired");
}

bool checkpoint_list_pick(struct checkpoint_list *checkpoints, struct cli_endpoint *endpoint,
                          uint64_t id, struct status *status)
{
    if (!checkpoint_list_fetch(checkpoints, endpoint, endpoint->arguments->job, 0, status))
        return false;
    const Wire__Checkpoint *seen = NULL;
    const Wire__Checkpoint *picked = NULL;
    for (size_t i = 0; i < checkpoints->count; i++) {
        const Wire__Checkpoint *checkpoint = checkpoints->checkpoints[i];
        bool is_candidate = id ? checkpoint->id == id : !checkpoint->retired;
        if (!is_candidate)
            continue;
        if (seen && strcmp(seen->job, checkpoint->job) != 0)
            return fail(status, CODE_INVALID,
                        "both job '%s' and job '%s' have checkpoints; choose one with --job",
                        seen->job, checkpoint->job);
        seen = checkpoint;
        if (id || checkpoint->latest)
            picked = checkpoint;
    }
    if (!picked)
        return fail_to_find(checkpoints, endpoint, id, status);
    checkpoints->checkpoints[0] = picked;
    checkpoints->count = 1;
    return true;
}

void checkpoint_list_free(struct checkpoint_list *checkpoints)
{
    for (struct message *next; checkpoints->messages; checkpoints->messages = next) {
        next = checkpoints->messages->next;
        message_free(checkpoints->messages);
    }
    free(checkpoints->checkpoints);
}
