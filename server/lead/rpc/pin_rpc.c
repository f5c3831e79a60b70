/* Hold: keeps one state of a job for a reader that fetches it from the shards itself. */
#include "server/lead/rpc/read_proxy.h"

enum {
    WORD_EVERY_MS = 250
};

struct pin_rpc {
    struct pending_rpc pending;
    struct snapshot_pin pin;
    bool lent;
    uint64_t word_ms; /* when next to tell the reader why it waits */
};

static void explain(struct pin_rpc *pin_call)
{
    char text[WAITING_TEXT_BYTES];
    snapshot_pin_explain(&pin_call->pin, text);
    Wire__PinPending notice = WIRE__PIN_PENDING__INIT;
    notice.waiting_for = text;
    frame_send(pin_call->pending.link, (struct round_id){0}, &notice.base, NULL);
    pin_call->word_ms = pin_call->pending.cluster->now_ms + WORD_EVERY_MS;
}

static void lend(struct pin_rpc *pin_call)
{
    const struct cluster *cluster = pin_call->pending.cluster;
    Wire__TransferGrant access = WIRE__TRANSFER_GRANT__INIT;
    access.ticket = pin_call->pin.ticket;
    access.record = (Wire__Record *)pin_call->pin.record->body;
    access.addresses = cluster->addresses;
    access.n_addresses = cluster->setup.shards;
    frame_send(pin_call->pending.link, (struct round_id){0}, &access.base, NULL);
    pin_call->lent = true;
}

static bool poll_pin_call(struct pending_rpc *pending, bool *active)
{
    struct pin_rpc *pin_call = (struct pin_rpc *)pending;
    if (pin_call->pin.failure.code != CODE_OK) {
        pending->failure = pin_call->pin.failure;
        return false;
    }
    if (pending->link->waiting) {
        if (pin_call->lent)
            snapshot_pin_renew(&pin_call->pin);
        link_skip(pending->link);
        *active = true;
    }
    if (!pin_call->lent && pin_call->pin.record)
        lend(pin_call);
    else if (!pin_call->lent && pending->cluster->now_ms >= pin_call->word_ms &&
             pending->link->backlog_bytes == 0)
        explain(pin_call);
    return !link_drained(pending->link);
}

static void clear_pin_call(struct pending_rpc *pending)
{
    struct pin_rpc *pin_call = (struct pin_rpc *)pending;
    snapshot_pin_release(&pin_call->pin);
    message_free(pin_call->pin.record);
}

bool pin_rpc_accept(struct job *job, struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct pin_rpc), poll_pin_call,
                                                 clear_pin_call};
    const Wire__PinSnapshot *request = message_frame(link->waiting)->pin_snapshot;
    /* A member must not wait for weights that cannot come until it has joined again. */
    if (!protocol_check(request->protocol, status) ||
        ((job->phase == JOB_FAILED || request->member) && !job_check_readable(job, status)))
        return false;
    struct pin_rpc *pin_call = pending_rpc_new(job->cluster, &kind, link, status);
    if (!pin_call)
        return false;
    pin_call->pin.claim =
        request->member && !link->read_only ? PIN_PRIORITY_MEMBER : PIN_PRIORITY_READER;
    pin_call->pin.min_step = request->min_step;
    pin_call->pin.arrays = request->moments ? ARRAYS_WEIGHTS | ARRAYS_MOMENTS : ARRAYS_WEIGHTS;
    snapshot_pin_begin(&pin_call->pin, job);
    return true;
}
