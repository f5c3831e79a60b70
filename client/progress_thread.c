#include "client/progress_thread.h"

#include <stdlib.h>

#include "common/base/system.h"

enum {
    LEAST_WAIT_MS = 1
};

struct offer {
    size_t tensor;
    const void *elements;
};

struct progress_thread {
    struct trainer *trainer;
    struct rpc *rpc;
    pthread_t thread;
    bool resumed; /* the caller's own note */

    pthread_mutex_t lock; /* of the rest; never held over work or a wait for the network */
    pthread_cond_t changed;
    bool stopping;
    bool wanted;  /* there may be work, and it is the porter's turn */
    bool working; /* the thread is using the trainer */
    size_t offer_count;
    size_t offer_room;
    struct offer offers[];
};

/* Hands on the offers, and says whether to go on. */
static bool look_in(struct progress_thread *progress_thread)
{
    for (size_t i = 0; i < progress_thread->offer_count; i++)
        trainer_offer(progress_thread->trainer, progress_thread->offers[i].tensor,
                      progress_thread->offers[i].elements, system_now_ms());
    progress_thread->offer_count = 0;
    return trainer_has_quiet_work(progress_thread->trainer);
}

/* An offer does not wake it, as it looks in whenever a bucket has waited for long enough. */
static void work(struct progress_thread *progress_thread)
{
    bool active = trainer_poll_quietly(progress_thread->trainer, system_now_ms());
    uint64_t wait_ms = trainer_fusion_wait_ms(progress_thread->trainer);
    rpc_wait(progress_thread->rpc, active ? 0 : wait_ms < LEAST_WAIT_MS ? LEAST_WAIT_MS : wait_ms);
}

static void *run(void *context)
{
    struct progress_thread *progress_thread = context;
    pthread_mutex_lock(&progress_thread->lock);
    while (!progress_thread->stopping) {
        progress_thread->working = progress_thread->wanted =
            progress_thread->wanted && look_in(progress_thread);
        if (progress_thread->working) {
            pthread_mutex_unlock(&progress_thread->lock);
            work(progress_thread);
            pthread_mutex_lock(&progress_thread->lock);
        } else {
            pthread_cond_broadcast(&progress_thread->changed);
            pthread_cond_wait(&progress_thread->changed, &progress_thread->lock);
        }
    }
    pthread_mutex_unlock(&progress_thread->lock);
    return NULL;
}

static void destroy(struct progress_thread *progress_thread)
{
    pthread_cond_destroy(&progress_thread->changed);
    pthread_mutex_destroy(&progress_thread->lock);
    free(progress_thread);
}

struct progress_thread *progress_thread_start(struct trainer *trainer, size_t tensors,
                                              struct rpc *rpc, struct status *status)
{
    struct progress_thread *progress_thread =
        malloc(sizeof *progress_thread + tensors * sizeof *progress_thread->offers);
    if (!progress_thread) {
        status_set_memory(status);
        return NULL;
    }
    *progress_thread = (struct progress_thread){trainer, rpc, .offer_room = tensors};
    pthread_mutex_init(&progress_thread->lock, NULL);
    pthread_cond_init(&progress_thread->changed, NULL);
    if (system_start_thread(&progress_thread->thread, run, progress_thread, status))
        return progress_thread;
    destroy(progress_thread);
    return NULL;
}

void progress_thread_stop(struct progress_thread *progress_thread)
{
    if (!progress_thread)
        return;
    progress_thread_pause(progress_thread);
    pthread_mutex_lock(&progress_thread->lock);
    progress_thread->stopping = true;
    pthread_cond_broadcast(&progress_thread->changed);
    pthread_mutex_unlock(&progress_thread->lock);
    pthread_join(progress_thread->thread, NULL);
    destroy(progress_thread);
}

static void resume_with(struct progress_thread *progress_thread, const struct offer *offer)
{
    pthread_mutex_lock(&progress_thread->lock);
    if (offer && progress_thread->offer_count < progress_thread->offer_room)
        progress_thread->offers[progress_thread->offer_count++] = *offer;
    progress_thread->resumed = progress_thread->wanted = true;
    pthread_cond_broadcast(&progress_thread->changed);
    pthread_mutex_unlock(&progress_thread->lock);
}

void progress_thread_resume(struct progress_thread *progress_thread)
{
    resume_with(progress_thread, NULL);
}

void progress_thread_offer(struct progress_thread *progress_thread, size_t tensor,
                           const void *elements)
{
    resume_with(progress_thread, &(struct offer){tensor, elements});
}

bool progress_thread_pause(struct progress_thread *progress_thread)
{
    if (!progress_thread || !progress_thread->resumed)
        return false;
    pthread_mutex_lock(&progress_thread->lock);
    progress_thread->resumed = progress_thread->wanted = false;
    progress_thread->offer_count = 0;
    if (progress_thread->working)
        rpc_wake(progress_thread->rpc);
    while (progress_thread->working)
        pthread_cond_wait(&progress_thread->changed, &progress_thread->lock);
    pthread_mutex_unlock(&progress_thread->lock);
    return true;
}
