#include "server/shard/shard.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/shard/partition.h"
#include "server/shared/accept_queue.h"

enum {
    /* The least that one which is retiring waits to reach the lead, and for any word from it. */
    UNREACHED_TIMEOUT_MS = 2000,
    SILENCE_TIMEOUT_MS = 15000,
    WATCH_MS = 100,
};

struct shard {
    struct shard_context context;
    uint64_t process;
    bool following;
    bool answered; /* the lead has spoken on this link */
    struct status lost;
    enum {
        SERVING,
        DRAINING,
        DRAINED
    } phase;
    uint64_t stop_by_ms;
    uint64_t heard_ms;
    uint64_t watched_ms;
    uint64_t polled_ms;
    struct status unsaved;
    struct accept_queue accept_queue;
    LIST_HEAD(, partition) partitions;
    struct param_store *shelved; /* of jobs that are gone, until the network lets go of them */
};

struct shard *shard_new(const struct shard_setup *setup)
{
    struct shard *shard = calloc(1, sizeof *shard);
    struct batch *batch = batch_new(setup->device);
    if (!shard || !batch) {
        free(shard);
        free(batch);
        return NULL;
    }
    shard->context.setup = *setup;
    shard->context.batch = batch;
    shard->process = setup->entropy.next(setup->entropy.context);
    return shard;
}

static void shelve(struct shard *shard, struct param_store *params)
{
    params->next = shard->shelved;
    shard->shelved = params;
}

static void reap(struct shard *shard)
{
    for (struct param_store **place = &shard->shelved; *place;) {
        struct param_store *params = *place;
        if (param_store_is_lent(params)) {
            place = &params->next;
        } else {
            *place = params->next;
            param_store_free(params);
        }
    }
}

static void drop_partition(struct shard *shard, struct partition *partition,
                           const struct status *reason)
{
    LIST_REMOVE(partition, entry);
    shelve(shard, partition->params);
    partition_free(partition, reason);
    reap(shard);
}

void shard_stop(struct shard *shard)
{
    status_set(&shard->lost, CODE_UNAVAILABLE, "the shard was stopped");
    accept_queue_clear(&shard->accept_queue, &shard->lost);
    for (struct partition *partition = LIST_FIRST(&shard->partitions), *next; partition;
         partition = next) {
        next = LIST_NEXT(partition, entry);
        drop_partition(shard, partition, &shard->lost);
    }
    link_close(shard->context.lead, &shard->lost);
    shard->context.lead = NULL;
    shard->following = false;
}

static void ask_to_drain(const struct shard *shard)
{
    Wire__Drain retire = WIRE__DRAIN__INIT;
    if (shard->stop_by_ms > shard->polled_ms)
        retire.timeout_ms = shard->stop_by_ms - shard->polled_ms;
    if (shard->context.lead && shard->phase == DRAINING)
        frame_send(shard->context.lead, (struct round_id){0}, &retire.base, NULL);
}

void shard_drain(struct shard *shard, uint64_t now_ms)
{
    if (shard->phase != SERVING)
        return;
    shard->phase = DRAINING;
    shard->heard_ms = shard->polled_ms = now_ms;
    shard->stop_by_ms = now_ms + shard->context.setup.stop_ms;
    ask_to_drain(shard);
}

const struct status *shard_drained(const struct shard *shard)
{
    return shard->phase == DRAINED ? &shard->unsaved : NULL;
}

/* Only the lead knows what its parts are worth, so without it there is nothing to be saved. */
static void poll_drain(struct shard *shard, uint64_t now_ms)
{
    bool reached = shard->following && shard->answered;
    bool hopeful = reached && shard->context.setup.storage.call;
    uint64_t timeout_ms = hopeful                                      ? SILENCE_TIMEOUT_MS
                          : reached || !LIST_EMPTY(&shard->partitions) ? UNREACHED_TIMEOUT_MS
                                                                       : 0;
    if (shard->phase != DRAINING || now_ms - shard->heard_ms < timeout_ms)
        return;
    bool has_unsaved = !LIST_EMPTY(&shard->partitions) && shard->context.setup.storage.call;
    if (has_unsaved && !shard->context.setup.final && now_ms < shard->stop_by_ms)
        return;
    if (has_unsaved)
        status_set(&shard->unsaved, CODE_UNAVAILABLE,
                   "the lead does not answer; unless it has saved the jobs, they will go back to "
                   "their checkpoints");
    shard->phase = DRAINED;
}

void shard_free(struct shard *shard)
{
    if (!shard)
        return;
    shard_stop(shard);
    reap(shard);
    free(shard->context.batch);
    free(shard);
}

