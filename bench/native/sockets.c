/* A step of SGD over plain TCP, as the mark for Stepwell's gRPC transport: no framing, no vote and
 * no recovery. Each trainer sends every shard its share of the gradient and gets the weights back.
 * The sockets are inherited, connected, in the order of the ranks or shards at their far ends. */
#include <err.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <sys/socket.h>

#include "bench/native/rig.h"
#include "common/base/limits.h"

enum {
    FIRST_SOCKET_ARGUMENT = 6,
    MAX_SOCKETS = 64,
    PIECE_ELEMENTS = 1 << 16, /* stays in the cache from its arrival until its weights leave */
};

struct plan {
    uint32_t index; /* a rank, or a shard's */
    uint64_t elements;
    uint64_t steps;
    uint32_t shards;
    int sockets[MAX_SOCKETS];
    uint32_t socket_count;
};

/* One direction of one of a trainer's connections, which has a thread to itself. */
struct flow {
    pthread_t thread;
    int socket;
    float *values;
    uint64_t count;
    bool outward;
    uint64_t steps;
    pthread_barrier_t *step_end;
};

static void send_all(int socket, const float *values, uint64_t count)
{
    const char *end = (const char *)(values + count);
    for (const char *at = (const char *)values; at < end;) {
        ssize_t moved = send(socket, at, (size_t)(end - at), MSG_NOSIGNAL);
        if (moved < 0)
            err(1, "cannot send");
        at += moved;
    }
}

static void receive_all(int socket, float *values, uint64_t count)
{
    const char *end = (const char *)(values + count);
    for (char *at = (char *)values; at < end;) {
        ssize_t moved = recv(socket, at, (size_t)(end - at), MSG_WAITALL);
        if (moved <= 0)
            errx(1, "the other end has gone");
        at += moved;
    }
}

static uint64_t shard_layout_start(const struct plan *plan, uint32_t shard)
{
    return plan->elements * shard / plan->shards;
}

static void serve_piece(const struct plan *plan, float *weights, uint64_t count)
{
    static float sum[PIECE_ELEMENTS];
    static float gradient[PIECE_ELEMENTS];
    receive_all(plan->sockets[0], sum, count);
    for (uint32_t rank = 1; rank < plan->socket_count; rank++) {
        receive_all(plan->sockets[rank], gradient, count);
        for (uint64_t i = 0; i < count; i++)
            sum[i] += gradient[i];
    }
    float rate = LEARNING_RATE / (float)plan->socket_count;
    for (uint64_t i = 0; i < count; i++)
        weights[i] -= rate * sum[i];
    for (uint32_t rank = 0; rank < plan->socket_count; rank++)
        send_all(plan->sockets[rank], weights, count);
}

static void run_shard(const struct plan *plan)
{
    uint64_t first = shard_layout_start(plan, plan->index);
    uint64_t count = shard_layout_start(plan, plan->index + 1) - first;
    float *weights = make_weights(first, count);
    for (uint64_t step = 0; step < plan->steps; step++)
        for (uint64_t at = 0; at < count; at += PIECE_ELEMENTS)
            serve_piece(plan, weights + at,
                        count - at < PIECE_ELEMENTS ? count - at : PIECE_ELEMENTS);
    free(weights);
}

static void *run_flow(void *argument)
{
    struct flow *flow = argument;
    for (uint64_t step = 0; step < flow->steps; step++) {
        if (flow->outward)
            send_all(flow->socket, flow->values, flow->count);
        else
            receive_all(flow->socket, flow->values, flow->count);
        pthread_barrier_wait(flow->step_end);
    }
    return NULL;
}

static void run_trainer(const struct plan *plan)
{
    static struct flow flows[2 * MAX_SOCKETS];
    static double ends[MAX_STEPS];
    float *weights = make_weights(0, plan->elements);
    float *gradients = make_gradients(plan->index, plan->elements);
    uint32_t flow_count = 2 * plan->socket_count;
    pthread_barrier_t step_end;
    pthread_barrier_init(&step_end, NULL, flow_count + 1);
    for (uint32_t i = 0; i < flow_count; i++) {
        uint32_t shard = i / 2;
        bool outward = i % 2 == 0;
        flows[i] = (struct flow){
            .socket = plan->sockets[shard],
            .values = (outward ? gradients : weights) + shard_layout_start(plan, shard),
            .count = shard_layout_start(plan, shard + 1) - shard_layout_start(plan, shard),
            .outward = outward,
            .steps = plan->steps,
            .step_end = &step_end,
        };
        if (pthread_create(&flows[i].thread, NULL, run_flow, &flows[i]) != 0)
            errx(1, "cannot start a thread");
    }
    for (uint64_t step = 0; step < plan->steps; step++) {
        pthread_barrier_wait(&step_end);
        ends[step] = now_seconds();
    }
    for (uint32_t i = 0; i < flow_count; i++)
        pthread_join(flows[i].thread, NULL);
    report_and_wait(ends, plan->steps, weights, plan->elements);
    free(weights);
    free(gradients);
}

int main(int count, char **arguments)
{
    if (count <= FIRST_SOCKET_ARGUMENT || count > FIRST_SOCKET_ARGUMENT + MAX_SOCKETS)
        errx(2,
             "usage: stepwell-bench-sockets trainer|shard INDEX ELEMENTS STEPS SHARDS SOCKET...\n"
             "There may be %d sockets.",
             MAX_SOCKETS);
    struct plan plan = {
        .index = (uint32_t)parse_number(arguments[2], 0, MAX_SOCKETS - 1),
        .elements = parse_number(arguments[3], PERIOD, MAX_MODEL_ELEMENTS),
        .steps = parse_number(arguments[4], 1, MAX_STEPS),
        .shards = (uint32_t)parse_number(arguments[5], 1, MAX_SOCKETS),
    };
    for (int i = FIRST_SOCKET_ARGUMENT; i < count; i++)
        plan.sockets[plan.socket_count++] = (int)parse_number(arguments[i], 0, INT_MAX);
    if (strcmp(arguments[1], "shard") == 0)
        run_shard(&plan);
    else
        run_trainer(&plan);
    return 0;
}
