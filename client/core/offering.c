#include "client/core/offering.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/record.h"

void offering_clear(struct offering *offering)
{
    courier_close(&offering->courier);
    free(offering->record.steps);
    free(offering->record.scalars);
    free(offering->record.arrays.data);
    *offering = (struct offering){0};
}

static bool describe(struct offering *offering, const struct holdings *holdings,
                     const struct model *model, struct status *status)
{
    Wire__Record *record = &offering->record;
    record->step = *holdings->step_count;
    record->steps = calloc(model->count, sizeof *record->steps);
    record->arrays = (ProtobufCBinaryData){model->count, calloc(model->count, 1)};
    record->scalars = calloc(model->count, sizeof *record->scalars);
    if (!record->steps || !record->arrays.data || !record->scalars)
        return fail_memory(status);
    for (size_t i = 0; i < model->count; i++) {
        record->steps[record->n_steps++] = holdings->steps ? holdings->steps[i] : 0;
        if (holdings->scalars)
            record->scalars[record->n_scalars++] = holdings->scalars[i];
        for (size_t array = 0; array <= RULE_MAX_MOMENTS; array++)
            if (offering->lists[array] && offering->lists[array][i])
                record->arrays.data[i] |= (uint8_t)(1U << array);
    }
    return true;
}

bool offering_make(struct offering *offering, const struct holdings *holdings,
                   const struct model *model, const struct rule *rule, struct status *status)
{
    struct offering made = {.record = WIRE__RECORD__INIT};
    if (!holdings_arrange(holdings, rule, made.lists, status) ||
        !describe(&made, holdings, model, status) ||
        !record_check_tallies(&made.record, model, rule, status)) {
        offering_clear(&made);
        return false;
    }
    offering_clear(offering);
    *offering = made;
    return true;
}

bool offering_begin(struct offering *offering, const struct model *model, const Wire__Map *map,
                    const struct dialler *dialler, const char *const *addresses, uint64_t ticket,
                    struct status *status)
{
    courier_close(&offering->courier);
    offering->courier.walk = (struct walk){.tensors = model->tensors,
                                           .tensor_count = model->count,
                                           .arrays = offering->record.arrays.data,
                                           .map = map};
    Wire__Fill fill = WIRE__FILL__INIT;
    fill.ticket = ticket;
    return courier_open(&offering->courier, dialler, addresses, &fill.base, status);
}

/* Copied, not lent: a load that fails leaves the caller free to reuse its memory at once. */
bool offering_poll(struct offering *offering, bool *active, struct status *status)
{
    struct walk *walk = &offering->courier.walk;
    if (walk_is_over(walk))
        return true;
    struct link *link = courier_link(&offering->courier);
    if (link->ended || !link_has_room(link))
        return true;
    size_t each = dtype_bytes(walk_dtype(walk, DTYPE_F32));
    uint64_t count = walk_portion(walk);
    struct parcel *parcel = parcel_new(count * each);
    if (!parcel)
        return fail_memory(status);
    const char *array = offering->lists[walk->next.array][walk->next.tensor];
    memcpy(parcel->bytes, array + walk->next.first * each, count * each);
    walk_send_parcel(walk, link, parcel, count * each);
    walk_advance(walk, count);
    *active = true;
    return true;
}
