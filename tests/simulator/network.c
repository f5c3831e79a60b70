#include "tests/simulator/network.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/wire/methods.h"
#include "tests/simulator/packet.h"

enum {
    CONNECTIONS = 256,
    BACKOFF_MS = 100,
    YOUTH_MS = 200,
};

struct end {
    struct link link;
    struct connection *connection;
    struct end *peer;
    struct process *owner; /* NULL until the call is accepted */
    STAILQ_HEAD(, packet) outbox;
    struct packet *stale;  /* kept, to be sent again */
    struct message *inbox; /* behind the waiting one */
    struct message **inbox_end;
    bool closed;
    bool finishing;   /* no more follow those in the outbox */
    bool exhausted;   /* nor those in the inbox */
    uint64_t ends_ms; /* when it learns that the connection is cut */
};

struct connection {
    struct end dialler;
    struct end acceptor;
    const struct rpc_method *method;
    char address[sizeof((struct process *)0)->address];
    bool patient;
    bool local;
    bool spared;
    bool cut;
    uint64_t opened_ms;
    uint64_t due_ms;
};

static struct {
    struct connection pool[CONNECTIONS];
    struct connection *list[CONNECTIONS]; /* those in use come first */
    size_t count;
    uint64_t due_ms;
    uint32_t answers_to_lose;
    uint64_t parted_until_ms[PROCESSES][PROCESSES];
} network;

static void stir(struct connection *connection, uint64_t due_ms)
{
    connection->due_ms = earlier(connection->due_ms, due_ms);
    network.due_ms = earlier(network.due_ms, due_ms);
}

static uint64_t draw_latency_ms(const struct connection *connection)
{
    if (connection->local)
        return 0;
    return draw(one_in(32) ? 30 : world.setting.latency_ms);
}

/* ---- Ending */

static void drop_outbox(struct end *end)
{
    while (!STAILQ_EMPTY(&end->outbox)) {
        struct packet *packet = STAILQ_FIRST(&end->outbox);
        STAILQ_REMOVE_HEAD(&end->outbox, entry);
        packet_free(packet);
    }
    end->link.backlog_bytes = 0;
}

static void drop_inbox(struct end *end)
{
    for (struct message *next; end->inbox; end->inbox = next) {
        next = end->inbox->next;
        message_free(end->inbox);
    }
    end->inbox_end = &end->inbox;
}

/* What was in flight is lost, unless by luck it arrives before the news. */
static void cut_end(struct end *end, enum code code, const char *reason, uint64_t delay_ms)
{
    if (one_in(2))
        drop_outbox(end->peer);
    if (end->link.ended)
        return;
    end->link.status.code = code;
    stpcpy(end->link.status.message, reason);
    end->ends_ms = world.now_ms + delay_ms;
    stir(end->connection, end->ends_ms);
}

static void cut(struct connection *connection, uint32_t most_delay_ms)
{
    if (connection->cut)
        return;
    connection->cut = true;
    most_delay_ms = connection->local ? 0 : most_delay_ms;
    cut_end(&connection->dialler, CODE_UNAVAILABLE, "Socket closed", draw(most_delay_ms + 1));
    cut_end(&connection->acceptor, CODE_CANCELLED, "the connection closed",
            draw(most_delay_ms + 1));
}

/* As gRPC's carrier does with a message that it has no memory for. */
static void abandon(struct end *end, const struct status *status)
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

static uint64_t weight(const struct packet *packet)
{
    bool bulky = world.setting.narrow && packet->payload.bytes > 0;
    return bulky ? LINK_ROOM_BYTES : 1 + packet->payload.bytes;
}

static void post(struct end *end, struct packet *packet)
{
    packet->due_ms = world.now_ms + draw_latency_ms(end->connection);
    STAILQ_INSERT_TAIL(&end->outbox, packet, entry);
    end->link.backlog_bytes += weight(packet);
    if (!link_has_room(&end->link))
        note(SEEN_NO_ROOM);
    stir(end->connection, packet->due_ms);
}

/* These are the frames that the protocol drops once their round is past. */
static void repeat(struct end *end, const Wire__Frame *frame, const struct payload *payload)
{
    Wire__Frame__BodyCase kind = frame->body_case;
    bool to_shard = end->connection->method == &METHOD_FOLLOW;
    if (kind != WIRE__FRAME__BODY_PUSH && kind != WIRE__FRAME__BODY_READY &&
        kind != WIRE__FRAME__BODY_VOTE && !(kind == WIRE__FRAME__BODY_DECISION && to_shard))
        return;
    if (!end->stale) {
        end->stale = packet_new(&frame->base, payload);
        if (end->stale)
            packet_settle(end->stale);
    } else if (end->stale->round_id.epoch == frame->epoch &&
               round_id_compare(end->stale->round_id, frame_round_id(frame)) < 0 && one_in(2)) {
        note(SEEN_STALE);
        post(end, end->stale);
        end->stale = NULL;
    }
}

