#include "server/lead/rpc/read_proxy.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/model/record.h"

enum {
    /* How long a read waits for its snapshot or its manifest, and then for each span. */
    RECORD_TIMEOUT_MS = 1800000,
    SPAN_TIMEOUT_MS = 60000,
};

static bool call_shards(struct read_proxy *proxy, struct status *status)
{
    const struct cluster *cluster = proxy->pending.cluster;
    Wire__Fetch fetch = WIRE__FETCH__INIT;
    fetch.ticket = proxy->pin.ticket;
    fetch.arrays = (ProtobufCBinaryData){proxy->record->n_tensors, proxy->arrays};
    fetch.rules = proxy->record->rules;
    fetch.first = proxy->first;
    fetch.count = proxy->count;
    return state_stream_open(&proxy->stream, &cluster->setup.dialler, cluster->addresses,
                             &fetch.base, status);
}

static bool call_storage(struct read_proxy *proxy, struct status *status)
{
    struct manifest_fetch *fetch = &proxy->fetch;
    Wire__Record record = *proxy->record;
    record.arrays.data = proxy->arrays;
    record.map = NULL;
    proxy->stream.iter.map = NULL;
    span_iter_start(&proxy->stream.iter);
    Wire__StorageRequest request = storage_request_of(
        WIRE__STORAGE_REQUEST__KIND__KIND_READ, record.job, manifest_fetch_checkpoint(fetch)->id);
    request.writer = record.source->writer;
    request.record = &record;
    link_close(fetch->request, NULL);
    fetch->request = storage_call(&proxy->pending.cluster->setup.storage, &request, status);
    return fetch->request != NULL;
}

static bool begin(struct read_proxy *proxy, const Wire__Record *record, struct status *status)
{
    const struct snapshot_pin *pin = &proxy->pin;
    proxy->record = record;
    if (proxy->moment_rule && proxy->moment_rule != record_rule(record, proxy->tensor))
        return fail(status, CODE_ABORTED, "a restore has given '%s' another rule; read again",
                    record->tensors[proxy->tensor]->name);
    if (proxy->format->on_record && !proxy->format->on_record(proxy, status))
        return false;
    proxy->arrays = calloc(record->n_tensors, 1);
    if (!proxy->arrays)
        return fail_memory(status);
    size_t count = pin->optimizer_state ? record->n_tensors : record_model_count(record);
    for (size_t i = 0; i < count; i++)
        if (!pin->only_tensor || *pin->only_tensor == i)
            proxy->arrays[i] =
                pin->only_tensor ? pin->arrays : pin->arrays & record->arrays.data[i];
    struct span_iter *iter = &proxy->stream.iter;
    *iter = span_iter_from_record(record);
    iter->arrays = proxy->arrays;
    iter->first = proxy->first;
    iter->count = proxy->count;
    bool has_source = pin->record ? call_shards(proxy, status) : call_storage(proxy, status);
    if (!has_source)
        return false;
    proxy->deadline_ms = proxy->pending.cluster->now_ms + SPAN_TIMEOUT_MS;
    proxy->format->send_header(proxy);
    return true;
}

static bool await_record(struct read_proxy *proxy, bool *active, struct status *status)
{
    struct cluster *cluster = proxy->pending.cluster;
    struct manifest_fetch *fetch = &proxy->fetch;
    if (fetch->request && !manifest_fetch_poll(fetch, cluster, active, status))
        return false;
    const Wire__Record *record =
        proxy->pin.record ? message_record(proxy->pin.record) : manifest_fetch_record(fetch);
    if (record) {
        *active = true;
        return begin(proxy, record, status);
    }
    if (cluster->now_ms < proxy->deadline_ms)
        return true;
    char late[WAITING_TEXT_BYTES] = "the checkpoint storage";
    if (proxy->pin.job)
        waiting_explain_pin(&proxy->pin, late);
    return fail(status, CODE_DEADLINE, "the read waited %d s for %s; try again",
                RECORD_TIMEOUT_MS / 1000, late);
}

static bool check_deadline(const struct read_proxy *proxy, struct status *status)
{
    uint64_t now_ms = proxy->pending.cluster->now_ms;
    /* The lead itself renews a pin that waits for a long update. */
    bool was_renewed = proxy->pin.job && now_ms - proxy->pin.since_ms < SPAN_TIMEOUT_MS;
    if (now_ms < proxy->deadline_ms || was_renewed)
        return true;
    char late[600] = "the checkpoint storage";
    if (!link_has_room(proxy->pending.link))
        text_format(late, sizeof late, "the reader");
    else if (proxy->pin.record)
        state_stream_describe_shard(&proxy->stream, late, sizeof late);
    return fail(status, CODE_DEADLINE, "the read waited %d s for %s; try again",
                SPAN_TIMEOUT_MS / 1000, late);
}

/* Passes on one span, if one is waiting and the client has room. Returns false when the read is
 * over, and leaves `status` untouched if it has succeeded. */
static bool pass_span(struct read_proxy *proxy, bool *active, struct status *status)
{
    struct span_iter *iter = &proxy->stream.iter;
    struct link *request = proxy->fetch.request;
    if (!request) {
        if (span_iter_is_over(iter) || !state_stream_check(&proxy->stream, status))
            return false;
    } else if (link_at_eof(request)) {
        /* Only an OK at the end of the storage's answer vouches for what it has sent. */
        if (!span_iter_is_over(iter) || request->status.code != CODE_OK)
            link_fail(request, status);
        return false;
    }
    struct link *source = request ? request : state_stream_link(&proxy->stream);
    if (!source->waiting || !link_has_room(proxy->pending.link))
        return check_deadline(proxy, status);
    uint64_t count = span_iter_check(iter, source->waiting, DTYPE_F32, status);
    if (count == 0)
        return false;
    proxy->format->send_span(proxy, &source->waiting->payload);
    span_iter_advance(iter, count);
    link_skip(source);
    snapshot_pin_renew(&proxy->pin);
    proxy->deadline_ms = proxy->pending.cluster->now_ms + SPAN_TIMEOUT_MS;
    *active = true;
    return true;
}

static bool poll_proxy(struct pending_rpc *pending, bool *active)
{
    struct read_proxy *proxy = (struct read_proxy *)pending;
    if (proxy->pin.failure.code != CODE_OK) {
        pending->failure = proxy->pin.failure;
        return false;
    }
    return proxy->record ? pass_span(proxy, active, &pending->failure)
                         : await_record(proxy, active, &pending->failure);
}

static void clear_proxy(struct pending_rpc *pending)
{
    struct read_proxy *proxy = (struct read_proxy *)pending;
    state_stream_close(&proxy->stream);
    manifest_fetch_clear(&proxy->fetch);
    snapshot_pin_free(&proxy->pin);
    free(proxy->arrays);
}

struct read_proxy *read_proxy_new(struct cluster *cluster, const struct read_proxy_format *format,
                                  struct link *link, struct status *status)
{
    static const struct pending_rpc_kind kind = {sizeof(struct read_proxy), poll_proxy,
                                                 clear_proxy};
    struct read_proxy *proxy = pending_rpc_new(cluster, &kind, link, status);
    if (proxy) {
        proxy->format = format;
        proxy->deadline_ms = cluster->now_ms + RECORD_TIMEOUT_MS;
    }
    return proxy;
}
