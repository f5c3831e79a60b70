#include "server/shard/session.h"

#include <stdlib.h>

#include "common/base/bits.h"

struct session *session_new(const Wire__Member *member, struct param_store *params,
                            struct status *status)
{
    struct wire_dtypes dtypes = {(enum dtype)member->gradient_dtype,
                                 (enum dtype)member->weight_dtype};
    if (!wire_dtypes_check(dtypes, status))
        return NULL;
    struct session *session = malloc(sizeof *session + bits_bytes(params->layout.bucket_count));
    if (!session) {
        status_set_memory(status);
        return NULL;
    }
    *session = (struct session){
        .id = member->session, .rank = member->rank, .dtypes = dtypes, .params = params};
    return session;
}

void session_hang_up(struct session *session, const struct status *status)
{
    link_close(session->link, status);
    session->link = NULL;
    session->phase = SESSION_CLOSED;
    pending_payload_cancel(&session->ahead, session->params->device);
}

void session_free(struct session *session, const struct status *status)
{
    if (!session)
        return;
    session_hang_up(session, status);
    region_free(session->region);
    free(session);
}

void session_offer_shm(struct session *session, struct link *link, struct ticket ticket)
{
    session->link = link;
    session->ticket = ticket;
    session->phase = SESSION_SHM_OFFERED;
}

static void drop_region(struct session *session)
{
    region_free(session->region);
    session->region = NULL;
}

void session_offer_region(struct session *session, uint32_t shard,
                          const struct fd_passing *fd_passing)
{
    struct region_setup setup = {&session->params->model, session->dtypes, session->params->device,
                                 fd_passing->on_device};
    struct status status = {0};
    uint64_t word;
    drop_region(session);
    session->region = region_adopt(&setup, fd_passing->descriptor, &status);
    if (session->region && !(region_read_probe(session->region, shard, &word, &status) &&
                             region_write_probe(session->region, shard, ~word, &status)))
        drop_region(session);
    Wire__Mapped mapped = WIRE__MAPPED__INIT;
    mapped.refusal = status.message;
    frame_send(session->link, (struct round_id){0}, &mapped.base, NULL);
}

bool session_choose_path(struct session *session, const Wire__Path *path, struct status *status)
{
    if (path->transport == WIRE__TRANSPORT__TRANSPORT_GRPC) {
        drop_region(session);
        if (!param_store_reserve_sums(session->params, status))
            return false;
    } else if (!session->region || path->transport != region_transport(session->region)) {
        return fail(status, CODE_INVALID,
                    "transport %d has not been set up; pass a region first, or choose gRPC",
                    (int)path->transport);
    }
    session->phase = SESSION_ATTACHED;
    return true;
}

void session_owe(struct session *session, struct weight_cursor cursor, size_t early)
{
    session->cursor = cursor;
    session->cursor.end = session->params->layout.bucket_count - early;
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.kind = WIRE__WEIGHTS__KIND__KIND_CONFIRMATION;
    weights.buckets = early;
    if (early > 0 && session->link)
        frame_send(session->link, cursor.round_id, &weights.base, NULL);
}

struct operand session_weights(const struct session *session, const struct tensor_range *range)
{
    enum dtype dtype =
        tensor_dtype(session->params->model.tensors[range->tensor], session->dtypes.weight);
    return region_range(session->region, REGION_WEIGHTS, range, dtype);
}

static struct operand locate_fed(const void *context, const struct tensor_range *range)
{
    const struct session *session = context;
    return session->cursor.mean ? param_store_sum(session->params, range)
                                : param_store_master(session->params, range);
}

/* Copies a slice of the feed to the region, and says at which bucket it ended. A mean goes where
 * the gradient was, since the trainer's weights may live in the other slot. */
static bool fill_region(const struct session *session, struct batch *batch, size_t limit,
                        size_t *end, struct status *status)
{
    const struct shard_layout *layout = &session->params->layout;
    struct payload_layout payload_layout = session_payload_layout(session);
    enum region_area area = session->cursor.mean ? REGION_PUSH : REGION_WEIGHTS;
    batch_begin(batch, (struct operation){.kind = OPERATION_COMBINE});
    for (*end = session->cursor.next; *end < limit && !batch_is_ample(batch); ++*end) {
        for (size_t i = layout->buckets[*end]; i < layout->buckets[*end + 1]; i++) {
            const struct tensor_range *range = &layout->ranges[i];
            if (!payload_layout_has(&payload_layout, range))
                continue;
            batch_add(batch, range->count);
            batch_source(batch, locate_fed(session, range));
            batch_sink(batch, region_range(session->region, area, range,
                                           payload_layout_dtype(&payload_layout, range)));
        }
    }
    return device_wait(batch->device, batch_end(batch), status);
}

bool session_send_weights(struct session *session, struct batch *batch, size_t limit, bool *fed,
                          struct status *status)
{
    struct weight_cursor *cursor = &session->cursor;
    limit = limit < cursor->end ? limit : cursor->end;
    if (!session->link || cursor->next >= limit || !link_has_room(session->link))
        return true;
    struct payload_layout payload_layout = session_payload_layout(session);
    size_t end =
        session->region ? limit : payload_layout_message_end(&payload_layout, cursor->next, limit);
    if (session->region && !cursor->in_region && !fill_region(session, batch, limit, &end, status))
        return false;
    Wire__Weights weights = WIRE__WEIGHTS__INIT;
    weights.first_bucket = cursor->next;
    weights.buckets = end - cursor->next;
    cursor->next = end;
    *fed = true;
    if (session->region) {
        frame_send(session->link, cursor->round_id, &weights.base, NULL);
        return true;
    }
    struct sending sending = {session->link,   cursor->round_id,
                              &payload_layout, {locate_fed, session, &session->params->refcount},
                              &session->ahead, limit};
    return batch_send(batch, &sending, &weights.base, weights.first_bucket, end, status);
}
