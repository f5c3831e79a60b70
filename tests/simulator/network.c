#include "tests/simulator/network.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/wire/methods.h"
#include "tests/simulator/packet.h"

enum {
    MAX_CONNECTIONS = 256,
    BACKOFF_MS = 100,
    PROTECTED_MS = 200,
};

/* One end of a connection. A message goes from the sender's outbox to the receiver's inbox, and
 * from there to the receiver's link. */
struct connection_end {
    struct link link;
    struct connection *connection;
    struct connection_end *peer;
    struct process *owner; /* NULL until the call is accepted */
    STAILQ_HEAD(, packet) outbox;
    struct packet *stale;  /* a copy of an earlier frame, to be sent again */
    struct message *inbox; /* the messages behind the one that waits on the link */
    struct message **inbox_end;
    bool closed;
    bool finishing;   /* no message will follow those in the outbox */
    bool exhausted;   /* no message will follow those in the inbox */
    uint64_t ends_ms; /* when this end learns that the connection is cut */
};

struct connection {
    struct connection_end dialler;
    struct connection_end acceptor;
    const struct rpc_method *method;
    char address[sizeof((struct process *)0)->address];
    bool waits_for_ready;
    bool local;
    bool is_protected; /* from being broken, for its first PROTECTED_MS */
    bool cut;
    uint64_t opened_ms;
    uint64_t due_ms;
};

static struct {
    struct connection pool[MAX_CONNECTIONS];
    struct connection *list[MAX_CONNECTIONS]; /* those in use come first */
    size_t count;
    uint64_t due_ms;
    uint32_t answers_to_lose;
    uint64_t partitioned_until_ms[PROCESSES][PROCESSES];
} network;

/* Has network_advance() look at the connection no later than `due_ms`. */
static void schedule(struct connection *connection, uint64_t due_ms)
{
    connection->due_ms = earlier(connection->due_ms, due_ms);
    network.due_ms = earlier(network.due_ms, due_ms);
}

static uint64_t draw_latency_ms(const struct connection *connection)
{
    if (connection->local)
        return 0;
    return draw(one_in(32) ? 30 : world.scenario.latency_ms);
}

/* ---- Ending */

static void drop_outbox(struct connection_end *end)
{
    while (!STAILQ_EMPTY(&end->outbox)) {
        struct packet *packet = STAILQ_FIRST(&end->outbox);
        STAILQ_REMOVE_HEAD(&end->outbox, entry);
        packet_free(packet);
    }
    end->link.backlog_bytes = 0;
}

static void drop_inbox(struct connection_end *end)
{
    for (struct message *next; end->inbox; end->inbox = next) {
        next = end->inbox->next;
        message_free(end->inbox);
    }
    end->inbox_end = &end->inbox;
}

/* Ends the link after `delay_ms`. The messages in flight to it are lost, unless by luck they arrive
 * before then. */
static void cut_end(struct connection_end *end, enum code code, const char *reason,
                    uint64_t delay_ms)
{
    if (one_in(2))
        drop_outbox(end->peer);
    if (end->link.ended)
        return;
    end->link.status.code = code;
    stpcpy(end->link.status.message, reason);
    end->ends_ms = world.now_ms + delay_ms;
    schedule(end->connection, end->ends_ms);
}

static void cut(struct connection *connection, uint32_t max_delay_ms)
{
    if (connection->cut)
        return;
    connection->cut = true;
    max_delay_ms = connection->local ? 0 : max_delay_ms;
    cut_end(&connection->dialler, CODE_UNAVAILABLE, "Socket closed", draw(max_delay_ms + 1));
    cut_end(&connection->acceptor, CODE_CANCELLED, "the connection closed", draw(max_delay_ms + 1));
}