static bool is_answer(const struct end *end, const Wire__Frame *frame)
{
    if (!frame || frame->body_case != WIRE__FRAME__BODY_DECISION ||
        end->connection->method != &METHOD_CONTROL)
        return false;
    return frame->decision->n_calls > 0 || frame->decision->goal == WIRE__GOAL__GOAL_REDUCE ||
           frame->decision->goal == WIRE__GOAL__GOAL_STORE;
}

static void carrier_send(struct link *link, const ProtobufCMessage *body,
                         const struct payload *payload)
{
    struct end *end = (struct end *)link;
    struct connection *connection = end->connection;
    const Wire__Frame *frame = body->descriptor == &wire__frame__descriptor ? (void *)body : NULL;
    if (network.answers_to_lose > 0 && is_answer(end, frame) && one_in(2)) {
        network.answers_to_lose--;
        cut(connection, 40);
    }
    if (world.tracing)
        packet_trace(end->owner, end->peer->owner ? end->peer->owner->name : connection->address,
                     body, connection->cut);
    if (frame && end->owner->sent)
        end->owner->sent(end->owner, frame);
    if (connection->cut || end->peer->closed)
        return;
    struct packet *packet = packet_new(body, payload);
    if (!packet) {
        struct status status;
        status_set_memory(&status);
        abandon(end, &status);
        return;
    }
    post(end, packet);
    end->finishing = end == &connection->dialler && !connection->method->streams_requests;
    if (frame && world.setting.repeats)
        repeat(end, frame, payload);
}

static void carrier_taken(struct link *link)
{
    struct end *end = (struct end *)link;
    if (end->inbox || end->exhausted || !STAILQ_EMPTY(&end->peer->outbox))
        stir(end->connection, world.now_ms);
}

static void carrier_close(struct link *link, const struct status *status)
{
    struct end *end = (struct end *)link;
    struct connection *connection = end->connection;
    struct packet *packet;
    STAILQ_FOREACH (packet, &end->outbox, entry)
        packet_settle(packet);
    end->closed = true;
    drop_inbox(end);
    drop_outbox(end->peer);
    stir(connection, world.now_ms);
    if (end == &connection->dialler) {
        cut(connection, world.setting.latency_ms);
        return;
    }
    trace(end->owner->name, "ends %s's call of %s: %d %s", end->peer->owner->name,
          strrchr(connection->method->path, '/') + 1, status->code, status->message);
    if (end->owner->hung_up)
        end->owner->hung_up(end->peer->owner, connection->method, status);
    if (connection->cut)
        return;
    end->finishing = true;
    if (!end->peer->link.ended) {
        end->peer->link.status.code = status->code;
        stpcpy(end->peer->link.status.message, status->message);
    }
}

/* ---- Dialling */

static void open_end(struct connection *connection, struct end *end, struct end *peer)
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
                          const struct rpc_method *method, bool patient)
{
    if (network.count == CONNECTIONS) {
        violate("%s makes a call while %d are open", from->name, CONNECTIONS);
        return NULL;
    }
    struct connection *connection = network.list[network.count++];
    *connection = (struct connection){.method = method, .patient = patient, .due_ms = NEVER};
    stpcpy(connection->address, address);
    open_end(connection, &connection->dialler, &connection->acceptor);
    open_end(connection, &connection->acceptor, &connection->dialler);
    connection->dialler.owner = from;
    connection->opened_ms = world.now_ms + draw_latency_ms(connection);
    stir(connection, connection->opened_ms);
    return &connection->dialler.link;
}

static void establish(struct connection *connection, struct process *listener)
{
    connection->opened_ms = world.now_ms;
    connection->acceptor.owner = listener;
    process_wake(listener);
    listener->accept(listener, &connection->acceptor.link, connection->method);
}

struct link *network_join(struct process *from, struct process *to, const struct rpc_method *method)
{
    struct link *link = network_dial(from, "", method, false);
    if (link) {
        ((struct end *)link)->connection->local = true;
        establish(((struct end *)link)->connection, to);
    }
    return link;
}

static void try_connecting(struct connection *connection)
{
    const uint64_t *parted_until_ms = network.parted_until_ms[connection->dialler.owner->index];
    for (size_t i = 0; i < world.process_count; i++) {
        if (strcmp(world.processes[i]->address, connection->address) != 0)
            continue;
        uint64_t due_ms = later(connection->opened_ms, parted_until_ms[i]);
        if (due_ms > world.now_ms)
            stir(connection, due_ms);
        else
            establish(connection, world.processes[i]);
        return;
    }
    if (!connection->patient)
        cut(connection, world.setting.latency_ms);
}

