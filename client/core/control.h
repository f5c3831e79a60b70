/* A trainer's link to the lead. It sends heartbeats, and keeps the lead's latest word on which
 * round is open, who is in it, and whom the job is waiting for. */
#pragma once

#include "common/base/limits.h"
#include "common/wire/frame.h"

/* Starts zeroed but for the first four fields. */
struct control {
    size_t tensor_count; /* of the trainer's model */
    struct link *link;
    const char *address;
    uint64_t period_ms; /* between heartbeats */

    uint64_t member; /* its id, from the lead's first answer */
    bool final;      /* as in Heartbeat */
    bool attaching;  /* likewise */
    uint64_t dialled_ms;
    char lost[256]; /* why its last call ended, until the lead answers this one */
    uint64_t beat_ms;
    uint64_t heard_ms; /* 0 until the lead has answered */
    char waiting_for[256];
    char activity[256];

    struct round_id open;   /* its epoch is 0 until the first Open */
    struct message *roster; /* the last Open */
    Wire__Tuning tuning;
};

/* In rank order. There must have been an Open. */
static inline const Wire__Open *control_members(const struct control *control)
{
    return message_frame(control->roster)->open;
}

/* Makes the period between heartbeats no longer than this. */
void control_quicken(struct control *control, uint64_t period_ms);

/* Deals with heartbeats, Opens and Tunings, and sets `*active` if there were any. Any other frame
 * is left waiting in the link. Fails once the link has ended, with CODE_UNAVAILABLE if calling
 * again may help. */
bool control_poll(struct control *control, uint64_t now_ms, bool *active, struct status *status);

/* Says whom a call is waiting for, as far as the lead has told. */
void control_explain(const struct control *control, uint64_t now_ms, char *text, size_t size);