/* Ends the call at once, as gRPC's carrier does when it has no memory for a message. */
static void abandon(struct connection_end *end, const struct status *status)
{
    cut(end->connection, 1);
    if (end == &end->connection->acceptor)
        cut_end(end->peer, CODE_CANCELLED, "Cancelled", 1);
    drop_inbox(end);
    end->link.status = *status;
    end->link.ended = true;
    process_wake(end->owner);
}

/* ---- The carrier */

/* Returns how much of its link's room a packet takes up. */
static uint64_t backlog_of(const struct packet *packet)
{
    bool bulky = world.scenario.narrow_links && packet->payload.bytes > 0;
    return bulky ? LINK_ROOM_BYTES : 1 + packet->payload.bytes;
}

static void enqueue(struct connection_end *end, struct packet *packet)
{
    packet->due_ms = world.now_ms + draw_latency_ms(end->connection);
    STAILQ_INSERT_TAIL(&end->outbox, packet, entry);
    end->link.backlog_bytes += backlog_of(packet);
    if (!link_has_room(&end->link))
        count_event(SEEN_NO_ROOM);
    schedule(end->connection, packet->due_ms);
}

/* Keeps a copy of the frame, or sends a kept one of an earlier round again. That is done only for
 * the kinds of frame that the protocol drops once their round is past. */
static void replay_stale_frame(struct connection_end *end, const Wire__Frame *frame,
                               const struct payload *payload)
{
    Wire__Frame__BodyCase kind = frame->body_case;
    bool to_shard = end->connection->method == &METHOD_FOLLOW;
    /* A ring's slots are counted, so only a push that has none can be repeated. */
    bool is_push = kind == WIRE__FRAME__BODY_PUSH ||
                   (kind == WIRE__FRAME__BODY_STATE_PUSH && frame->state_push->ring_bytes == 0);
    if (!is_push && kind != WIRE__FRAME__BODY_READY && kind != WIRE__FRAME__BODY_VOTE &&
        !(kind == WIRE__FRAME__BODY_DECISION && to_shard))
        return;
    if (!end->stale) {
        end->stale = packet_new(&frame->base, payload);
        if (end->stale)
            packet_copy_payload(end->stale);
    } else if (end->stale->round_id.epoch == frame->epoch &&
               round_id_compare(end->stale->round_id, frame_round_id(frame)) < 0 && one_in(2)) {
        count_event(SEEN_STALE);
        enqueue(end, end->stale);
        end->stale = NULL;
    }
}

/* Returns whether the frame tells a trainer of a round that has no outcome. */
static bool is_answer(const struct connection_end *end, const Wire__Frame *frame)
{
    if (!frame || frame->body_case != WIRE__FRAME__BODY_DECISION ||
        end->connection->method != &METHOD_CONTROL)
        return false;
    return frame->decision->n_calls > 0 || frame->decision->goal == WIRE__GOAL__GOAL_REDUCE ||
           frame->decision->goal == WIRE__GOAL__GOAL_STORE;
}

static bool has_differences(const Wire__Frame *frame)
{
    return (frame->body_case == WIRE__FRAME__BODY_WEIGHTS && frame->weights->differences) ||
           (frame->body_case == WIRE__FRAME__BODY_SPAN && frame->span->difference);
}

/* Damages some differences, and counts those that are refused. */
static void watch_differences(const Wire__Frame *frame, struct packet *packet)
{
    if (frame->body_case == WIRE__FRAME__BODY_ACKNOWLEDGEMENT && frame->acknowledgement->refused)
        count_event(SEEN_DIFFERENCE_REFUSED);
    if (world.scenario.damages_differences && has_differences(frame) && packet->payload.bytes > 0 &&
        one_in(8)) {
        packet_damage(packet);
        count_event(SEEN_DIFFERENCE_DAMAGED);
    }
}

