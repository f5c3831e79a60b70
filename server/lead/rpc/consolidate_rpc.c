/* Consolidate: one whole state of a job, or of a checkpoint, as StateParts. */
#include "common/model/record.h"
#include "server/lead/job_table.h"
#include "server/lead/rpc/handlers.h"
#include "server/lead/rpc/read_proxy.h"
#include "server/lead/rpc/report.h"
#include "stepwell/v1/state.pb-c.h"

static void send_header(const struct read_proxy *proxy)
{
    Wire__Map map;
    Wire__Record model_part = record_without_optimizer_state(proxy->record, &map);
    const Wire__Record *record = proxy->pin.optimizer_state ? proxy->record : &model_part;
    Wire__StateHeader header = WIRE__STATE_HEADER__INIT;
    header.job = record->job;
    header.rule = record_first_rule(record)->name;
    header.step = record->step;
    header.skipped_steps = record->skipped_steps;
    header.tensors = (uint32_t)record->n_tensors;
    header.progress = record->progress;
    header.cursor = record->cursor;
    Wire__StatePart part = WIRE__STATE_PART__INIT;
    part.part_case = WIRE__STATE_PART__PART_HEADER;
    part.header = &header;
    link_send(proxy->pending.link, &part.base, NULL);
    report_tensors(proxy->pending.link, record, proxy->pin.arrays, true);
}

static void send_span(const struct read_proxy *proxy, const struct payload *payload)
{
    const struct span *span = &proxy->stream.iter.next;
    Wire__Elements elements = WIRE__ELEMENTS__INIT;
    elements.tensor = proxy->record->tensors[span->tensor]->name;
    if (span->array > 0)
        elements.moment = array_name(record_rule(proxy->record, span->tensor), span->array);
    elements.first = span->first;
    Wire__StatePart part = WIRE__STATE_PART__INIT;
    part.part_case = WIRE__STATE_PART__PART_ELEMENTS;
    part.elements = &elements;
    link_send(proxy->pending.link, &part.base, payload);
}

bool consolidate_rpc_accept(struct cluster *cluster, struct link *link, struct status *status)
{
    static const struct read_proxy_format format = {NULL, send_header, send_span};
    const Wire__ConsolidateRequest *request = link_peek(link);
    bool needs_job = !request->checkpoint || !*request->job;
    struct job *job = needs_job ? job_table_find(cluster, request->job, status) : NULL;
    if (needs_job && !job)
        return false;
    /* A reader that names a later step may wait for a job that has no weights yet. */
    if (!request->checkpoint && (request->min_step == 0 || job_has_failed(job)) &&
        !job_check_readable(job, status))
        return false;
    struct read_proxy *proxy = read_proxy_new(cluster, &format, link, status);
    if (!proxy)
        return false;
    proxy->pin.min_step = request->min_step;
    proxy->pin.arrays = request->weights_only ? ARRAYS_WEIGHTS : ARRAYS_WEIGHTS | ARRAYS_MOMENTS;
    proxy->pin.optimizer_state = !request->weights_only;
    if (request->checkpoint)
        manifest_fetch_begin(&proxy->fetch, cluster, job ? job->name : request->job,
                             request->checkpoint, NULL, &proxy->pending.failure);
    else
        snapshot_pin_begin(&proxy->pin, job);
    return true;
}
