#include "server/core/lead/reading.h"

#include <stdlib.h>

#include "common/text.h"
#include "kernels/record.h"

enum {
    /* For a step or a turn, and then for each span. */
    FIRST_PATIENCE_MS = 1800000,
    PATIENCE_MS = 60000,
};

static bool call_shards(struct reading *reading, struct status *status)
{
    const struct cluster *cluster = reading->duty.cluster;
    Wire__Fetch fetch = WIRE__FETCH__INIT;
    fetch.ticket = reading->hold.ticket;
    fetch.arrays = (ProtobufCBinaryData){reading->record->n_tensors, reading->arrays};
    fetch.first = reading->first;
    fetch.count = reading->count;
    return courier_open(&reading->courier, &cluster->setup.dialler, cluster->addresses, &fetch.base,
                        status);
}

static bool call_storage(struct reading *reading, struct status *status)
{
    struct opening *opening = &reading->opening;
    Wire__Record record = *reading->record;
    record.arrays.data = reading->arrays;
    record.map = NULL;
    reading->courier.walk.map = NULL;
    walk_start(&reading->courier.walk);
    Wire__Errand errand =
        errand_of(WIRE__ERRAND__KIND__KIND_READ, record.job, opening_checkpoint(opening)->id);
    errand.writer = record.source->writer;
    errand.record = &record;
    link_close(opening->errand, NULL);
    opening->errand = storage_run(&reading->duty.cluster->setup.storage, &errand, status);
    return opening->errand != NULL;
}

static bool begin(struct reading *reading, const Wire__Record *record, struct status *status)
{
    const struct hold *hold = &reading->hold;
    reading->record = record;
    reading->rule = rule_find(record->rule, status);
    reading->arrays = calloc(record->n_tensors, 1);
    if (!reading->arrays)
        return fail_memory(status);
    for (size_t i = 0; i < record->n_tensors; i++)
        if (!hold->only || *hold->only == i)
            reading->arrays[i] = hold->only ? hold->arrays : hold->arrays & record->arrays.data[i];
    struct walk *walk = &reading->courier.walk;
    *walk = walk_of(record);
    walk->arrays = reading->arrays;
    walk->first = reading->first;
    walk->count = reading->count;
    if (!(hold->record ? call_shards(reading, status) : call_storage(reading, status)))
        return false;
    reading->deadline_ms = reading->duty.cluster->now_ms + PATIENCE_MS;
    reading->style->begin(reading);
    return true;
}

static bool await_record(struct reading *reading, bool *active, struct status *status)
{
    struct cluster *cluster = reading->duty.cluster;
    struct opening *opening = &reading->opening;
    if (opening->errand && !opening_poll(opening, cluster, active, status))
        return false;
    if (opening->record || reading->hold.record) {
        *active = true;
        return begin(reading,
                     opening->record ? message_frame(opening->record)->record
                                     : message_record(reading->hold.record),
                     status);
    }
    if (cluster->now_ms < reading->deadline_ms)
        return true;
    char late[WAITING_TEXT_BYTES] = "the checkpoint storage";
    if (reading->hold.job)
        hold_explain(&reading->hold, late);
    return fail(status, CODE_DEADLINE, "the read waited %d s for %s; try again",
                FIRST_PATIENCE_MS / 1000, late);
}

static bool check_deadline(const struct reading *reading, struct status *status)
{
    if (reading->duty.cluster->now_ms < reading->deadline_ms)
        return true;
    char late[600] = "the checkpoint storage";
    if (!link_has_room(reading->duty.link))
        text_format(late, sizeof late, "the reader");
    else if (reading->hold.record)
        courier_name_next(&reading->courier, late, sizeof late);
    return fail(status, CODE_DEADLINE, "the read waited %d s for %s; try again", PATIENCE_MS / 1000,
                late);
}

/* False when there is no more to pass, with `status` untouched if all of it has been. */
static bool pass_span(struct reading *reading, bool *active, struct status *status)
{
    struct walk *walk = &reading->courier.walk;
    struct link *errand = reading->opening.errand;
    if (!errand && (walk_is_over(walk) || !courier_check(&reading->courier, status)))
        return false;
    if (errand && link_drained(errand))
        return !(walk_is_over(walk) && errand->status.code == CODE_OK) && link_fail(errand, status);
    struct link *source = errand ? errand : courier_link(&reading->courier);
    if (!source->waiting || !link_has_room(reading->duty.link))
        return check_deadline(reading, status);
    uint64_t count = walk_check(walk, source->waiting, DTYPE_F32, status);
    if (count == 0)
        return false;
    reading->style->pass(reading, &source->waiting->payload);
    walk_advance(walk, count);
    link_skip(source);
    hold_renew(&reading->hold);
    reading->deadline_ms = reading->duty.cluster->now_ms + PATIENCE_MS;
    *active = true;
    return true;
}

static bool poll_reading(struct duty *duty, bool *active)
{
    struct reading *reading = (struct reading *)duty;
    if (reading->hold.failure.code != CODE_OK) {
        duty->failure = reading->hold.failure;
        return false;
    }
    return reading->record ? pass_span(reading, active, &duty->failure)
                           : await_record(reading, active, &duty->failure);
}

static void clear_reading(struct duty *duty)
{
    struct reading *reading = (struct reading *)duty;
    courier_close(&reading->courier);
    opening_clear(&reading->opening);
    hold_release(&reading->hold);
    message_free(reading->hold.record);
    free(reading->arrays);
}

struct reading *reading_new(struct cluster *cluster, const struct reading_style *style,
                            struct link *link, struct status *status)
{
    static const struct duty_kind kind = {sizeof(struct reading), poll_reading, clear_reading};
    struct reading *reading = duty_new(cluster, &kind, link, status);
    if (reading) {
        reading->style = style;
        reading->deadline_ms = cluster->now_ms + FIRST_PATIENCE_MS;
    }
    return reading;
}