static void carrier_send(struct link *link, const ProtobufCMessage *body,
                         const struct payload *payload)
{
    struct connection_end *end = (struct connection_end *)link;
    struct connection *connection = end->connection;
    const Wire__Frame *frame = body->descriptor == &wire__frame__descriptor ? (void *)body : NULL;
    if (network.answers_to_lose > 0 && is_answer(end, frame) && one_in(2)) {
        network.answers_to_lose--;
        cut(connection, 40);
    }
    if (world.tracing)
        packet_trace(end->owner, end->peer->owner ? end->peer->owner->name : connection->address,
                     body, connection->cut);
    if (frame && end->owner->on_frame_sent)
        end->owner->on_frame_sent(end->owner, frame);
    if (connection->cut || end->peer->closed)
        return;
    struct packet *packet = packet_new(body, payload);
    if (!packet) {
        struct status status;
        status_set_memory(&status);
        abandon(end, &status);
        return;
    }
    if (frame)
        watch_differences(frame, packet);
    enqueue(end, packet);
    end->finishing = end == &connection->dialler && !connection->method->streams_requests;
    if (frame && world.scenario.replays_frames)
        replay_stale_frame(end, frame, payload);
}

static void carrier_taken(struct link *link)
{
    struct connection_end *end = (struct connection_end *)link;
    if (end->inbox || end->exhausted || !STAILQ_EMPTY(&end->peer->outbox))
        schedule(end->connection, world.now_ms);
}

static void carrier_close(struct link *link, const struct status *status)
{
    struct connection_end *end = (struct connection_end *)link;
    struct connection *connection = end->connection;
    struct packet *packet;
    STAILQ_FOREACH (packet, &end->outbox, entry)
        packet_copy_payload(packet);
    end->closed = true;
    drop_inbox(end);
    drop_outbox(end->peer);
    schedule(connection, world.now_ms);
    if (end == &connection->dialler) {
        cut(connection, world.scenario.latency_ms);
        return;
    }
    trace(end->owner->name, "ends %s's call of %s: %d %s", end->peer->owner->name,
          strrchr(connection->method->path, '/') + 1, status->code, status->message);
    if (end->owner->on_call_ended)
        end->owner->on_call_ended(end->peer->owner, connection->method, status);
    if (connection->cut)
        return;
    end->finishing = true;
    if (!end->peer->link.ended) {
        end->peer->link.status.code = status->code;
        stpcpy(end->peer->link.status.message, status->message);
    }
}

/* ---- Dialling */

static void open_end(struct connection *connection, struct connection_end *end,
                     struct connection_end *peer)
{
    static const struct link_carrier carrier = {carrier_send, carrier_taken, carrier_close};
    end->link.carrier = &carrier;
    stpcpy(end->link.peer, "a peer");
    end->connection = connection;
    end->peer = peer;
    STAILQ_INIT(&end->outbox);
    end->inbox_end = &end->inbox;
    end->ends_ms = NEVER;
}

struct link *network_dial(struct process *from, const char *address,
                          const struct rpc_method *method, bool waits_for_ready)
{
    if (network.count == MAX_CONNECTIONS) {
        report_violation("%s makes a call while %d are open", from->name, MAX_CONNECTIONS);
        return NULL;
    }
    struct connection *connection = network.list[network.count++];
    *connection =
        (struct connection){.method = method, .waits_for_ready = waits_for_ready, .due_ms = NEVER};
    stpcpy(connection->address, address);
    open_end(connection, &connection->dialler, &connection->acceptor);
    open_end(connection, &connection->acceptor, &connection->dialler);
    connection->dialler.owner = from;
    connection->opened_ms = world.now_ms + draw_latency_ms(connection);
    schedule(connection, connection->opened_ms);
    return &connection->dialler.link;
}

struct link *network_dial_when_ready(void *process, const char *address,
                                     const struct rpc_method *method)
{
    return network_dial(process, address, method, true);
}

static void establish(struct connection *connection, struct process *listener)
{
    connection->opened_ms = world.now_ms;
    connection->acceptor.owner = listener;
    process_wake(listener);
    listener->accept(listener, &connection->acceptor.link, connection->method);
}

