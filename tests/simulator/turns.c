#include "tests/simulator/turns.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

static struct actor {
    pthread_t thread;
    sem_t turn;
    uint64_t wake_turn; /* UINT64_MAX once it has returned */
} actors[MAX_ACTORS];

static struct {
    uint64_t random;
    uint64_t turn;
    size_t count;
    size_t running;
    void (*act)(size_t actor);
} turns;

uint32_t turns_draw(uint32_t bound)
{
    turns.random = turns.random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)((turns.random >> 32) * bound >> 32);
}

/* Any that is awake, or else the first to wake; `count` if all have returned. */
static size_t choose(void)
{
    size_t chosen = turns.count;
    uint64_t earliest = UINT64_MAX;
    for (size_t i = 0, first = turns_draw((uint32_t)turns.count); i < turns.count; i++) {
        size_t index = (first + i) % turns.count;
        uint64_t wake_turn =
            actors[index].wake_turn > turns.turn ? actors[index].wake_turn : turns.turn;
        if (wake_turn < earliest) {
            chosen = index;
            earliest = wake_turn;
        }
    }
    turns.turn++;
    return chosen;
}

static void pass_to(size_t next)
{
    turns.running = next;
    if (next < turns.count)
        sem_post(&actors[next].turn);
}

void turns_yield(uint32_t count)
{
    if (turns.running == turns.count)
        return;
    size_t own = turns.running;
    actors[own].wake_turn = turns.turn + count;
    size_t next = choose();
    if (next == own)
        return;
    pass_to(next);
    while (sem_wait(&actors[own].turn) != 0)
        continue;
}

static void *run(void *context)
{
    struct actor *actor = context;
    while (sem_wait(&actor->turn) != 0)
        continue;
    turns.act((size_t)(actor - actors));
    actor->wake_turn = UINT64_MAX;
    pass_to(choose());
    return NULL;
}

void turns_run(uint64_t seed, size_t count, void (*act)(size_t actor))
{
    turns.random = seed * UINT64_C(0x9e3779b97f4a7c15);
    turns.turn = 0;
    turns.count = count;
    turns.act = act;
    for (struct actor *actor = actors; actor < actors + count; actor++) {
        actor->wake_turn = 0;
        if (sem_init(&actor->turn, 0, 0) != 0 ||
            pthread_create(&actor->thread, NULL, run, actor) != 0)
            abort();
    }
    pass_to(choose());
    for (struct actor *actor = actors; actor < actors + count; actor++) {
        pthread_join(actor->thread, NULL);
        sem_destroy(&actor->turn);
    }
}
