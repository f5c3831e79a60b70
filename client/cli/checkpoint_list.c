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

static bool request(struct source *source, bool verify, const char *job, uint64_t id,
                    struct status *status)
{
    if (source->service) {
        Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
        request.kind = verify ? WIRE__STORAGE_REQUEST__KIND__KIND_VERIFY
                              : WIRE__STORAGE_REQUEST__KIND__KIND_LIST;
        request.job = job;
        request.checkpoint = id;
        return call_storage(source, &request, status);
    }
    Wire__CheckpointsRequest wanted = WIRE__CHECKPOINTS_REQUEST__INIT;
    wanted.job = job;
    wanted.id = id;
    return call_lead(source, verify ? &METHOD_VERIFY_CHECKPOINTS : &METHOD_LIST_CHECKPOINTS,
                     &wanted.base, status);
}

static bool add(struct checkpoint_list *checkpoints, const Wire__Checkpoint *checkpoint,
                struct status *status)
{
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

bool checkpoint_list_collect(struct checkpoint_list *checkpoints, struct source *source,
                             struct status *status)
{
    for (struct message *answer; call_next(source, &answer, status);) {
        if (!answer)
            return true;
        answer->next = checkpoints->messages;
        checkpoints->messages = answer;
        const void *checkpoint = source->service ? message_frame(answer)->checkpoint
                                                 : (const Wire__Checkpoint *)answer->body;
        if (!add(checkpoints, checkpoint, status))
            break;
    }
    return false;
}

bool checkpoint_list_fetch(struct checkpoint_list *checkpoints, struct source *source,
                           const char *job, uint64_t id, struct status *status)
{
    progress_bar_say(&source->bar, "listing checkpoints");
    return request(source, false, job ? job : "", id, status) &&
           checkpoint_list_collect(checkpoints, source, status);
}

bool checkpoint_list_verify(struct checkpoint_list *checkpoints, struct source *source,
                            const Wire__Checkpoint *checkpoint, struct status *status)
{
    return request(source, true, checkpoint->job, checkpoint->id, status) &&
           checkpoint_list_collect(checkpoints, source, status);
}

static bool fail_to_find(const struct checkpoint_list *checkpoints, const struct source *source,
                         uint64_t id, struct status *status)
{
    const char *job = source->arguments->job;
    if (checkpoints->count == 0 && source->service && !job)
        return fail(status, CODE_NOT_FOUND,
                    "there is no checkpoint in %s; give the folder that holds the jobs' folders, "
                    "and choose with --job and --checkpoint",
                    storage_service_location(source->service));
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

bool checkpoint_list_pick(struct checkpoint_list *checkpoints, struct source *source, uint64_t id,
                          struct status *status)
{
    if (!checkpoint_list_fetch(checkpoints, source, source->arguments->job, 0, status))
        return false;
    const Wire__Checkpoint *seen = NULL;
    const Wire__Checkpoint *picked = NULL;
    for (size_t i = 0; i < checkpoints->count; i++) {
        const Wire__Checkpoint *checkpoint = checkpoints->checkpoints[i];
        if (id ? checkpoint->id != id : checkpoint->retired)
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
        return fail_to_find(checkpoints, source, id, status);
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