struct link *network_connect_locally(struct process *from, struct process *to,
                                     const struct rpc_method *method)
{
    struct link *link = network_dial(from, "", method, false);
    if (link) {
        ((struct connection_end *)link)->connection->local = true;
        establish(((struct connection_end *)link)->connection, to);
    }
    return link;
}

static void try_connecting(struct connection *connection)
{
    const uint64_t *partitioned_until_ms =
        network.partitioned_until_ms[connection->dialler.owner->index];
    for (size_t i = 0; i < world.process_count; i++) {
        if (strcmp(world.processes[i]->address, connection->address) != 0)
            continue;
        uint64_t due_ms = later(connection->opened_ms, partitioned_until_ms[i]);
        if (due_ms > world.now_ms)
            schedule(connection, due_ms);
        else
            establish(connection, world.processes[i]);
        return;
    }
    if (!connection->waits_for_ready)
        cut(connection, world.scenario.latency_ms);
}

void network_on_listen(void)
{
    for (size_t i = 0; i < network.count; i++) {
        struct connection *connection = network.list[i];
        if (!connection->acceptor.owner) {
            connection->opened_ms = world.now_ms + draw(BACKOFF_MS);
            schedule(connection, connection->opened_ms);
        }
    }
}

void network_finish(struct link *link)
{
    ((struct connection_end *)link)->finishing = true;
    schedule(((struct connection_end *)link)->connection, world.now_ms);
}

void network_protect_while_new(struct link *link)
{
    ((struct connection_end *)link)->connection->is_protected = true;
}

/* ---- Moving messages */

/* Moves the packets that are due from an end's outbox to its peer's inbox. */
static void transmit(struct connection_end *from)
{
    struct connection_end *to = from->peer;
    for (struct packet *packet; (packet = STAILQ_FIRST(&from->outbox)) && !to->link.ended;) {
        if (packet->due_ms > world.now_ms) {
            schedule(from->connection, packet->due_ms);
            return;
        }
        if (backlog_of(packet) == LINK_ROOM_BYTES && (to->inbox || to->link.waiting))
            return;
        STAILQ_REMOVE_HEAD(&from->outbox, entry);
        from->link.backlog_bytes -= backlog_of(packet);
        if (packet->payload.bytes > 0 && !from->closed)
            process_wake(from->owner);
        struct message *message = packet_into_message(packet);
        *to->inbox_end = message;
        to->inbox_end = &message->next;
    }
    to->exhausted = from->finishing && !from->connection->cut;
}

/* Puts the inbox's next message on the link, and tells the link if its stream has ended. */
static void deliver(struct connection_end *end)
{
    struct link *link = &end->link;
    if (end->closed || link->ended)
        return;
    if (end->inbox && !link->waiting) {
        link->waiting = end->inbox;
        end->inbox = link->waiting->next;
        link->waiting->next = NULL;
        if (!end->inbox)
            end->inbox_end = &end->inbox;
        process_wake(end->owner);
    }
    bool dialler = end == &end->connection->dialler;
    if (end->ends_ms <= world.now_ms || (end->exhausted && !end->inbox && dialler)) {
        drop_inbox(end);
        drop_outbox(end);
        link->ended = true;
        process_wake(end->owner);
    } else if (end->exhausted && !end->inbox && !link->waiting && !link->finished) {
        link->finished = true;
        process_wake(end->owner);
    }
    if (!link->ended)
        schedule(end->connection, end->ends_ms);
}

static void advance(struct connection *connection)
{
    struct connection_end *dialler = &connection->dialler;
    struct connection_end *acceptor = &connection->acceptor;
    connection->due_ms = NEVER;
    if (!acceptor->owner && !connection->cut)
        try_connecting(connection);
    if (!acceptor->owner) {
        deliver(dialler);
        return;
    }
    uint64_t until_ms = network.partitioned_until_ms[dialler->owner->index][acceptor->owner->index];
    if (until_ms > world.now_ms && !connection->local) {
        schedule(connection, until_ms);
        return;
    }
    transmit(dialler);
    transmit(acceptor);
    deliver(dialler);
    deliver(acceptor);
}