void shard_follow(struct shard *shard, struct link *lead)
{
    link_close(shard->context.lead, NULL);
    shard->context.lead = lead;
    shard->following = true;
    shard->answered = false;
    uint64_t epochs[2 * MAX_JOBS];
    Wire__RegisterShard registration = WIRE__REGISTER_SHARD__INIT;
    registration.epochs = epochs;
    const struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry)
        if (registration.n_epochs < sizeof epochs / sizeof *epochs)
            epochs[registration.n_epochs++] = partition->epoch;
    registration.process = shard->process;
    registration.protocol = PROTOCOL_VERSION;
    registration.shard = shard->context.setup.index;
    registration.shards = shard->context.setup.shards;
    registration.address = shard->context.setup.address;
    registration.device = shard->context.setup.device->description;
    registration.gpu = shard->context.setup.device->gpu;
    const struct storage *storage = &shard->context.setup.storage;
    registration.has_storage = storage->call != NULL;
    registration.storage_id = storage->id;
    registration.storage_failure = storage->failure ? storage->failure : "";
    frame_send(lead, (struct round_id){0}, &registration.base, NULL);
    ask_to_drain(shard);
}

const struct status *shard_lead_lost(const struct shard *shard)
{
    return shard->following ? NULL : &shard->lost;
}

bool shard_is_calling(const struct shard *shard)
{
    return shard->following && !shard->answered && shard->context.lead->backlog_bytes > 0;
}

struct shard_counts shard_count(const struct shard *shard)
{
    struct shard_counts counts = shard->context.counts;
    const struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry)
        counts.held_bytes += partition->params->bytes;
    return counts;
}

size_t shard_doings(const struct shard *shard, struct trace_state *states, size_t most)
{
    static const enum trace_phase phases[] = {
        [ROUND_GATHERING] = TRACE_GATHERING,
        [ROUND_MEASURING] = TRACE_MEASURING,
        [ROUND_VOTED] = TRACE_VOTED,
        [ROUND_APPLYING] = TRACE_APPLYING,
    };
    size_t count = 0;
    const struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry)
        if (count < most)
            states[count++] = (struct trace_state){partition->name, partition->round.round_id,
                                                   phases[partition->round.phase]};
    return count;
}

static void count_time(struct shard *shard, uint64_t now_ms)
{
    bool applying = false;
    const struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry)
        applying |= partition->round.phase == ROUND_APPLYING;
    shard->context.counts.applying_ms += applying ? now_ms - shard->polled_ms : 0;
    shard->polled_ms = now_ms;
}

void shard_accept(struct shard *shard, struct link *link)
{
    accept_queue_add(&shard->accept_queue, link, 0);
}

static struct session *find_session(const struct shard *shard,
                                    bool (*matches)(const struct session *session, const void *key),
                                    const void *key)
{
    const struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry)
        for (size_t i = 0; i < partition->session_count; i++)
            if (matches(partition->sessions[i], key))
                return partition->sessions[i];
    return NULL;
}

static bool has_id(const struct session *session, const void *id)
{
    return session->id == *(const uint64_t *)id;
}

static bool awaits_region(const struct session *session, const void *key)
{
    return session->phase == SESSION_SHM_OFFERED && ticket_equal(&session->ticket, key);
}

void shard_offer_region(struct shard *shard, const struct fd_passing *fd_passing)
{
    struct session *session = find_session(shard, awaits_region, &fd_passing->ticket);
    if (session)
        session_offer_region(session, shard->context.setup.index, fd_passing);
    struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry)
        state_export_offer_ring(&partition->export, fd_passing);
}

static bool admit_trainer(struct shard *shard, struct link *link, const Wire__Attach *attach)
{
    struct status status;
    struct session *session = find_session(shard, has_id, &attach->session);
    if (!session)
        return false;
    if (session->phase != SESSION_DETACHED) {
        status_set(&status, CODE_EXISTS,
                   "rank %u is attached to shard %u already; each shard must advertise an address "
                   "of its own",
                   session->rank, shard->context.setup.index);
        link_close(link, &status);
        return true;
    }
    link_skip(link);
    session_offer_shm(session, link, shard_context_offer_shm(&shard->context, link));
    return true;
}

static bool admit_stream(struct shard *shard, struct link *link, const Wire__Frame *frame)
{
    bool fetches = frame->body_case == WIRE__FRAME__BODY_FETCH;
    struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry) {
        if (fetches && state_export_has_ticket(&partition->export, frame->fetch->ticket))
            state_export_fetch(&partition->export, link);
        else if (!fetches && state_import_awaits(&partition->import, frame->upload->ticket))
            state_import_accept_upload(&partition->import, link);
        else
            continue;
        return true;
    }
    return false;
}

/* A caller that is unknown is left waiting: it may have heard from the lead before this shard did.
 */
