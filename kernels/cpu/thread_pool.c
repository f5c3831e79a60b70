/* Helpers sleep rather than spin. Under a CPU quota, or beside trainers, a spinning thread would
 * take time from the very work that it waits for. */
#include "kernels/cpu/thread_pool.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/base/system.h"

struct thread_pool {
    pthread_mutex_t lock; /* over the fields from `work` to `closing` */
    pthread_cond_t work_available;
    pthread_cond_t finished;
    void (*work)(void *context);
    void *context;
    uint32_t wanted; /* helpers that may still join the work */
    uint32_t working;
    bool closing;
    uint32_t thread_count;
    pthread_t threads[];
};

static void *run_helper(void *argument)
{
    struct thread_pool *pool = argument;
    pthread_setname_np(pthread_self(), "stepwell-cpu");
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        if (pool->wanted == 0) {
            pthread_cond_wait(&pool->work_available, &pool->lock);
            continue;
        }
        pool->wanted--;
        pool->working++;
        pthread_mutex_unlock(&pool->lock);
        pool->work(pool->context);
        pthread_mutex_lock(&pool->lock);
        if (--pool->working == 0)
            pthread_cond_signal(&pool->finished);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

struct thread_pool *thread_pool_open(uint32_t helpers, struct status *status)
{
    struct thread_pool *pool = calloc(1, sizeof *pool + helpers * sizeof *pool->threads);
    if (!pool) {
        status_set_memory(status);
        return NULL;
    }
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->work_available, NULL);
    pthread_cond_init(&pool->finished, NULL);
    for (; pool->thread_count < helpers; pool->thread_count++) {
        struct status cause;
        if (!system_start_thread(&pool->threads[pool->thread_count], run_helper, pool, &cause)) {
            status_set(status, cause.code,
                       "could start only %u of %u threads: %s, or ask for fewer",
                       pool->thread_count + 1, helpers + 1, cause.message);
            thread_pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

void thread_pool_close(struct thread_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->work_available);
    pthread_mutex_unlock(&pool->lock);
    for (uint32_t i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->finished);
    pthread_cond_destroy(&pool->work_available);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

uint32_t thread_pool_size(const struct thread_pool *pool)
{
    return pool->thread_count + 1;
}

void thread_pool_run(struct thread_pool *pool, uint64_t helpers, void (*work)(void *context),
                     void *context)
{
    uint32_t wanted = helpers < pool->thread_count ? (uint32_t)helpers : pool->thread_count;
    if (wanted == 0) {
        work(context);
        return;
    }
    pthread_mutex_lock(&pool->lock);
    pool->work = work;
    pool->context = context;
    pool->wanted = wanted;
    pthread_mutex_unlock(&pool->lock);
    if (wanted == pool->thread_count) {
        pthread_cond_broadcast(&pool->work_available);
    } else {
        for (uint32_t i = 0; i < wanted; i++)
            pthread_cond_signal(&pool->work_available);
    }

    work(context);

    pthread_mutex_lock(&pool->lock);
    pool->wanted = 0;
    while (pool->working > 0)
        pthread_cond_wait(&pool->finished, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}
