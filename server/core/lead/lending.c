/* Hold: keeps one state of a job for a reader that fetches it from the shards itself. */
#include "server/core/lead/reading.h"

enum {
    WORD_EVERY_MS = 250
};

struct lending {
    struct duty duty;
    struct hold hold;
    bool lent;
    uint64_t word_ms; /* when next to tell the reader why it waits */
};

static void explain(struct lending *lending)
{
    char text[WAITING_TEXT_BYTES];
    hold_explain(&lending->hold, text);
    Wire__Heartbeat heartbeat = WIRE__HEARTBEAT__INIT;
    heartbeat.waiting_for = text;
    frame_send(lending->duty.link, (struct stamp){0}, &heartbeat.base, NULL);
    lending->word_ms = lending->duty.cluster->now_ms + WORD_EVERY_MS;
}

static void lend(struct lending *lending)
{
    const struct cluster *cluster = lending->duty.cluster;
    Wire__Access access = WIRE__ACCESS__INIT;
    access.ticket = lending->hold.ticket;
    access.record = (Wire__Record *)lending->hold.record->body;
    access.addresses = cluster->addresses;
    access.n_addresses = cluster->setup.shards;
    frame_send(lending->duty.link, (struct stamp){0}, &access.base, NULL);
    lending->lent = true;
}

static bool poll_lending(struct duty *duty, bool *active)
{
    struct lending *lending = (struct lending *)duty;
    if (lending->hold.failure.code != CODE_OK) {
        duty->failure = lending->hold.failure;
        return false;
    }
    if (duty->link->waiting) {
        if (lending->lent)
            hold_renew(&lending->hold);
        link_skip(duty->link);
        *active = true;
    }
    if (!lending->lent && lending->hold.record)
        lend(lending);
    else if (!lending->lent && duty->cluster->now_ms >= lending->word_ms &&
             duty->link->backlog_bytes == 0)
        explain(lending);
    return !link_drained(duty->link);
}

static void clear_lending(struct duty *duty)
{
    struct lending *lending = (struct lending *)duty;
    hold_release(&lending->hold);
    message_free(lending->hold.record);
}

bool lending_accept(struct job *job, struct link *link, struct status *status)
{
    static const struct duty_kind kind = {sizeof(struct lending), poll_lending, clear_lending};
    const Wire__Hold *request = message_frame(link->waiting)->hold;
    /* A member must not wait for weights that cannot come until it has joined again. */
    if (!protocol_check(request->protocol, status) ||
        ((job->phase == JOB_FAILED || request->member) && !job_check_readable(job, status)))
        return false;
    struct lending *lending = duty_new(job->cluster, &kind, link, status);
    if (!lending)
        return false;
    lending->hold.claim = request->member && !link->read_only ? CLAIM_MEMBER : CLAIM_READER;
    lending->hold.min_step = request->min_step;
    lending->hold.arrays = request->moments ? ARRAYS_WEIGHTS | ARRAYS_MOMENTS : ARRAYS_WEIGHTS;
    hold_begin(&lending->hold, job);
    return true;
}
