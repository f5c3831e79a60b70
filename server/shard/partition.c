#include "server/shard/partition.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"

struct partition *partition_new(const char *name, uint64_t epoch, struct param_store *params,
                                struct shard_context *context, struct status *status)
{
    struct partition *partition = calloc(1, sizeof *partition);
    if (!partition) {
        status_set_memory(status);
        return NULL;
    }
    text_format(partition->name, sizeof partition->name, "%s", name);
    partition->epoch = epoch;
    partition->context = context;
    partition->params = params;
    partition->export = (struct state_export){.context = context, .params = params};
    partition->import = (struct state_import){.context = context, .params = params};
    partition->orders_end = &partition->orders;
    if (round_init(&partition->round, params, context->batch, status))
        return partition;
    partition_free(partition, status);
    return NULL;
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
    struct status ignored;
    device_wait(partition->params->device, partition->round.mark, &ignored);
    while (partition->orders)
        message_free(take_order(partition));
    free_sessions(partition->sessions, partition->session_count, reason);
    state_export_clear(&partition->export, reason);
    state_import_clear(&partition->import, reason);
    round_free(&partition->round);
    free(partition);
}

void partition_add_order(struct partition *partition, struct message *order)
{
    if (message_frame(order)->body_case == WIRE__FRAME__BODY_COMMIT_LOAD)
        partition->epoch = message_frame(order)->commit_load->epoch;
    order->next = NULL;
    *partition->orders_end = order;
    partition->orders_end = &order->next;
}

/* Moves the member's seat out of the part, or makes one. */
static struct session *attach_session(struct partition *partition, const Wire__Member *member,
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

static bool open_round(struct partition *partition, struct round_id round_id,
                       const Wire__Open *open, struct status *status)
{
    size_t count = open->n_members;
    if (count > MAX_TRAINERS)
        return fail(status, CODE_INVALID, "the lead opened a round with too many members");
    /* The device may still be reading regions and setting flags for the round that this replaces.
     */
    if (!device_wait(partition->params->device, partition->round.mark, status))
        return false;
    struct session **sessions = calloc(count + 1, sizeof(struct session *));
    bool ok = sessions || fail_memory(status);
    for (size_t i = 0; ok && i < count; i++) {
        sessions[i] = attach_session(partition, open->members[i], status);
        ok = sessions[i] != NULL;
        if (ok) {
            sessions[i]->sitting_out = open->members[i]->sitting_out;
            sessions[i]->absent = open->store && open->members[i]->rank != open->storing_rank;
        }
    }
    struct status gone;
    status_set(&gone, CODE_ABORTED, "this trainer is no longer a member of the job");
    free_sessions(partition->sessions, partition->session_count, &gone);
    partition->sessions = sessions;
    partition->session_count = sessions ? count : 0;
    return ok && round_session(&partition->round, round_id, sessions, count, status);
}

/* A Plan or a Decision. */
static bool on_round_order(struct round *round, struct message *order, struct status *status)
{
    const Wire__Frame *frame = message_frame(order);
    if (frame->body_case == WIRE__FRAME__BODY_DECISION &&
        round_id_compare(frame_round_id(frame), round->round_id) < 0)
        return true; /* a reminder */
    if (!round_id_equal(frame_round_id(frame), round->round_id))
        return fail_unexpected(status, frame, "for a round that is not open");
    if (frame->body_case == WIRE__FRAME__BODY_DECISION)
        return decision_check_final(frame, status) && round_decide(round, frame->decision, status);
    return round_set_plan(round, order, status);
}

static bool on_order(struct partition *partition, struct message *order, struct status *status)
{
    const Wire__Frame *frame = message_frame(order);
    bool ok;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_SNAPSHOTS:
        state_export_set_snapshots(&partition->export, order);
        return true;
    case WIRE__FRAME__BODY_SAVE:
        state_export_save(&partition->export, order);
        return true;
    case WIRE__FRAME__BODY_LOAD:
        state_import_load(&partition->import, partition->name, order);
        return true;
    case WIRE__FRAME__BODY_COMMIT_LOAD:
        ok = open_round(partition, (struct round_id){.epoch = frame->commit_load->epoch},
                        &(Wire__Open)WIRE__OPEN__INIT, status) &&
             state_import_commit(&partition->import, status);
        break;
    case WIRE__FRAME__BODY_OPEN:
        ok = open_round(partition, frame_round_id(frame), frame->open, status);
        break;
    default:
        ok = on_round_order(&partition->round, order, status);
    }
    if (order != partition->round.plan)
        message_free(order);
    return ok;
}

static enum push_outcome add_push(struct partition *partition, size_t index, struct status *status)
{
    const struct session *session = partition->sessions[index];
    size_t first = partition->round.contributions[index].buckets;
    enum push_outcome outcome =
        round_add_push(&partition->round, index, session->link->waiting, status);
    struct payload_layout payload_layout = round_payload_layout(&partition->round, index);
    partition->context->counts.received_bytes[session_transport(session)] +=
        payload_layout_bytes(&payload_layout, first, partition->round.contributions[index].buckets);
    return outcome;
}

static bool cursor(struct partition *partition, size_t index, bool *active, struct status *status)
{
    struct session *session = partition->sessions[index];
    uint64_t *sent = &partition->context->counts.sent_bytes[session_transport(session)];
    size_t first = session->cursor.next;
    bool ok = session_send_weights(session, partition->round.batch,
                                   round_published(&partition->round), active, status);
    struct payload_layout payload_layout = session_payload_layout(session);
    *sent += payload_layout_bytes(&payload_layout, first, session->cursor.next);
    return ok && early_weights_send(&partition->round, index, active, sent, status);
}