void network_announce(void)
{
    for (size_t i = 0; i < network.count; i++) {
        struct connection *connection = network.list[i];
        if (!connection->acceptor.owner) {
            connection->opened_ms = world.now_ms + draw(BACKOFF_MS);
            stir(connection, connection->opened_ms);
        }
    }
}

void network_finish(struct link *link)
{
    ((struct end *)link)->finishing = true;
    stir(((struct end *)link)->connection, world.now_ms);
}

void network_spare(struct link *link)
{
    ((struct end *)link)->connection->spared = true;
}

/* ---- Moving messages */

static void transmit(struct end *from)
{
    struct end *to = from->peer;
    for (struct packet *packet; (packet = STAILQ_FIRST(&from->outbox)) && !to->link.ended;) {
        if (packet->due_ms > world.now_ms) {
            stir(from->connection, packet->due_ms);
            return;
        }
        if (weight(packet) == LINK_ROOM_BYTES && (to->inbox || to->link.waiting))
            return;
        STAILQ_REMOVE_HEAD(&from->outbox, entry);
        from->link.backlog_bytes -= weight(packet);
        if (packet->payload.bytes > 0 && !from->closed)
            process_wake(from->owner);
        struct message *message = packet_open(packet);
        *to->inbox_end = message;
        to->inbox_end = &message->next;
    }
    to->exhausted = from->finishing && !from->connection->cut;
}

static void deliver(struct end *end)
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
        stir(end->connection, end->ends_ms);
}

static void advance(struct connection *connection)
{
    struct end *dialler = &connection->dialler;
    struct end *acceptor = &connection->acceptor;
    connection->due_ms = NEVER;
    if (!acceptor->owner && !connection->cut)
        try_connecting(connection);
    if (!acceptor->owner) {
        deliver(dialler);
        return;
    }
    uint64_t until_ms = network.parted_until_ms[dialler->owner->index][acceptor->owner->index];
    if (until_ms > world.now_ms && !connection->local) {
        stir(connection, until_ms);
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
    return connection->acceptor.owner && !connection->local && !connection->cut &&
           !(connection->spared && !world.rough && world.now_ms - connection->opened_ms < YOUTH_MS);
}

bool network_break(bool all)
{
    const struct connection *chosen = NULL;
    uint32_t seen = 0;
    for (size_t i = 0; i < network.count; i++) {
        uint32_t stake = network.list[i]->method == &METHOD_FOLLOW ? 3 : 1;
        if (is_breakable(network.list[i]) && draw(seen += stake) < stake)
            chosen = network.list[i];
    }
    for (size_t i = 0; chosen && i < network.count; i++) {
        struct connection *connection = network.list[i];
        if (!is_breakable(connection) ||
            (all ? connection->dialler.owner != chosen->dialler.owner : connection != chosen))
            continue;
        trace("network", "breaks %s's call of %s to %s", connection->dialler.owner->name,
              strrchr(connection->method->path, '/') + 1, connection->acceptor.owner->name);
        cut(connection, world.rough && one_in(4) ? 2 * LEASE_MS : 40);
    }
    return chosen != NULL;
}

void network_lose_answer(void)
{
    network.answers_to_lose++;
}

void network_sever(const struct process *process)
{
    uint32_t most_delay_ms = one_in(8) ? 2 * LEASE_MS : 10; /* its machine may have gone too */
    for (size_t i = 0; i < network.count; i++)
        if (network.list[i]->dialler.owner == process || network.list[i]->acceptor.owner == process)
            cut(network.list[i], most_delay_ms);
}

void network_partition(const struct process *a, const struct process *b, uint64_t until_ms)
{
    trace("network", "parts %s from %s for %" PRIu64 " ms", a->name, b->name,
          until_ms - world.now_ms);
    network.parted_until_ms[a->index][b->index] = until_ms;
    network.parted_until_ms[b->index][a->index] = until_ms;
}

void network_begin(void)
{
    for (size_t i = 0; i < CONNECTIONS; i++)
        network.list[i] = &network.pool[i];
    network.due_ms = NEVER;
    network.answers_to_lose = 0;
    memset(network.parted_until_ms, 0, sizeof network.parted_until_ms);
}

void network_end(void)
{
    while (network.count > 0) {
        require(is_over(network.list[0]), "a link of %s was never closed",
                network.list[0]->method->path);
        recycle(0);
    }
}
