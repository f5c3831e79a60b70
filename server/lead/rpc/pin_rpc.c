/* A Control call that pins a snapshot for as long as it lasts. Its caller is libstepwell, which
 * then fetches the state from the shards itself. */
#include "server/lead/job_table.h"
#include "server/lead/rpc/handlers.h"
#include "server/lead/rpc/pending_rpc.h"
#include "server/shared/difference_mode.h"

enum {
    /* A reader that must wait is told why this often. */
    NOTICE_PERIOD_MS = 250
};

struct pin_rpc {
    struct pending_rpc pending;
    struct snapshot_pin pin;
    bool has_sent_grant;
    uint64_t next_notice_ms;
};

static void send_notice(struct pin_rpc *call)
{
    char text[WAITING_TEXT_BYTES];
    waiting_explain_pin(&call->pin, text);
    Wire__PinPending notice = WIRE__PIN_PENDING__INIT;
    notice.waiting_for = text;
    frame_send(call->pending.link, (struct round_id){0}, &notice.base, NULL);
    call->next_notice_ms = call->pending.cluster->now_ms + NOTICE_PERIOD_MS;
}

static void send_grant(struct pin_rpc *call)
{
    const struct cluster *cluster = call->pending.cluster;
    Wire__TransferGrant grant = WIRE__TRANSFER_GRANT__INIT;
    grant.ticket = call->pin.ticket;
    grant.record = (Wire__Record *)call->pin.record->body;
    grant.addresses = cluster->addresses;
    grant.n_addresses = cluster->setup.shards;
    grant.differences = difference_mode_suits(cluster->setup.difference_mode, call->pending.link);
    frame_send(call->pending.link, (struct round_id){0}, &grant.base, NULL);
    call->has_sent_grant = true;
}

static bool poll_pin(struct pending_rpc *pending, bool *active)
{
    struct pin_rpc *call = (struct pin_rpc *)pending;
    if (call->pin.failure.code != CODE_OK) {
        pending->failure = call->pin.failure;
        return false;
    }
    if (pending->link->waiting) {
        if (call->has_sent_grant)
            snapshot_pin_renew(&call->pin);
        link_skip(pending->link);
        *active = true;
    }
    if (!call->has_sent_grant) {
        if (call->pin.record)
            send_grant(call);
        else if (pending->cluster->now_ms >= call->next_notice_ms &&
                 pending->link->backlog_bytes == 0)
            send_notice(call);
    }
    return !link_at_eof(pending->link);
}

static void clear_pin(struct pending_rpc *pending)
{
    snapshot_pin_free(&((struct pin_rpc *)pending)->pin);
}

bool pin_rpc_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct pin_rpc), poll_pin, clear_pin};
    const Wire__PinSnapshot *request = message_frame(link->waiting)->pin_snapshot;
    struct job *job = job_table_find(cluster, request->job, status);
    if (!job || !protocol_check(request->protocol, status))
        return false;
    /* Other readers may wait for a job's first weights. A member must not, since those cannot come
     * until it has joined again. */
    bool may_wait = !request->member && !job_has_failed(job);
    if (!may_wait && !job_check_readable(job, status))
        return false;
    struct pin_rpc *call = pending_rpc_new(cluster, &kind, link, status);
    if (!call)
        return false;
    call->pin.priority =
        request->member && !link->read_only ? PIN_PRIORITY_MEMBER : PIN_PRIORITY_READER;
    call->pin.min_step = request->min_step;
    if (request->only_optimizer_state)
        call->pin.optimizer_state = true;
    else
        call->pin.arrays = request->moments ? ARRAYS_WEIGHTS | ARRAYS_MOMENTS : ARRAYS_WEIGHTS;
    snapshot_pin_begin(&call->pin, job);
    return true;
}