/* A trainer's frame can outrun the lead's word of the round, but by one step at most. */
static enum push_outcome on_request(struct partition *partition, size_t index,
                                    struct status *status)
{
    struct session *session = partition->sessions[index];
    struct round *round = &partition->round;
    const Wire__Frame *frame = link_peek(session->link);
    if (frame->step > round->round_id.step + 1) {
        status_set(status, CODE_OUT_OF_RANGE,
                   "step %" PRIu64 " is out of range: the job is at step %" PRIu64
                   "; send the step that the lead names",
                   frame->step, round->round_id.step);
        return PUSH_REFUSED;
    }
    if (session_is_owed(session) || frame->step > round->round_id.step)
        return PUSH_EARLY;
    int order = round_id_compare(frame_round_id(frame), round->round_id);
    if (frame->body_case == WIRE__FRAME__BODY_PUSH) {
        if (order != 0)
            return order < 0 ? PUSH_TAKEN : PUSH_EARLY;
        if (!session->region && round_is_sending_mean(round))
            return PUSH_EARLY;
        return add_push(partition, index, status);
    }
    /* A pull waits for any decision that the trainer knows of. The step cannot move while it is
     * fed, since the next needs this member's push. */
    if (order > 0 || round->phase == ROUND_APPLYING)
        return PUSH_EARLY;
    if (frame->epoch == round->round_id.epoch && frame->step == round->round_id.step)
        session_owe(session, (struct weight_cursor){.round_id = frame_round_id(frame)}, 0);
    return PUSH_TAKEN;
}

static enum push_outcome on_frame(struct partition *partition, size_t index, struct status *status)
{
    struct session *session = partition->sessions[index];
    const Wire__Frame *frame = link_peek(session->link);
    bool invited = session->phase == SESSION_SHM_OFFERED;
    if (invited && frame->body_case == WIRE__FRAME__BODY_PATH)
        return session_choose_path(session, frame->path, status) ? PUSH_TAKEN : PUSH_REFUSED;
    if (!invited &&
        (frame->body_case == WIRE__FRAME__BODY_PUSH || frame->body_case == WIRE__FRAME__BODY_PULL))
        return on_request(partition, index, status);
    status_set_unexpected(status, frame, invited ? "in place of Path" : "in place of Push or Pull");
    return PUSH_REFUSED;
}

/* Cuts a member off, and has the lead put it out of the job. */
static void report_fault(struct partition *partition, struct session *session,
                         const struct status *status)
{
    log_line(&partition->context->setup.log, LOG_WARNING, "job '%s': rank %u: %s", partition->name,
             session->rank, status->message);
    Wire__Error error = error_from_status(status);
    Wire__FaultReport fault_report = WIRE__FAULT_REPORT__INIT;
    fault_report.session = session->id;
    fault_report.error = &error;
    frame_send(partition->context->lead, (struct round_id){.epoch = partition->epoch},
               &fault_report.base, NULL);
    session_hang_up(session, status);
}

/* It takes two looks, so that one that is simply leaving has said so to the lead first. */
void partition_watch_trainers(struct partition *partition)
{
    for (size_t i = 0; i < partition->session_count; i++) {
        struct session *session = partition->sessions[i];
        bool orphaned =
            session->link && session->region && shm_is_orphaned(region_shm(session->region));
        struct status death;
        if (orphaned && session->orphaned) {
            status_set(&death, CODE_UNAVAILABLE, "its process has ended");
            report_fault(partition, session, &death);
        }
        session->orphaned = orphaned;
    }
}

static bool serve_session(struct partition *partition, size_t index, bool *active,
                          struct status *status)
{
    struct session *session = partition->sessions[index];
    struct link *link = session->link;
    if (link->ended && link->status.code != CODE_CANCELLED && link->status.code != CODE_OK) {
        *status = link->status;
        return false;
    }
    /* The lead learns of a trainer's death for itself, and says more about it than this could. */
    if (link->ended || link_drained(link)) {
        session_hang_up(session, NULL);
        return true;
    }
    enum push_outcome outcome = link->waiting ? on_frame(partition, index, status) : PUSH_EARLY;
    if (outcome == PUSH_TAKEN)
        link_skip(link);
    *active |= outcome == PUSH_TAKEN || outcome == PUSH_BEGUN;
    return outcome != PUSH_REFUSED && cursor(partition, index, active, status);
}

static bool is_busy(const struct partition *partition)
{
    return round_is_busy(&partition->round) || state_export_is_busy(&partition->export) ||
           partition->import.phase == STATE_IMPORT_COMMITTING;
}

bool partition_poll(struct partition *partition, bool *active, struct status *status)
{
    while (partition->orders && !is_busy(partition)) {
        *active = true;
        if (!on_order(partition, take_order(partition), status))
            return false;
    }
    for (size_t i = 0; i < partition->session_count; i++) {
        struct status fault;
        if (partition->sessions[i]->link && !serve_session(partition, i, active, &fault))
            report_fault(partition, partition->sessions[i], &fault);
    }
    return round_advance(&partition->round, partition->context->lead, active, status) &&
           state_export_poll(&partition->export, active, status) &&
           state_import_poll(&partition->import, active, status);
}
