/* Consolidate: one whole state of a job, or of a checkpoint, as StateParts. */
#include "server/core/lead/directory.h"
#include "server/core/lead/reading.h"
#include "server/core/lead/report.h"
#include "stepwell/v1/state.pb-c.h"

static void begin(const struct reading *reading)
{
    const Wire__Record *record = reading->record;
    Wire__StateHeader header = WIRE__STATE_HEADER__INIT;
    header.job = record->job;
    header.rule = record->rule;
    header.step = record->step;
    header.skipped_steps = record->skipped_steps;
    header.tensors = (uint32_t)record->n_tensors;
    header.progress = record->progress;
    Wire__StatePart part = WIRE__STATE_PART__INIT;
    part.part_case = WIRE__STATE_PART__PART_HEADER;
    part.header = &header;
    link_send(reading->duty.link, &part.base, NULL);
    report_tensors(reading->duty.link, record, reading->rule, reading->hold.arrays, true);
}

static void pass(const struct reading *reading, const struct payload *payload)
{
    const struct span *span = &reading->courier.walk.next;
    Wire__Elements elements = WIRE__ELEMENTS__INIT;
    elements.tensor = reading->record->tensors[span->tensor]->name;
    elements.moment = span->array ? reading->rule->moments[span->array - 1] : "";
    elements.first = span->first;
    Wire__StatePart part = WIRE__STATE_PART__INIT;
    part.part_case = WIRE__STATE_PART__PART_ELEMENTS;
    part.elements = &elements;
    link_send(reading->duty.link, &part.base, payload);
}

bool consolidate_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct reading_style style = {begin, pass};
    const Wire__ConsolidateRequest *request = link_peek(link);
    bool needs_job = !request->checkpoint || !*request->job;
    struct job *job = needs_job ? directory_find(cluster, request->job, status) : NULL;
    if (needs_job && !job)
        return false;
    if (!request->checkpoint && (request->min_step == 0 || job->phase == JOB_FAILED) &&
        !job_check_readable(job, status))
        return false;
    struct reading *reading = reading_new(cluster, &style, link, status);
    if (!reading)
        return false;
    reading->hold.min_step = request->min_step;
    reading->hold.arrays = request->weights_only ? ARRAYS_WEIGHTS : ARRAYS_WEIGHTS | ARRAYS_MOMENTS;
    if (request->checkpoint)
        opening_begin(&reading->opening, cluster, job ? job->name : request->job,
                      request->checkpoint, NULL, &reading->duty.failure);
    else
        hold_begin(&reading->hold, job);
    return true;
}
