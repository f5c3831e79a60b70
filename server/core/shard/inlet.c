#include "server/core/shard/inlet.h"

#include <stdlib.h>

#include "kernels/record.h"

static const Wire__Load *load_of(const struct inlet *inlet)
{
    return message_frame(inlet->order)->load;
}

void inlet_clear(struct inlet *inlet, const struct status *reason)
{
    copying_stop(&inlet->copying);
    link_close(inlet->source, reason);
    image_drop(inlet->image);
    message_free(inlet->order);
    free(inlet->adopted);
    *inlet = (struct inlet){.site = inlet->site, .store = inlet->store};
}

static void give_up(struct inlet *inlet, const struct status *failure)
{
    headway_finish(&inlet->headway, inlet->site, inlet->store->bytes, failure, NULL);
    inlet_clear(inlet, failure);
}

static bool read_checkpoint(struct inlet *inlet, const char *job, struct status *status)
{
    const struct store *store = inlet->store;
    Wire__Record record = *load_of(inlet)->record;
    record.job = job;
    record.rule = store->rule->name;
    record.tensors = store->model.tensors;
    record.n_tensors = store->model.count;
    record.map = store->map;
    const Wire__CheckpointName *checkpoint = load_of(inlet)->checkpoint;
    Wire__Errand errand = errand_of(WIRE__ERRAND__KIND__KIND_READ, job, checkpoint->id);
    errand.writer = checkpoint->writer;
    errand.record = &record;
    inlet->source = site_run_errand(inlet->site, &errand, status);
    return inlet->source != NULL;
}

/* Takes all the memory now, so that adopting cannot fail. */
static bool prepare(struct inlet *inlet, const char *job, struct status *status)
{
    const Wire__Load *load = load_of(inlet);
    struct store *store = inlet->store;
    if (!record_check_tallies(load->record, &store->model, store->rule, status))
        return false;
    const uint8_t *arrays = load->record->arrays.data;
    inlet->adopted = malloc(store->model.count);
    if (!inlet->adopted)
        return fail_memory(status);
    if (!store_reserve(store, arrays, status))
        return false;
    inlet->image =
        load->in_place ? NULL : image_new(store, arrays, inlet->site->setup.host, status);
    inlet->walk = store_walk(store, arrays);
    walk_start(&inlet->walk);
    return (load->in_place || inlet->image) &&
           (!load->checkpoint || read_checkpoint(inlet, job, status));
}

void inlet_load(struct inlet *inlet, const char *job, struct message *order)
{
    struct status status;
    status_set(&status, CODE_ABORTED, "the lead gave up the restore");
    inlet_clear(inlet, &status);
    inlet->order = order;
    inlet->headway.id = load_of(inlet)->id;
    if (!inlet->headway.id)
        inlet_clear(inlet, NULL);
    else if (prepare(inlet, job, &status))
        inlet->phase = INLET_FILLING;
    else
        give_up(inlet, &status);
}

void inlet_fill(struct inlet *inlet, struct link *link)
{
    link_skip(link);
    inlet->source = link;
}

static bool take_span(struct inlet *inlet, const struct message *message, struct status *status)
{
    uint64_t count = walk_check(&inlet->walk, message, DTYPE_F32, status);
    if (count == 0)
        return false;
    struct operand sink = image_span(inlet->image, inlet->store, &inlet->walk.next);
    struct payload_reader reader = {.payload = &message->payload};
    struct batch *batch = inlet->site->batch;
    walk_advance(&inlet->walk, count);
    headway_add(&inlet->headway, inlet->site, message->payload.bytes);
    if (inlet->image) {
        payload_copy(&reader, sink.data, message->payload.bytes);
        return true;
    }
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    batch_unpack(batch, &reader, sink.dtype, sink, count);
    return device_wait(batch->device, batch_end(batch), status);
}

/* A checkpoint's spans count only once the storage has vouched for them. */
static bool is_full(const struct inlet *inlet)
{
    return walk_is_over(&inlet->walk) &&
           (!load_of(inlet)->checkpoint ||
            (link_drained(inlet->source) && inlet->source->status.code == CODE_OK));
}

static void fill(struct inlet *inlet, bool *active)
{
    struct link *source = inlet->source;
    struct status failure;
    if (!store_is_backed(inlet->store)) {
        if (!store_back_slice(inlet->store, &failure))
            give_up(inlet, &failure);
    } else if (!image_is_backed(inlet->image)) {
        if (!image_back_slice(inlet->image, inlet->site->setup.host, &failure))
            give_up(inlet, &failure);
    } else if (is_full(inlet)) {
        inlet->phase = INLET_FULL;
        headway_finish(&inlet->headway, inlet->site, inlet->store->bytes, NULL, NULL);
    } else if (!source || !(source->waiting || link_drained(source))) {
        return;
    } else if (source->waiting ? take_span(inlet, source->waiting, &failure)
                               : link_fail(source, &failure)) {
        link_skip(source);
    } else {
        give_up(inlet, &failure);
    }
    *active = true;
}

bool inlet_adopt(struct inlet *inlet, struct status *status)
{
    if (inlet->phase != INLET_FULL)
        return fail(status, CODE_INTERNAL,
                    "the lead adopted a state that this shard had not loaded");
    const Wire__Record *record = load_of(inlet)->record;
    struct store *store = inlet->store;
    /* A rule expects zeros in a moment that it has not written. */
    for (size_t i = 0; i < store->model.count; i++)
        inlet->adopted[i] = inlet->image ? ARRAYS_MOMENTS | record->arrays.data[i]
                                         : ARRAYS_MOMENTS & (uint8_t)~record->arrays.data[i];
    tallies_adopt(&store->tallies, record);
    inlet->copying =
        (struct copying){store, inlet->image, true, store_walk(store, inlet->adopted), 0};
    walk_start(&inlet->copying.walk);
    inlet->phase = INLET_ADOPTING;
    return true;
}

bool inlet_poll(struct inlet *inlet, bool *active, struct status *status)
{
    if (inlet->phase == INLET_FILLING)
        fill(inlet, active);
    if (inlet->phase != INLET_ADOPTING)
        return true;
    *active = true;
    if (!copying_advance(&inlet->copying, inlet->site->batch, status))
        return false;
    if (!copying_is_busy(&inlet->copying))
        inlet_clear(inlet, NULL);
    return true;
}
