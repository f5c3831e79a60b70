/* Has the lead save a checkpoint. */
#include "client/core/query.h"
#include "common/methods.h"
#include "common/text.h"
#include "stepwell/v1/state.pb-c.h"

struct save {
    struct query query;
    struct link *link;
};

static bool poll_save(struct query *query, uint64_t now_ms, bool *active)
{
    (void)now_ms;
    struct link *link = ((struct save *)query)->link;
    const Wire__Checkpoint *checkpoint = link_peek(link);
    if (!checkpoint)
        return !link_drained(link) || link_fail(link, &query->failure);
    query->answer = checkpoint->id;
    log_line(&query->setup.log, LOG_INFO, "saved a checkpoint in %s", checkpoint->location);
    *active = true;
    return false;
}

static void explain_save(const struct query *query, char *text, size_t size)
{
    text_format(text, size, "the lead at %s", query->setup.address);
    if (*query->setup.activity)
        text_append(text, size, ", which is %s", query->setup.activity);
}

static void clear_save(struct query *query)
{
    link_close(((struct save *)query)->link, NULL);
}

struct query *query_save(const struct query_setup *setup, const Wire__Progress *progress,
                         uint64_t now_ms, struct status *status)
{
    static const struct query_kind kind = {poll_save, explain_save, clear_save};
    struct save *save = query_new(&kind, sizeof *save, setup, now_ms, status);
    if (!save)
        return NULL;
    save->link = dialler_call(&setup->dialler, setup->address, &METHOD_SAVE_CHECKPOINT);
    if (!save->link) {
        status_set_memory(status);
        query_free(&save->query);
        return NULL;
    }
    Wire__SaveCheckpointRequest request = WIRE__SAVE_CHECKPOINT_REQUEST__INIT;
    request.job = setup->job;
    request.progress = (Wire__Progress *)progress;
    link_send(save->link, &request.base, NULL);
    return &save->query;
}
