#include "client/cli/inventory.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/frame.h"
#include "common/methods.h"
#include "common/text.h"
#include "stepwell/v1/state.pb-c.h"
#include "storage/archive.h"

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
    if (source->archive) {
        Wire__Errand errand = WIRE__ERRAND__INIT;
        errand.kind = verify ? WIRE__ERRAND__KIND__KIND_VERIFY : WIRE__ERRAND__KIND__KIND_LIST;
        errand.job = job;
        errand.checkpoint = id;
        return call_storage(source, &errand, status);
    }
    Wire__CheckpointsRequest wanted = WIRE__CHECKPOINTS_REQUEST__INIT;
    wanted.job = job;
    wanted.id = id;
    return call_lead(source, verify ? &METHOD_VERIFY_CHECKPOINTS : &METHOD_LIST_CHECKPOINTS,
                     &wanted.base, status);
}

static bool add(struct inventory *inventory, const Wire__Checkpoint *checkpoint,
                struct status *status)
{
    if ((inventory->count & (inventory->count - 1)) == 0) {
        const Wire__Checkpoint **grown =
            reallocarray(inventory->checkpoints, 2 * inventory->count + 1, sizeof(void *));
        if (!grown)
            return fail_memory(status);
        inventory->checkpoints = grown;
    }
    inventory->checkpoints[inventory->count++] = checkpoint;
    return true;
}

bool inventory_collect(struct inventory *inventory, struct source *source, struct status *status)
{
    for (struct message *answer; call_next(source, &answer, status);) {
        if (!answer)
            return true;
        answer->next = inventory->messages;
        inventory->messages = answer;
        const void *checkpoint = source->archive ? message_frame(answer)->checkpoint
                                                 : (const Wire__Checkpoint *)answer->body;
        if (!add(inventory, checkpoint, status))
            break;
    }
    return false;
}

bool inventory_fetch(struct inventory *inventory, struct source *source, const char *job,
                     uint64_t id, struct status *status)
{
    meter_say(&source->meter, "listing checkpoints");
    return request(source, false, job ? job : "", id, status) &&
           inventory_collect(inventory, source, status);
}

bool inventory_verify(struct inventory *inventory, struct source *source,
                      const Wire__Checkpoint *checkpoint, struct status *status)
{
    return request(source, true, checkpoint->job, checkpoint->id, status) &&
           inventory_collect(inventory, source, status);
}

static bool fail_to_find(const struct inventory *inventory, const struct source *source,
                         uint64_t id, struct status *status)
{
    const char *job = source->arguments->job;
    if (inventory->count == 0 && source->archive && !job)
        return fail(status, CODE_NOT_FOUND,
                    "there is no checkpoint in %s; give the folder that holds the jobs' folders, "
                    "and choose with --job and --checkpoint",
                    archive_location(source->archive));
    for (size_t i = 0; !id && i < inventory->count; i++)
        if (!inventory->checkpoints[i]->retired)
            return fail(
                status, CODE_EXISTS,
                "unrelated runs have saved job '%s', so none of its checkpoints is the latest; "
                "choose one from `stepwell checkpoint list` with --checkpoint",
                inventory->checkpoints[i]->job);
    char which[sizeof status->message] = "";
    if (id)
        text_append(which, sizeof which, " %" PRIu64, id);
    if (job)
        text_append(which, sizeof which, " of job '%s'", job);
    return fail(status, CODE_NOT_FOUND,
                "there is no checkpoint%s%s; `stepwell checkpoint list` shows those that there are",
                which, id || inventory->count == 0 ? "" : " that is not retired");
}

bool inventory_pick(struct inventory *inventory, struct source *source, uint64_t id,
                    struct status *status)
{
    if (!inventory_fetch(inventory, source, source->arguments->job, 0, status))
        return false;
    const Wire__Checkpoint *seen = NULL;
    const Wire__Checkpoint *picked = NULL;
    for (size_t i = 0; i < inventory->count; i++) {
        const Wire__Checkpoint *checkpoint = inventory->checkpoints[i];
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
        return fail_to_find(inventory, source, id, status);
    inventory->checkpoints[0] = picked;
    inventory->count = 1;
    return true;
}

void inventory_free(struct inventory *inventory)
{
    for (struct message *next; inventory->messages; inventory->messages = next) {
        next = inventory->messages->next;
        message_free(inventory->messages);
    }
    free(inventory->checkpoints);
}
