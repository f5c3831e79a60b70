/* Early weights: those that a step would give if it went as forecast, sent while the gradients are
 * still coming in, so that a link is used both ways at once.
 *
 * They are made by the real update on a copy of the state, so they have the real one's bits, and
 * nothing is left to undo if the bet is lost. */
#include "server/core/shard/round.h"

#include <string.h>

static Wire__Ready *forecast_of(const struct round *round)
{
    return (Wire__Ready *)round->bet.forecast->body;
}

void bet_end(struct round *round)
{
    shipment_cancel(&round->bet.latest.shipment, round->store->device);
    message_free(round->bet.forecast);
    round->bet = (struct bet){0};
}

/* For a forecast that is unsound, or for want of memory. */
static void call_off(struct round *round)
{
    bet_end(round);
    round->bet.called_off = true;
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.kind = WIRE__WEIGHTS__KIND__KIND_CALLED_OFF;
    for (size_t i = 0; i < round->count; i++) {
        struct contribution *contribution = &round->contributions[i];
        if (contribution->bets && contribution->seat->link)
            frame_send(contribution->seat->link, round->stamp, &weights.base, NULL);
        contribution->bets = false;
    }
}

void bet_hear_forecast(struct round *round, size_t index, const Wire__Ready *forecast)
{
    struct bet *bet = &round->bet;
    const struct seat *seat = round->contributions[index].seat;
    round->contributions[index].bets = !seat->region;
    if (seat->region || seat->sitting_out || bet->forecast)
        return;
    bet->forecast = bet->called_off ? NULL : message_clone(&forecast->base);
    if (!bet->forecast)
        call_off(round);
}

/* Once every member has said which tensors it pushes. */
static bool open_bet(struct round *round)
{
    struct store *store = round->store;
    Wire__Ready *forecast = forecast_of(round);
    uint8_t *present = message_allocate(round->bet.forecast, round_set_bytes(round));
    if (!present)
        return false;
    memset(present, 0, round_set_bytes(round));
    forecast->present = (ProtobufCBinaryData){round_set_bytes(round), present};
    uint32_t working = 0;
    for (size_t i = 0; i < round->count; i++) {
        if (round->contributions[i].assign)
            return false;
        bits_add_all(present, round->contributions[i].present, store->model.count);
        working += !round->contributions[i].seat->sitting_out;
    }
    struct status ignored;
    if (working == 0 || forecast->goal != WIRE__GOAL__GOAL_STEP ||
        !plan_check(forecast, &store->model, store->rule, &ignored) ||
        !store_reserve_scratch(store, &ignored))
        return false;
    round_prepare_steps(round, forecast);
    round->bet.open = true;
    return true;
}

/* Copies the pieces' state to the scratch. A moment that the job has yet to need is zero there. */
static void copy_state(struct round *round, const struct cargo *cargo, struct pieces pieces)
{
    const struct store *store = round->store;
    batch_begin(round->batch, (struct operation){.kind = OPERATION_COMBINE});
    uint64_t place = 0;
    for (const struct piece *piece = pieces.begin; piece < pieces.end; piece++) {
        if (!cargo_has(cargo, piece) || round_is_buffer(round, piece->tensor))
            continue;
        for (uint32_t array = 0; array <= RULE_MAX_MOMENTS; array++) {
            if (array > 0 && !(round->steps[piece->tensor].moments >> (array - 1) & 1))
                continue;
            struct operand source =
                array ? store_moment(store, piece, array - 1) : store_master(store, piece);
            batch_add(round->batch, piece->count);
            if (source.data)
                batch_source(round->batch, source);
            batch_sink(round->batch, store_scratch(store, array, place));
        }
        place += chunk_round_up(piece->count);
    }
    batch_end(round->batch);
}

/* Queues the updates of the copy or, as a call of their own, the buffers' assignments. The results
 * go to `to`, laid out as a payload. */
