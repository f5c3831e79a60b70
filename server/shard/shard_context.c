#include "server/shard/shard_context.h"

enum {
    REPORT_EVERY_BYTES = 16 << 20
};

struct ticket shard_context_offer_shm(const struct shard_context *context, struct link *link)
{
    struct ticket ticket = ticket_draw(&context->setup.entropy);
    Wire__ShmOffer shm_offer = WIRE__SHM_OFFER__INIT;
    shm_offer.socket = context->setup.socket;
    shm_offer.ticket = (ProtobufCBinaryData){sizeof ticket, (uint8_t *)&ticket};
    frame_send(link, (struct round_id){0}, &shm_offer.base, NULL);
    return ticket;
}

static void report(const struct transfer_progress *transfer_progress,
                   const struct shard_context *context, Wire__TransferProgress *body)
{
    body->id = transfer_progress->id;
    body->bytes = transfer_progress->bytes;
    if (context->lead)
        frame_send(context->lead, (struct round_id){0}, &body->base, NULL);
}

void transfer_progress_add(struct transfer_progress *transfer_progress,
                           const struct shard_context *context, uint64_t bytes)
{
    transfer_progress->bytes += bytes;
    if (transfer_progress->bytes - transfer_progress->reported_bytes < REPORT_EVERY_BYTES)
        return;
    transfer_progress->reported_bytes = transfer_progress->bytes;
    report(transfer_progress, context, &(Wire__TransferProgress)WIRE__TRANSFER_PROGRESS__INIT);
}

void transfer_progress_finish(const struct transfer_progress *transfer_progress,
                              const struct shard_context *context, uint64_t held_bytes,
                              const struct status *failure, Wire__Receipt *receipt)
{
    Wire__Error error;
    Wire__TransferProgress body = WIRE__TRANSFER_PROGRESS__INIT;
    body.finished = true;
    body.held_bytes = held_bytes;
    body.receipt = receipt;
    body.no_copy = transfer_progress->no_copy;
    if (failure) {
        error = error_from_status(failure);
        body.error = &error;
    }
    report(transfer_progress, context, &body);
}

struct link *shard_context_run_request(const struct shard_context *context,
                                       Wire__StorageRequest *request, struct status *status)
{
    request->shard = context->setup.index;
    return storage_run(&context->setup.storage, request, status);
}
