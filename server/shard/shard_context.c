#include "server/shard/shard_context.h"

struct ticket shard_context_send_shm_offer(const struct shard_context *context, struct link *link)
{
    struct ticket ticket = ticket_random(&context->setup.entropy);
    Wire__ShmOffer offer = WIRE__SHM_OFFER__INIT;
    offer.socket = context->setup.socket;
    offer.ticket = (ProtobufCBinaryData){sizeof ticket, (uint8_t *)&ticket};
    frame_send(link, (struct round_id){0}, &offer.base, NULL);
    return ticket;
}

struct link *shard_context_call_storage(const struct shard_context *context,
                                        Wire__StorageRequest *request, struct status *status)
{
    request->shard = context->setup.index;
    return storage_call(&context->setup.storage, request, status);
}
