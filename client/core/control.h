/* A trainer's control link to the lead. It sends heartbeats, and keeps the lead's latest news of
 * which round is open, who is in it, and whom the job is waiting for. */
#pragma once

#include "common/base/limits.h"
#include "common/wire/frame.h"

/* The trainer sets the first four fields, and the rest start as zero. */
struct control {
    size_t tensor_count; /* of the trainer's model */
    struct link *link;
    const char *address; /* the lead's */
    uint64_t period_ms;  /* between heartbeats */

    uint64_t dialled_ms;   /* when the trainer last dialled a lost lead */
    uint64_t heartbeat_ms; /* when the last heartbeat was sent */
    uint64_t heard_ms;     /* when the last frame arrived; 0 until one has */
    char lost[256]; /* why the previous link ended; empty once the lead answers on this one */
    bool attaching; /* sent in each Heartbeat */

    /* From the last HeartbeatReply. */
    uint64_t member; /* the trainer's id at the lead; 0 until the first reply */
    bool final;      /* nobody will restart this lead */
    char waiting_for[256];
    char activity[256];

    /* The open round. Its epoch is 0 until the first Open. The trainer moves it on by itself after
     * a step or an assignment, since the lead sends no Open for that. */
    struct round_id open;
    struct message
        *last_open; /* NULL from each loss of the lead or JoinResponse to the next Open */
    Wire__Tuning tuning;
};

/* Returns the last Open, whose members are in rank order. There must be one. */
static inline const Wire__Open *control_last_open(const struct control *control)
{
    return message_frame(control->last_open)->open;
}

/* Frees the last Open, if there is one. */
void control_forget_open(struct control *control);

/* Shortens the period between heartbeats to `period_ms`, if it is longer. */
void control_limit_period(struct control *control, uint64_t period_ms);

/* Sends a heartbeat if one is due. Handles a waiting HeartbeatReply, Open or Tuning, and then sets
 * `*active`. Any other frame is left waiting in the link. Fails once the link has ended, with
 * CODE_UNAVAILABLE if dialling again may help. */
bool control_poll(struct control *control, uint64_t now_ms, bool *active, struct status *status);

/* Writes whom a call is waiting for, as far as the lead has said. */
void control_explain(const struct control *control, uint64_t now_ms, char *text, size_t size);
