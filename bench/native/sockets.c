/* A step of SGD over plain TCP, as the baseline for Stepwell's gRPC transport: no framing, no vote
 * and no recovery. Each trainer sends every shard its part of the gradient and gets the weights
 * back. The sockets are inherited, already connected, in the order of the ranks or shards at their
 * far ends. */
#include <err.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <sys/socket.h>

#include "bench/native/support.h"
#include "common/base/limits.h"

enum {
    FIRST_SOCKET_ARGUMENT = 6,
    MAX_SOCKETS = 64,
    /* A block stays in the cache from its arrival until its weights leave. */
    BLOCK_ELEMENTS = 1 << 16,
};

struct socket_setup {
    uint32_t index; /* a trainer's rank, or a shard's index */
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

static uint64_t first_element_of(const struct socket_setup *setup, uint32_t shard)
{
    return setup->elements * shard / setup->shards;
}

static void serve_block(const struct socket_setup *setup, float *weights, uint64_t count)
{
    static float sum[BLOCK_ELEMENTS];
    static float gradient[BLOCK_ELEMENTS];
    receive_all(setup->sockets[0], sum, count);
    for (uint32_t rank = 1; rank < setup->socket_count; rank++) {
        receive_all(setup->sockets[rank], gradient, count);
        for (uint64_t i = 0; i < count; i++)
            sum[i] += gradient[i];
    }
    float rate = LEARNING_RATE / (float)setup->socket_count;
    for (uint64_t i = 0; i < count; i++)
        weights[i] -= rate * sum[i];
    for (uint32_t rank = 0; rank < setup->socket_count; rank++)
        send_all(setup->sockets[rank], weights, count);
}

static void run_shard(const struct socket_setup *setup)
{
    uint64_t first = first_element_of(setup, setup->index);
    uint64_t count = first_element_of(setup, setup->index + 1) - first;
    float *weights = make_weights(first, count);
    for (uint64_t step = 0; step < setup->steps; step++)
        for (uint64_t at = 0; at < count; at += BLOCK_ELEMENTS)
            serve_block(setup, weights + at,
                        count - at < BLOCK_ELEMENTS ? count - at : BLOCK_ELEMENTS);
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

static void run_trainer(const struct socket_setup *setup)
{
    static struct flow flows[2 * MAX_SOCKETS];
    static double ends[MAX_STEPS];
    float *weights = make_weights(0, setup->elements);
    float *gradients = make_gradients(setup->index, setup->elements);
    uint32_t flow_count = 2 * setup->socket_count;
    pthread_barrier_t step_end;
    pthread_barrier_init(&step_end, NULL, flow_count + 1);
    for (uint32_t i = 0; i < flow_count; i++) {
        uint32_t shard = i / 2;
        bool outward = i % 2 == 0;
        flows[i] = (struct flow){
            .socket = setup->sockets[shard],
            .values = (outward ? gradients : weights) + first_element_of(setup, shard),
            .count = first_element_of(setup, shard + 1) - first_element_of(setup, shard),
            .outward = outward,
            .steps = setup->steps,
            .step_end = &step_end,
        };
        if (pthread_create(&flows[i].thread, NULL, run_flow, &flows[i]) != 0)
            errx(1, "cannot start a thread");
    }
    for (uint64_t step = 0; step < setup->steps; step++) {
        pthread_barrier_wait(&step_end);
        ends[step] = now_seconds();
    }
    for (uint32_t i = 0; i < flow_count; i++)
        pthread_join(flows[i].thread, NULL);
    report_and_wait(ends, setup->steps, weights, setup->elements);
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
    struct socket_setup setup = {
        .index = (uint32_t)parse_number(arguments[2], 0, MAX_SOCKETS - 1),
        .elements = parse_number(arguments[3], PERIOD, MAX_MODEL_ELEMENTS),
        .steps = parse_number(arguments[4], 1, MAX_STEPS),
        .shards = (uint32_t)parse_number(arguments[5], 1, MAX_SOCKETS),
    };
    for (int i = FIRST_SOCKET_ARGUMENT; i < count; i++)
        setup.sockets[setup.socket_count++] = (int)parse_number(arguments[i], 0, INT_MAX);
    if (strcmp(arguments[1], "shard") == 0)
        run_shard(&setup);
    else
        run_trainer(&setup);
    return 0;
}