static uint64_t step_copy(struct round *round, const struct cargo *cargo, struct pieces pieces,
                          void *to, bool updates)
{
    batch_begin(round->batch, (struct operation){updates ? OPERATION_UPDATE : OPERATION_COMBINE,
                                                 .scale = round_factor(round, 1)});
    uint64_t place = 0;
    for (const struct piece *piece = pieces.begin; piece < pieces.end; piece++) {
        if (!cargo_has(cargo, piece))
            continue;
        struct operand sink = {to, cargo_dtype(cargo, piece), false};
        to = operand_at(sink, piece->count).data;
        if (round_is_buffer(round, piece->tensor) == updates)
            continue;
        struct task *task = batch_add(round->batch, piece->count);
        round_add_sources(round, piece, 0, round->count);
        batch_sink(round->batch, sink);
        if (!updates)
            continue;
        task->step = &round->steps[piece->tensor];
        task->weights = store_scratch(round->store, 0, place).data;
        for (uint32_t moment = 0; moment < RULE_MAX_MOMENTS; moment++)
            task->moments[moment] = store_scratch(round->store, 1 + moment, place).data;
        place += chunk_round_up(piece->count);
    }
    return batch_end(round->batch);
}

static struct shipment make_weights(struct round *round, const struct cargo *cargo, size_t first,
                                    size_t end)
{
    uint64_t bytes = cargo_bytes(cargo, first, end);
    struct shipment shipment = {parcel_new(bytes), bytes, 0};
    unsigned char *to = shipment.parcel ? shipment.parcel->bytes : NULL;
    /* The payload is in the model's order, which is from the last of these buckets. */
    for (size_t count; to && end > first; end -= count) {
        count = end - first < SCRATCH_BUCKETS ? end - first : SCRATCH_BUCKETS;
        struct pieces pieces = cargo_pieces(cargo, end - count, end);
        copy_state(round, cargo, pieces);
        step_copy(round, cargo, pieces, to, true);
        shipment.mark = step_copy(round, cargo, pieces, to, false);
        to += cargo_bytes(cargo, end - count, end);
    }
    return shipment;
}

/* Those from bucket `first` on. NULL for want of memory. */
static const struct early_weights *find_weights(struct round *round, const struct cargo *cargo,
                                                size_t first, size_t summed)
{
    struct early_weights *latest = &round->bet.latest;
    size_t end = cargo_message_end(cargo, first, summed);
    if (!latest->shipment.parcel || latest->first != first || latest->end > end ||
        latest->dtype != cargo->dtype || latest->carried != cargo->carried) {
        shipment_cancel(&latest->shipment, round->store->device);
        *latest = (struct early_weights){make_weights(round, cargo, first, end), first, end,
                                         cargo->dtype, cargo->carried};
    }
    return latest->shipment.parcel ? latest : NULL;
}

bool bet_feed(struct round *round, size_t index, bool *fed, uint64_t *bytes, struct status *status)
{
    struct contribution *contribution = &round->contributions[index];
    const struct seat *seat = contribution->seat;
    if (!round->bet.forecast || !contribution->bets || !link_has_room(seat->link))
        return true;
    size_t first = contribution->early;
    size_t summed = round_summed(round, round->count);
    if (first == summed)
        return true;
    if (!round->bet.open && !open_bet(round)) {
        call_off(round);
        return true;
    }
    struct cargo cargo = {round_share(round),  forecast_of(round)->present.data,
                          seat->dtypes.weight, contribution->carried,
                          .backward = true,    seat->fusion_bytes};
    const struct early_weights *early = find_weights(round, &cargo, first, summed);
    if (!early) {
        call_off(round);
        return true;
    }
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.kind = WIRE__WEIGHTS__KIND__KIND_EARLY;
    weights.first_bucket = first;
    weights.buckets = early->end - first;
    contribution->early = early->end;
    *fed = true;
    *bytes += early->shipment.bytes;
    loan_hold(&early->shipment.parcel->loan);
    return shipment_send(early->shipment, round->store->device,
                         &(struct sending){.link = seat->link, .stamp = round->stamp},
                         &weights.base, status);
}

bool bet_is_won(const struct round *round, const Wire__Ready *plan)
{
    if (!round->bet.open || plan->n_scales > 0 || plan->goal != WIRE__GOAL__GOAL_STEP)
        return false;
    const struct store *store = round->store;
    const Wire__Ready *forecast = forecast_of(round);
    for (size_t i = 0; i < store->model.count; i++) {
        const double *options = plan_options(plan, &store->model, i);
        if (bits_has(plan->present.data, i) != bits_has(forecast->present.data, i) ||
            (options && memcmp(options, plan_options(forecast, &store->model, i),
                               store->rule->option_count * sizeof *options) != 0))
            return false;
    }
    return true;
}