static bool is_over(const struct connection *connection)
{
    return connection->dialler.closed &&
           (connection->acceptor.closed || !connection->acceptor.owner);
}

static void recycle(size_t index)
{
    struct connection *connection = network.list[index];
    drop_outbox(&connection->dialler);
    drop_outbox(&connection->acceptor);
    packet_free(connection->dialler.stale);
    packet_free(connection->acceptor.stale);
    network.list[index] = network.list[--network.count];
    network.list[network.count] = connection;
}

void network_advance(void)
{
    if (network.due_ms > world.now_ms)
        return;
    network.due_ms = NEVER;
    for (size_t i = network.count; i-- > 0;) {
        struct connection *connection = network.list[i];
        if (connection->due_ms > world.now_ms)
            network.due_ms = earlier(network.due_ms, connection->due_ms);
        else if (is_over(connection))
            recycle(i);
        else
            advance(connection);
    }
}

uint64_t network_due_ms(void)
{
    return network.due_ms;
}

/* ---- Faults */

static bool is_breakable(const struct connection *connection)
{
    if (!connection->acceptor.owner || connection->local || connection->cut)
        return false;
    bool is_new = world.now_ms - connection->opened_ms < PROTECTED_MS;
    return !(connection->is_protected && is_new && !world.disrupted);
}

bool network_break(bool all)
{
    const struct connection *chosen = NULL;
    uint32_t total_odds = 0;
    for (size_t i = 0; i < network.count; i++) {
        uint32_t odds = network.list[i]->method == &METHOD_FOLLOW ? 3 : 1;
        if (!is_breakable(network.list[i]))
            continue;
        total_odds += odds;
        if (draw(total_odds) < odds)
            chosen = network.list[i];
    }
    for (size_t i = 0; chosen && i < network.count; i++) {
        struct connection *connection = network.list[i];
        if (!is_breakable(connection) ||
            (all ? connection->dialler.owner != chosen->dialler.owner : connection != chosen))
            continue;
        trace("network", "breaks %s's call of %s to %s", connection->dialler.owner->name,
              strrchr(connection->method->path, '/') + 1, connection->acceptor.owner->name);
        cut(connection, world.disrupted && one_in(4) ? 2 * LEASE_MS : 40);
    }
    return chosen != NULL;
}

void network_lose_answer(void)
{
    network.answers_to_lose++;
}

void network_break_all_of(const struct process *process)
{
    uint32_t max_delay_ms = one_in(8) ? 2 * LEASE_MS : 10; /* its machine may have gone too */
    for (size_t i = 0; i < network.count; i++)
        if (network.list[i]->dialler.owner == process || network.list[i]->acceptor.owner == process)
            cut(network.list[i], max_delay_ms);
}

void network_partition(const struct process *a, const struct process *b, uint64_t until_ms)
{
    trace("network", "partitions %s from %s for %" PRIu64 " ms", a->name, b->name,
          until_ms - world.now_ms);
    network.partitioned_until_ms[a->index][b->index] = until_ms;
    network.partitioned_until_ms[b->index][a->index] = until_ms;
}

void network_begin(void)
{
    for (size_t i = 0; i < MAX_CONNECTIONS; i++)
        network.list[i] = &network.pool[i];
    network.due_ms = NEVER;
    network.answers_to_lose = 0;
    memset(network.partitioned_until_ms, 0, sizeof network.partitioned_until_ms);
}

void network_end(void)
{
    while (network.count > 0) {
        require(is_over(network.list[0]), "a link of %s was never closed",
                network.list[0]->method->path);
        recycle(0);
    }
}
