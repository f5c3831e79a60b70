#include "tests/core/relay.h"

#include "tests/check.h"

static bool invite(struct collective *collective, struct rendezvous *rendezvous,
                   struct status *status)
{
    (void)collective;
    (void)status;
    static uint64_t teams;
    teams++;
    memcpy(rendezvous->bytes, &teams, sizeof teams);
    return true;
}

static bool post(struct relay *relay, bool reducing, const void *send, void *receive,
                 uint64_t bytes, struct status *status)
{
    assert_false(relay->waiting);
    if (++relay->calls == relay->failing_call) {
        status_set(status, CODE_INTERNAL, "the relay failed");
        return false;
    }
    relay->waiting = true;
    relay->reducing = reducing;
    relay->send = send;
    relay->receive = receive;
    relay->bytes = bytes;
    return true;
}

static bool form(struct collective *collective, const struct rendezvous *rendezvous, uint32_t size,
                 uint32_t index, struct status *status)
{
    struct relay *relay = (struct relay *)collective;
    assert_int_equal(relay->team, 0);
    memcpy(&relay->team, rendezvous->bytes, sizeof relay->team);
    relay->size = size;
    relay->index = index;
    return post(relay, false, NULL, NULL, 0, status);
}

static bool reduce_scatter(struct collective *collective, const float *send, float *receive,
                           uint64_t count, void *stream, struct status *status)
{
    (void)stream;
    return post((struct relay *)collective, true, send, receive, count * sizeof(float), status);
}

static bool all_gather(struct collective *collective, const void *send, void *receive,
                       uint64_t bytes, void *stream, struct status *status)
{
    (void)stream;
    return post((struct relay *)collective, false, send, receive, bytes, status);
}

static void deliver(const struct relay *to, const struct relay *from)
{
    assert_int_equal(to->bytes, from->bytes);
    assert_int_equal(to->reducing, from->reducing);
    size_t count = to->bytes / sizeof(float);
    float *sums = to->receive;
    for (size_t i = 0; to->reducing && i < count; i++)
        sums[i] = (from->index ? sums[i] : 0) + ((const float *)from->send)[to->index * count + i];
    if (!to->reducing && to->bytes > 0)
        memcpy((char *)to->receive + from->index * to->bytes, from->send, to->bytes);
}

static enum device_progress progress(struct collective *collective, struct status *status)
{
    (void)status;
    struct relay *relay = (struct relay *)collective;
    if (!relay->waiting)
        return DEVICE_REACHED;
    struct relay *team[RELAY_MEMBERS] = {0};
    for (struct relay *other = relay->all; other < relay->all + RELAY_MEMBERS; other++)
        if (other->team == relay->team && other->waiting)
            team[other->index] = other;
    for (uint32_t i = 0; i < relay->size; i++)
        if (!team[i])
            return DEVICE_WORKING;
    for (uint32_t to = 0; to < relay->size; to++) {
        for (uint32_t from = 0; from < relay->size; from++)
            deliver(team[to], team[from]);
        team[to]->waiting = false;
    }
    return DEVICE_REACHED;
}

static void leave(struct collective *collective)
{
    struct relay *relay = (struct relay *)collective;
    relay->team = 0;
    relay->waiting = false;
}

void relay_init(struct relay *relay, struct relay *all)
{
    static const struct collective_ops ops = {invite,   form,  reduce_scatter, all_gather,
                                              progress, leave, leave};
    *relay = (struct relay){.collective.ops = &ops, .all = all};
}
