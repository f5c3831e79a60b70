#include "common/courier.h"

#include <stdlib.h>

#include "common/methods.h"
#include "common/text.h"

bool courier_open(struct courier *courier, const struct dialler *dialler,
                  const char *const *addresses, const ProtobufCMessage *opening,
                  struct status *status)
{
    walk_start(&courier->walk);
    courier->addresses = addresses;
    courier->links = calloc(courier->walk.map->shards, sizeof(struct link *));
    if (!courier->links)
        return fail_memory(status);
    courier->link_count = courier->walk.map->shards;
    for (struct walk walk = courier->walk; !walk_is_over(&walk);
         walk_advance(&walk, walk.next.count)) {
        struct link **link = &courier->links[walk.next.shard];
        if (*link)
            continue;
        *link = dialler_call(dialler, addresses[walk.next.shard], &METHOD_EXCHANGE);
        if (!*link)
            return fail_memory(status);
        frame_send(*link, (struct stamp){0}, opening, NULL);
    }
    return true;
}

void courier_close(struct courier *courier)
{
    for (uint32_t shard = 0; shard < courier->link_count; shard++)
        link_close(courier->links[shard], NULL);
    free(courier->links);
    *courier = (struct courier){0};
}

void courier_name_next(const struct courier *courier, char *text, size_t size)
{
    uint32_t shard = courier->walk.next.shard;
    text_format(text, size, "shard %u (%s)", shard, courier->addresses[shard]);
}

bool courier_check(const struct courier *courier, struct status *status)
{
    if (!link_drained(courier_link(courier)))
        return true;
    char shard[600];
    courier_name_next(courier, shard, sizeof shard);
    link_fail(courier_link(courier), status);
    return fail(status, status->code, "%s: %s", shard, status->message);
}
