#include "server/shard/partition.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"

enum {
    APPLYING_NOTICE_PERIOD_MS = 250
};

struct partition *partition_new(const Wire__Create *create, uint64_t epoch,
                                struct param_store *params, struct shard_context *context,
                                struct status *status)
{
    struct partition *partition = calloc(1, sizeof *partition);
    if (!partition) {
        status_set_memory(status);
        return NULL;
    }
    text_format(partition->name, sizeof partition->name, "%s", create->job);
    partition->epoch = epoch;
    partition->context = context;
    partition->params = params;
    struct optimizer_store *optimizer = &partition->optimizer;
    *optimizer = (struct optimizer_store){.params = params, .host = context->setup.host};
    partition->export = (struct state_export){.context = context,
                                              .params = params,
                                              .optimizer = optimizer,
                                              .keeps_spare = create->saved_often,
                                              .span_cache.mode = create->difference_mode};
    partition->import =
        (struct state_import){.context = context, .params = params, .optimizer = optimizer};
    partition->orders_end = &partition->orders;
    if (!round_init(&partition->round, params, context, create->difference_mode, status)) {
        partition_free(partition, status);
        return NULL;
    }
    partition->round.job = partition->name;
    partition->round.optimizer = optimizer;
    return partition;
}

static void free_sessions(struct session **sessions, size_t count, const struct status *reason)
{
    for (size_t i = 0; i < count; i++)
        session_free(sessions[i], reason);
    free(sessions);
}

static struct message *take_order(struct partition *partition)
{
    struct message *order = partition->orders;
    partition->orders = order->next;
    if (!partition->orders)
        partition->orders_end = &partition->orders;
    return order;
}

void partition_free(struct partition *partition, const struct status *reason)
{
    /* The device may still be using the sessions' regions and the round's memory. */
    struct status ignored;
    device_wait(partition->params->device, partition->round.mark, &ignored);
    while (partition->orders)
        message_free(take_order(partition));
    free_sessions(partition->sessions, partition->session_count, reason);
    state_export_clear(&partition->export, reason);
    state_import_clear(&partition->import, reason);
    round_free(&partition->round);
    optimizer_store_free(&partition->optimizer);
    free(partition);
}

/* ---- Orders from the lead */

void partition_add_order(struct partition *partition, struct message *order)
{
    /* The orders that follow a CommitLoad name the job by its new epoch. */
    if (message_frame(order)->body_case == WIRE__FRAME__BODY_COMMIT_LOAD)
        partition->epoch = message_frame(order)->commit_load->epoch;
    order->next = NULL;
    *partition->orders_end = order;
    partition->orders_end = &order->next;
}

/* Takes the member's session out of the partition's list, or makes one if the member is new. */
static struct session *take_or_make_session(struct partition *partition, const Wire__Member *member,
                                            struct status *status)
{
    for (size_t i = 0; i < partition->session_count; i++) {
        struct session *session = partition->sessions[i];
        if (session && session->id == member->session) {
            partition->sessions[i] = NULL;
            return session;
        }
    }
    return session_new(member, partition->params, status);
}

/* Fills `sessions` with one for each member that `open` lists. A failure leaves the rest NULL. */
static bool list_sessions(struct partition *partition, const Wire__Open *open,
                          struct session **sessions, struct status *status)
{
    for (size_t i = 0; i < open->n_members; i++) {
        const Wire__Member *member = open->members[i];
        sessions[i] = take_or_make_session(partition, member, status);
        if (!sessions[i])
            return false;
        sessions[i]->sitting_out = member->sitting_out;
        sessions[i]->absent = open->store && member->rank != open->storing_rank;
    }
    return true;
}

/* Gives up any undecided round, and opens `round_id` with the members that `open` lists. The
 * sessions of all other trainers end. */
static bool on_open(struct partition *partition, struct round_id round_id, const Wire__Open *open,
                    struct status *status)
{
    size_t count = open->n_members;
    if (count > MAX_TRAINERS)
        return fail(status, CODE_INVALID, "the lead opened a round with too many members");
    /* The device may still be reading regions and setting flags for the old round. */
    if (!device_wait(partition->params->device, partition->round.mark, status))
        return false;

    struct session **sessions = calloc(count + 1, sizeof(struct session *));
    bool listed = sessions ? list_sessions(partition, open, sessions, status) : fail_memory(status);