static bool admit(void *shard, struct link *link, int purpose)
{
    (void)purpose;
    const Wire__Frame *frame = link_peek(link);
    struct status status;
    if (frame->body_case == WIRE__FRAME__BODY_FETCH)
        return admit_stream(shard, link, frame);
    if (link_check_writer(link, &status)) {
        if (frame->body_case == WIRE__FRAME__BODY_ATTACH)
            return admit_trainer(shard, link, frame->attach);
        if (frame->body_case == WIRE__FRAME__BODY_UPLOAD)
            return admit_stream(shard, link, frame);
        status_set_unexpected(&status, frame, "in place of Attach");
    }
    link_close(link, &status);
    return true;
}

static void create_partition(struct shard *shard, const Wire__Frame *frame)
{
    const Wire__Create *create = frame->create;
    struct status status = {0};
    struct param_store *params =
        param_store_new(create, shard->context.setup.index, shard->context.setup.device,
                        shard->context.setup.budget, &status);
    struct partition *partition =
        params ? partition_new(create->job, frame->epoch, params, &shard->context, &status) : NULL;
    Wire__Error error = error_from_status(&status);
    Wire__Created created = WIRE__CREATED__INIT;
    if (partition) {
        LIST_INSERT_HEAD(&shard->partitions, partition, entry);
        partition->export.keeps_spare = create->saved_often;
        created.bytes = params->bytes;
    } else {
        log_line(&shard->context.setup.log, LOG_WARNING, "job '%s': %s", create->job,
                 status.message);
        created.error = &error;
        if (params)
            shelve(shard, params);
    }
    frame_send(shard->context.lead, frame_round_id(frame), &created.base, NULL);
}

static struct partition *find_partition(const struct shard *shard, uint64_t epoch)
{
    struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry)
        if (partition->epoch == epoch)
            return partition;
    return NULL;
}

static void on_lead(struct shard *shard, struct message *message)
{
    const Wire__Frame *frame = message_frame(message);
    struct partition *partition = find_partition(shard, frame->epoch);
    struct status status;
    switch (frame->body_case) {
    case WIRE__FRAME__BODY_OPEN:
    case WIRE__FRAME__BODY_PLAN:
    case WIRE__FRAME__BODY_DECISION:
    case WIRE__FRAME__BODY_SNAPSHOTS:
    case WIRE__FRAME__BODY_SAVE:
    case WIRE__FRAME__BODY_LOAD:
    case WIRE__FRAME__BODY_COMMIT_LOAD:
        if (!partition)
            break;
        partition_add_order(partition, message);
        return;
    case WIRE__FRAME__BODY_CREATE:
        if (!partition)
            create_partition(shard, frame);
        break;
    case WIRE__FRAME__BODY_DROP:
        status_set(&status, CODE_ABORTED, "the job is gone");
        if (partition)
            drop_partition(shard, partition, &status);
        break;
    case WIRE__FRAME__BODY_DRAIN_PENDING:
        break;
    case WIRE__FRAME__BODY_DRAINED:
        shard->phase = DRAINED;
        if (frame->drained->error)
            status_from_error(&shard->unsaved, frame->drained->error);
        break;
    default:
        status_set_unexpected(&shard->lost, frame, "from the lead");
        shard->following = false;
    }
    message_free(message);
}

static void abandon_partition(struct shard *shard, struct partition *partition,
                              const struct status *status)
{
    log_line(&shard->context.setup.log, LOG_ERROR, "job '%s' is lost: %s", partition->name,
             status->message);
    Wire__Error error = error_from_status(status);
    Wire__FaultReport fault_report = WIRE__FAULT_REPORT__INIT;
    fault_report.error = &error;
    frame_send(shard->context.lead, (struct round_id){.epoch = partition->epoch},
               &fault_report.base, NULL);
    drop_partition(shard, partition, status);
}

static void watch_trainers(struct shard *shard, uint64_t now_ms)
{
    if (now_ms - shard->watched_ms < WATCH_MS)
        return;
    shard->watched_ms = now_ms;
    struct partition *partition;
    LIST_FOREACH (partition, &shard->partitions, entry)
        partition_watch_trainers(partition);
}

bool shard_poll(struct shard *shard, uint64_t now_ms)
{
    bool active = false;
    struct link *lead = shard->context.lead;
    for (; shard->following && lead->waiting; active = true) {
        shard->answered = true;
        shard->heard_ms = now_ms;
        on_lead(shard, link_take(lead));
    }
    if (shard->following && link_drained(lead)) {
        shard->lost = lead->status;
        shard->following = false;
    }
    count_time(shard, now_ms);
    poll_drain(shard, now_ms);
    watch_trainers(shard, now_ms);
    for (struct partition *partition = LIST_FIRST(&shard->partitions), *next; partition;
         partition = next) {
        next = LIST_NEXT(partition, entry);
        struct status status;
        if (!partition_poll(partition, &active, &status))
            abandon_partition(shard, partition, &status);
    }
    reap(shard);
    return accept_queue_poll(&shard->accept_queue, now_ms, admit, shard) || active;
}
