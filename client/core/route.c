/* What pushing and collecting along a route have in common. */
#include "client/core/route.h"

#include "client/core/team.h"

struct cargo route_cargo(const struct route *route, enum dtype dtype, bool backward)
{
    const struct depot *depot = route->depot;
    const uint8_t *carried = depot->team ? team_carried(depot->team, route->shard) : NULL;
    return (struct cargo){route->share, depot->present, dtype,
                          carried,      backward,       depot->fusion_bytes};
}

struct operand route_locate(const struct route *route, const struct piece *piece,
                            const void *tensor)
{
    const struct depot *depot = route->depot;
    if (depot->team && !depot_is_buffer(depot, piece))
        return team_piece(depot->team, route->shard, piece);
    return tensor ? depot_piece(depot, piece, tensor) : (struct operand){0};
}

bool route_settle(struct route *route, struct status *status)
{
    struct device *device = route->depot->batch->device;
    enum device_progress progress = device->ops->progress(device, route->mark, false, status);
    if (progress == DEVICE_REACHED)
        route->phase = ROUTE_IDLE;
    return progress != DEVICE_BROKEN;
}

void route_stop(struct route *route)
{
    shipment_cancel(&route->ahead, route->depot->batch->device);
    route_drop_held(route);
    route->phase = ROUTE_IDLE;
}

bool route_poll(struct route *route, uint64_t now_ms, bool *active, struct status *status)
{
    if (route->phase < ROUTE_IDLE)
        return route_negotiate(route, now_ms, active, status);
    if (!route_hold(route, active, status))
        return false;
    if (route->phase == ROUTE_PUSHING)
        return route_advance_push(route, active, status);
    return route->phase == ROUTE_IDLE || route_advance_collection(route, active, status);
}
