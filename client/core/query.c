#include "client/core/query.h"

#include <stdlib.h>

#include "common/base/limits.h"
#include "common/base/text.h"

void *query_new(const struct query_kind *kind, size_t bytes, const struct query_setup *setup,
                uint64_t now_ms, struct status *status)
{
    struct query *query = calloc(1, bytes);
    if (!query) {
        status_set_memory(status);
        return NULL;
    }
    query->kind = kind;
    query->setup = *setup;
    query->deadline = deadline_begin(now_ms, setup->timeout_ms);
    return query;
}

static bool check_deadline(struct query *query, uint64_t now_ms)
{
    if (!deadline_is_due(&query->deadline, now_ms))
        return true;
    char who[MAX_JOB_NAME_BYTES + 32];
    char late[768];
    text_format(who, sizeof who, "job '%s': a call for its state", query->setup.job);
    query->kind->explain(query, late, sizeof late);
    return deadline_report(&query->deadline, now_ms, &query->setup.log, who, late, &query->failure);
}

bool query_poll(struct query *query, uint64_t now_ms)
{
    if (query->over)
        return false;
    bool active = false;
    bool goes_on = query->kind->poll(query, now_ms, &active);
    if (goes_on)
        goes_on = check_deadline(query, now_ms);
    if (!goes_on) {
        query->over = true;
        query->kind->clear(query);
    }
    return active;
}

void query_free(struct query *query)
{
    if (query && !query->over)
        query->kind->clear(query);
    free(query);
}