    struct status removed;
    status_set(&removed, CODE_ABORTED, "this trainer is no longer a member of the job");
    free_sessions(partition->sessions, partition->session_count, &removed);
    partition->sessions = sessions;
    partition->session_count = sessions ? count : 0;
    if (!listed)
        return false;
    return round_open(&partition->round, round_id, sessions, count, status);
}

/* Makes the loaded state the job's. Its epoch is new, so every session ends. */
static bool on_commit_load(struct partition *partition, const Wire__CommitLoad *commit,
                           struct status *status)
{
    const Wire__Open no_members = WIRE__OPEN__INIT;
    if (!on_open(partition, (struct round_id){.epoch = commit->epoch}, &no_members, status))
        return false;
    return state_import_commit(&partition->import, status);
}

static bool check_round_is_open(const struct round *round, const Wire__Frame *frame,
                                struct status *status)
{
    if (!round_id_equal(frame_round_id(frame), round->round_id))
        return fail_unexpected(status, frame, "for a round that is not open");
    return true;
}

static bool on_decision(struct round *round, const Wire__Frame *frame, struct status *status)
{
    /* The lead repeats its last decision to a shard that reconnects, which may have it already. */
    if (round_id_compare(frame_round_id(frame), round->round_id) < 0)
        return true;
    if (!check_round_is_open(round, frame, status) || !decision_check_final(frame, status))
        return false;
    return round_on_decision(round, frame->decision, status);
}

/* Carries out an order, and either frees the message or hands it on. */
static bool on_order(struct partition *partition, struct message *order, struct status *status)
{
    const Wire__Frame *frame = message_frame(order);
    bool ok = false;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_SNAPSHOTS:
        state_export_on_snapshots(&partition->export, order);
        return true;
    case WIRE__FRAME__BODY_SAVE:
        state_export_on_save(&partition->export, order);
        return true;
    case WIRE__FRAME__BODY_LOAD:
        state_import_on_load(&partition->import, partition->name, order);
        return true;
    case WIRE__FRAME__BODY_PLAN:
        if (!check_round_is_open(&partition->round, frame, status))
            break;
        if (round_on_plan(&partition->round, order, status))
            return true;
        break;
    case WIRE__FRAME__BODY_OPEN:
        ok = on_open(partition, frame_round_id(frame), frame->open, status);
        break;
    case WIRE__FRAME__BODY_DECISION:
        ok = on_decision(&partition->round, frame, status);
        break;
    case WIRE__FRAME__BODY_COMMIT_LOAD:
        ok = on_commit_load(partition, frame->commit_load, status);
        break;
    default:
        status_set_unexpected(status, frame, "from the lead");
    }
    message_free(order);
    return ok;
}

/* ---- Messages from trainers
 *
 * A handler that is not ready for a message leaves it on the link, which holds the trainer back,
 * and sees it again at the next poll. A handler fails if the trainer has broken the protocol. */

static void consume_message(struct session *session, bool *active)
{
    link_skip(session->link);
    *active = true;
}

static bool on_push(struct partition *partition, size_t index, bool *active, struct status *status)
{
    struct session *session = partition->sessions[index];
    struct round *round = &partition->round;
    int comparison = round_id_compare(frame_round_id(link_peek(session->link)), round->round_id);
    /* A push to a past round is dropped, and a push to a future one waits for the lead's Open. */
    if (comparison < 0) {
        consume_message(session, active);
        return true;
    }
    if (comparison > 0 || (!session->region && round_is_sending_mean(round)))
        return true;

    size_t first = round->contributions[index].buckets;
    enum push_outcome outcome = round_add_push(round, index, session->link->waiting, status);
    struct payload_layout layout = round_push_layout(round, index);
    partition->context->counts.received_bytes[session_transport(session)] +=
        payload_layout_bytes(&layout, first, round->contributions[index].buckets);
    if (outcome == PUSH_TAKEN)
        consume_message(session, active);
    else if (outcome == PUSH_PARTLY_TAKEN)
        *active = true;
    return outcome != PUSH_REFUSED;
}

/* A StatePush waits until the round has room for the state. One of a past round is dropped. */
static bool on_state_push(struct partition *partition, size_t index, bool *active,
                          struct status *status)
{
    struct session *session = partition->sessions[index];
    struct round *round = &partition->round;
    const struct message *message = session->link->waiting;
    const Wire__StatePush *push = message_frame(message)->state_push;
    int comparison = round_id_compare(frame_round_id(message_frame(message)), round->round_id);
    if (comparison > 0 || (comparison == 0 && !round_is_ready_for_state(round)))
        return true;

