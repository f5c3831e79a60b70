#include "tests/simulator/coroutines.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

static struct coroutine {
    pthread_t thread;
    sem_t resume;
    uint64_t wake_tick; /* UINT64_MAX once it has returned */
} coroutines[MAX_COROUTINES];

static struct {
    uint64_t random;
    uint64_t tick; /* counts the choices of a coroutine to run */
    size_t count;
    size_t running; /* `count` if none is */
    void (*body)(size_t index);
} scheduler;

uint32_t coroutines_draw(uint32_t bound)
{
    scheduler.random =
        scheduler.random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)((scheduler.random >> 32) * bound >> 32);
}

/* Chooses a random coroutine that is awake, or else the first to wake. Returns `count` if all have
 * returned. */
static size_t choose(void)
{
    size_t chosen = scheduler.count;
    uint64_t earliest = UINT64_MAX;
    for (size_t i = 0, first = coroutines_draw((uint32_t)scheduler.count); i < scheduler.count;
         i++) {
        size_t index = (first + i) % scheduler.count;
        uint64_t wake_tick = coroutines[index].wake_tick > scheduler.tick
                                 ? coroutines[index].wake_tick
                                 : scheduler.tick;
        if (wake_tick < earliest) {
            chosen = index;
            earliest = wake_tick;
        }
    }
    scheduler.tick++;
    return chosen;
}

static void switch_to(size_t next)
{
    scheduler.running = next;
    if (next < scheduler.count)
        sem_post(&coroutines[next].resume);
}

void coroutines_yield(uint32_t ticks)
{
    if (scheduler.running == scheduler.count)
        return;
    size_t own = scheduler.running;
    coroutines[own].wake_tick = scheduler.tick + ticks;
    size_t next = choose();
    if (next == own)
        return;
    switch_to(next);
    while (sem_wait(&coroutines[own].resume) != 0)
        continue;
}

static void *run(void *context)
{
    struct coroutine *coroutine = context;
    while (sem_wait(&coroutine->resume) != 0)
        continue;
    scheduler.body((size_t)(coroutine - coroutines));
    coroutine->wake_tick = UINT64_MAX;
    switch_to(choose());
    return NULL;
}

void coroutines_run(uint64_t seed, size_t count, void (*body)(size_t index))
{
    scheduler.random = seed * UINT64_C(0x9e3779b97f4a7c15);
    scheduler.tick = 0;
    scheduler.count = count;
    scheduler.body = body;
    for (struct coroutine *coroutine = coroutines; coroutine < coroutines + count; coroutine++) {
        coroutine->wake_tick = 0;
        if (sem_init(&coroutine->resume, 0, 0) != 0 ||
            pthread_create(&coroutine->thread, NULL, run, coroutine) != 0)
            abort();
    }
    switch_to(choose());
    for (struct coroutine *coroutine = coroutines; coroutine < coroutines + count; coroutine++) {
        pthread_join(coroutine->thread, NULL);
        sem_destroy(&coroutine->resume);
    }
}
