/* The query that has the lead save a checkpoint. If the lead or a shard is lost, it may come back,
 * so the query sends its request again. */
#include "client/core/query.h"
#include "common/base/text.h"
#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    RETRY_DELAY_MS = 1000
};

struct save_query {
    struct query query;
    struct message *request;
    struct link *link; /* NULL between tries */
    uint64_t retry_ms;
    char lost[256]; /* why the last try failed */
};

static bool send_request(struct save_query *save)
{
    const struct query_setup *setup = &save->query.setup;
    save->link = dialler_call(&setup->dialler, setup->address, &METHOD_SAVE_CHECKPOINT);
    if (!save->link)
        return fail_memory(&save->query.failure);
    link_send(save->link, save->request->body, NULL);
    return true;
}

static bool poll_save(struct query *query, uint64_t now_ms, bool *active)
{
    struct save_query *save = (struct save_query *)query;
    if (!save->link && now_ms < save->retry_ms)
        return true;
    if (!save->link)
        return send_request(save);

    const Wire__Checkpoint *checkpoint = link_peek(save->link);
    if (checkpoint) {
        query->answer = checkpoint->id;
        log_line(&query->setup.log, LOG_INFO, "saved a checkpoint in %s", checkpoint->location);
        *active = true;
        return false;
    }

    if (!link_at_eof(save->link))
        return true;
    if (save->link->status.code != CODE_UNAVAILABLE && save->link->status.code != CODE_CANCELLED)
        return link_fail(save->link, &query->failure);
    text_escape(save->lost, sizeof save->lost, save->link->status.message);
    log_line(&query->setup.log, LOG_WARNING, "job '%s' will be saved again: %s", query->setup.job,
             save->lost);
    link_close(save->link, NULL);
    save->link = NULL;
    save->retry_ms = now_ms + RETRY_DELAY_MS;
    return true;
}

static void explain_save(const struct query *query, char *text, size_t size)
{
    const struct save_query *save = (const struct save_query *)query;
    text_format(text, size, "the lead at %s", query->setup.address);
    if (*query->setup.activity)
        text_append(text, size, ", which is %s", query->setup.activity);
    if (*save->lost)
        text_append(text, size, " (the last try failed: %s)", save->lost);
}

static void clear_save(struct query *query)
{
    struct save_query *save = (struct save_query *)query;
    link_close(save->link, NULL);
    message_free(save->request);
}

struct query *query_save(const struct query_setup *setup, const Wire__Progress *progress,
                         uint64_t now_ms, struct status *status)
{
    static const struct query_kind kind = {poll_save, explain_save, clear_save};
    struct save_query *save = query_new(&kind, sizeof *save, setup, now_ms, status);
    if (!save)
        return NULL;
    Wire__SaveCheckpointRequest request = WIRE__SAVE_CHECKPOINT_REQUEST__INIT;
    request.job = setup->job;
    request.epoch = setup->epoch;
    request.progress = (Wire__Progress *)progress;
    save->request = message_clone(&request.base);
    if (save->request)
        return &save->query;
    status_set_memory(status);
    query_free(&save->query);
    return NULL;
}