    struct payload payload = message->payload;
    struct iovec slot = {.iov_len = push->ring_bytes};
    if (push->ring_bytes > 0) {
        if (!session->ring.shm || push->ring_bytes > SHM_RING_SLOT_BYTES || payload.bytes > 0)
            return fail_unexpected(status, message_frame(message),
                                   "for a ring that is not there, or is smaller");
        slot.iov_base = shm_ring_take_slot(&session->ring);
        payload = (struct payload){&slot, 1, slot.iov_len, NULL};
    }
    if (comparison == 0 && !round_add_state(round, index, push->first_byte, &payload, status))
        return false;
    Wire__Transport transport =
        slot.iov_base ? WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY : WIRE__TRANSPORT__TRANSPORT_GRPC;
    partition->context->counts.received_bytes[transport] += payload.bytes;
    if (slot.iov_base) {
        Wire__RingSlotFreed freed = WIRE__RING_SLOT_FREED__INIT;
        frame_send(session->link, (struct round_id){0}, &freed.base, NULL);
    }
    consume_message(session, active);
    return true;
}

static void on_pull(const struct round *round, struct session *session, bool *active)
{
    struct round_id wanted = frame_round_id(link_peek(session->link));
    /* A pull waits until every decision that the trainer knows of has been applied. No later step
     * can change the weights while they are being sent, because it needs this member's push. */
    if (round_id_compare(wanted, round->round_id) > 0 || round->phase == ROUND_APPLYING)
        return;
    if (wanted.epoch == round->round_id.epoch && wanted.step == round->round_id.step) {
        struct weight_cursor cursor = {.kind = CURSOR_PULLED_WEIGHTS, .round_id = wanted};
        session_begin_sending(session, cursor, 0);
    }
    consume_message(session, active);
}

static bool on_trainer_message(struct partition *partition, size_t index, bool *active,
                               struct status *status)
{
    struct session *session = partition->sessions[index];
    const Wire__Frame *frame = link_peek(session->link);
    if (session->phase == SESSION_SHM_OFFERED) {
        if (frame->body_case != WIRE__FRAME__BODY_PATH)
            return fail_unexpected(status, frame, "in place of Path");
        if (!session_on_path(session, frame->path, status))
            return false;
        consume_message(session, active);
        return true;
    }
    if (frame->body_case == WIRE__FRAME__BODY_ACKNOWLEDGEMENT) {
        *active = true;
        return differences_on_acknowledgement(&partition->round, session, status);
    }
    if (frame->body_case != WIRE__FRAME__BODY_PUSH && frame->body_case != WIRE__FRAME__BODY_PULL &&
        frame->body_case != WIRE__FRAME__BODY_STATE_PUSH)
        return fail_unexpected(status, frame, "in place of Push or Pull");

    /* A trainer may hear of a decision before this shard does, so it may be one step ahead. */
    uint64_t step = partition->round.round_id.step;
    if (frame->step > step + 1)
        return fail(status, CODE_OUT_OF_RANGE,
                    "step %" PRIu64 " is out of range: the job is at step %" PRIu64
                    "; send the step that the lead names",
                    frame->step, step);
    if (session_is_sending(session) || frame->step > step)
        return true;

    if (frame->body_case == WIRE__FRAME__BODY_PUSH)
        return on_push(partition, index, active, status);
    if (frame->body_case == WIRE__FRAME__BODY_STATE_PUSH) {
        /* A trainer that never read the answers would otherwise fill the shard with them. */
        return !link_has_room(session->link) || on_state_push(partition, index, active, status);
    }
    on_pull(&partition->round, session, active);
    return true;
}

/* Sends a member its next message of final weights, if one is due and its link has room. */
static bool send_final_weights(struct round *round, struct session *session, bool *active,
                               uint64_t *sent_bytes, struct status *status)
{
    size_t first = session->cursor.next;
    size_t limit = round_final_buckets(round);
    if (limit > session->cursor.end)
        limit = session->cursor.end;
    if (first >= limit || !link_has_room(session->link))
        return true;
    *active = true;
    if (differences_send(round, session, &limit, sent_bytes))
        return true;
    bool ok = session_send_weights(session, round->batch, limit, status);
    struct payload_layout layout = session_cursor_layout(session);
    *sent_bytes += payload_layout_bytes(&layout, first, session->cursor.next);
    return ok;
}

