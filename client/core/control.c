#include "client/core/control.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/bits.h"
#include "common/base/text.h"

enum {
    HEARTBEATS_PER_LEASE = 5,
    MIN_PERIOD_MS = 10,
    /* After this many unanswered heartbeats, the lead itself is named as the one that is late. */
    MAX_MISSED_REPLIES = 3,
};

void control_forget_open(struct control *control)
{
    message_free(control->last_open);
    control->last_open = NULL;
}

void control_limit_period(struct control *control, uint64_t period_ms)
{
    if (control->period_ms > period_ms)
        control->period_ms = period_ms < MIN_PERIOD_MS ? MIN_PERIOD_MS : period_ms;
}

static void on_heartbeat_reply(struct control *control, const Wire__HeartbeatReply *reply)
{
    text_escape(control->waiting_for, sizeof control->waiting_for, reply->waiting_for);
    text_escape(control->activity, sizeof control->activity, reply->activity);
    control->member = reply->member;
    control->final = reply->final;
    control_limit_period(control, reply->lease_ms / HEARTBEATS_PER_LEASE);
}

static bool on_open(struct control *control, const Wire__Frame *frame, struct status *status)
{
    const Wire__Open *open = frame->open;
    if (open->n_members == 0 || open->n_members > MAX_TRAINERS)
        return fail_unexpected(status, frame, "with no members, or too many");
    if (open->assigned.len != bits_bytes(control->tensor_count))
        return fail_unexpected(status, frame, "for another model");
    control->open = frame_round_id(frame);
    message_free(control->last_open);
    control->last_open = link_take(control->link);
    return true;
}

static bool fail_with_link_status(const struct control *control, struct status *status)
{
    const struct status *end = &control->link->status;
    /* These codes come from gRPC itself, or from a lead that is stopping. */
    if (end->code == CODE_UNAVAILABLE || end->code == CODE_CANCELLED || end->code == CODE_OK)
        return fail(status, CODE_UNAVAILABLE,
                    "lost the lead at %s (%s); see its log, and check the network",
                    control->address, end->message);
    if (end->code == CODE_EXHAUSTED && strstr(end->message, "larger than max"))
        return fail(status, end->code, "%s; raise the shards' --max-message-mib", end->message);
    *status = *end;
    return false;
}

bool control_poll(struct control *control, uint64_t now_ms, bool *active, struct status *status)
{
    struct link *link = control->link;
    if (link_at_eof(link))
        return fail_with_link_status(control, status);

    if (now_ms - control->heartbeat_ms >= control->period_ms && link->backlog_bytes == 0) {
        control->heartbeat_ms = now_ms;
        Wire__Heartbeat heartbeat = WIRE__HEARTBEAT__INIT;
        heartbeat.attaching = control->attaching;
        frame_send(link, control->open, &heartbeat.base, NULL);
    }

    const Wire__Frame *frame = link_peek(link);
    if (!frame)
        return true;
    control->heard_ms = now_ms;
    control->lost[0] = '\0';
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_OPEN:
        *active = true;
        return on_open(control, frame, status);
    case WIRE__FRAME__BODY_HEARTBEAT_REPLY:
        on_heartbeat_reply(control, frame->heartbeat_reply);
        break;
    case WIRE__FRAME__BODY_TUNING:
        control->tuning = *frame->tuning;
        break;
    default:
        return true;
    }
    *active = true;
    link_skip(link);
    return true;
}

void control_explain(const struct control *control, uint64_t now_ms, char *text, size_t size)
{
    uint64_t silence_ms = now_ms - control->heard_ms;
    if (*control->lost)
        text_format(text, size, "the lead at %s, which was lost (%s)", control->address,
                    control->lost);
    else if (!control->heard_ms)
        text_format(
            text, size,
            "the lead at %s, which cannot be reached (if it serves TLS, is STEPWELL_TLS_CA right?)",
            control->address);
    else if (silence_ms > MAX_MISSED_REPLIES * control->period_ms || !*control->waiting_for)
        text_format(text, size, "the lead at %s, last heard from %.1f s ago", control->address,
                    (double)silence_ms / 1000);
    else
        text_format(text, size, "%s", control->waiting_for);
}