/* Sends a member its next message of final weights, and its next message of early weights. */
static bool send_weights(struct partition *partition, size_t index, bool *active,
                         struct status *status)
{
    struct session *session = partition->sessions[index];
    struct round *round = &partition->round;
    uint64_t *sent_bytes = &partition->context->counts.sent_bytes[session_transport(session)];
    if (!send_final_weights(round, session, active, sent_bytes, status))
        return false;
    return early_weights_send(round, index, active, sent_bytes, status);
}

/* Receives from and sends to a member that has a link. A failure expels only that member. */
static bool poll_session(struct partition *partition, size_t index, bool *active,
                         struct status *status)
{
    struct session *session = partition->sessions[index];
    struct link *link = session->link;
    if (link->ended && link->status.code != CODE_CANCELLED && link->status.code != CODE_OK) {
        *status = link->status;
        return false;
    }
    /* The shard does not report a trainer that has simply gone. The lead notices that for itself,
     * and can say more about the cause. */
    if (link->ended || link_at_eof(link)) {
        session_close(session, NULL);
        return true;
    }
    if (link->waiting && !on_trainer_message(partition, index, active, status))
        return false;
    return !session->link || send_weights(partition, index, active, status);
}

/* Closes a member's link, and has the lead expel it from the job. */
static void report_member_fault(struct partition *partition, struct session *session,
                                const struct status *fault)
{
    log_line(&partition->context->setup.log, LOG_WARNING, "job '%s': rank %u: %s", partition->name,
             session->rank, fault->message);
    Wire__Error error = error_from_status(fault);
    Wire__FaultReport report = WIRE__FAULT_REPORT__INIT;
    report.session = session->id;
    report.error = &error;
    frame_send(partition->context->lead, (struct round_id){.epoch = partition->epoch}, &report.base,
               NULL);
    session_close(session, fault);
}

void partition_poll_dead_trainers(struct partition *partition)
{
    for (size_t i = 0; i < partition->session_count; i++) {
        struct session *session = partition->sessions[i];
        bool orphaned =
            session->link && session->region && shm_is_orphaned(region_shm(session->region));
        /* A region must be found orphaned twice in a row. That gives a trainer that is leaving in
         * good order the time to tell the lead first. */
        if (orphaned && session->was_orphaned) {
            struct status death;
            status_set(&death, CODE_UNAVAILABLE, "its process has ended");
            report_member_fault(partition, session, &death);
        }
        session->was_orphaned = orphaned;
    }
}

/* ---- Polling */

/* Returns whether the device is partway through the param store, so that the next order must wait.
 */
static bool is_busy(const struct partition *partition)
{
    return round_is_busy(&partition->round) || state_export_is_busy(&partition->export) ||
           partition->import.phase == STATE_IMPORT_COMMITTING;
}

/* Keeps the lead told of an update that takes long. */
static void report_applying(struct partition *partition, uint64_t now_ms)
{
    Wire__Applying applying = WIRE__APPLYING__INIT;
    applying.finished = partition->round.phase != ROUND_APPLYING;
    bool is_due;
    if (applying.finished) {
        is_due = partition->has_sent_applying;
        partition->applying_notice_ms = 0;
    } else {
        is_due = partition->applying_notice_ms && now_ms >= partition->applying_notice_ms;
        if (is_due || !partition->applying_notice_ms)
            partition->applying_notice_ms = now_ms + APPLYING_NOTICE_PERIOD_MS;
    }
    if (!is_due)
        return;
    partition->has_sent_applying = !applying.finished;
    frame_send(partition->context->lead, (struct round_id){.epoch = partition->epoch},
               &applying.base, NULL);
}

bool partition_poll(struct partition *partition, uint64_t now_ms, bool *active,
                    struct status *status)
{
    while (partition->orders && !is_busy(partition)) {
        *active = true;
        if (!on_order(partition, take_order(partition), status))
            return false;
    }
    for (size_t i = 0; i < partition->session_count; i++) {
        struct session *session = partition->sessions[i];
        struct status fault;
        if (session->link && !poll_session(partition, i, active, &fault))
            report_member_fault(partition, session, &fault);
    }
    if (!round_advance(&partition->round, partition->context->lead, active, status))
        return false;
    report_applying(partition, now_ms);
    /* Sleeping would add much to a short wait for the device, and nothing to a long update. */
    if (round_is_busy(&partition->round) && !partition->has_sent_applying)
        *active = true;
    if (!state_export_poll(&partition->export, active, status))
        return false;
    return state_import_poll(&partition->import, active, status);
}
