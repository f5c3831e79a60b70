#include "client/progress_thread.h"

#include <stdlib.h>

#include "common/base/system.h"

enum {
    MIN_WAIT_MS = 1
};

/* A gradient, or a buffer's value, that the caller has provided for an early push. */
struct early_tensor {
    size_t tensor;
    const void *elements;
};

struct progress_thread {
    struct trainer *trainer;
    struct rpc *rpc;
    pthread_t id;
    bool resumed; /* only the caller's thread uses this, so that a needless pause takes no lock */

    /* The lock guards the fields below it. It is not held over a poll or a network wait. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool stopping;
    bool has_turn; /* the trainer has been handed to the thread, and there may be work */
    bool working;  /* the thread is using the trainer */
    size_t queue_count;
    size_t queue_capacity;
    struct early_tensor queue[];
};

/* ---- On the progress thread */

/* Polls the trainer once, and then waits for the network. A newly queued tensor does not end that
 * wait, which lasts no longer than a gradient may wait for others to fill its message. */
static void poll_and_wait(struct progress_thread *thread)
{
    bool active = trainer_poll_quietly(thread->trainer, system_now_ms());
    uint64_t wait_ms = trainer_fusion_wait_ms(thread->trainer);
    if (wait_ms < MIN_WAIT_MS)
        wait_ms = MIN_WAIT_MS;
    rpc_wait(thread->rpc, active ? 0 : wait_ms);
}

static void *run_thread(void *context)
{
    struct progress_thread *thread = context;
    pthread_mutex_lock(&thread->lock);
    while (!thread->stopping) {
        if (thread->has_turn) {
            for (size_t i = 0; i < thread->queue_count; i++)
                trainer_push_early(thread->trainer, thread->queue[i].tensor,
                                   thread->queue[i].elements, system_now_ms());
            thread->queue_count = 0;
            thread->has_turn = trainer_has_quiet_work(thread->trainer);
        }
        thread->working = thread->has_turn;
        if (thread->working) {
            pthread_mutex_unlock(&thread->lock);
            poll_and_wait(thread);
            pthread_mutex_lock(&thread->lock);
        } else {
            pthread_cond_broadcast(&thread->changed);
            pthread_cond_wait(&thread->changed, &thread->lock);
        }
    }
    pthread_mutex_unlock(&thread->lock);
    return NULL;
}

/* ---- On the caller's thread */

static void destroy(struct progress_thread *thread)
{
    pthread_cond_destroy(&thread->changed);
    pthread_mutex_destroy(&thread->lock);
    free(thread);
}

struct progress_thread *progress_thread_start(struct trainer *trainer, size_t tensors,
                                              struct rpc *rpc, struct status *status)
{
    struct progress_thread *thread = malloc(sizeof *thread + tensors * sizeof *thread->queue);
    if (!thread) {
        status_set_memory(status);
        return NULL;
    }
    *thread = (struct progress_thread){.trainer = trainer, .rpc = rpc, .queue_capacity = tensors};
    pthread_mutex_init(&thread->lock, NULL);
    pthread_cond_init(&thread->changed, NULL);
    if (system_start_thread(&thread->id, run_thread, thread, status))
        return thread;
    destroy(thread);
    return NULL;
}

void progress_thread_stop(struct progress_thread *thread)
{
    if (!thread)
        return;
    progress_thread_pause(thread);
    pthread_mutex_lock(&thread->lock);
    thread->stopping = true;
    pthread_cond_broadcast(&thread->changed);
    pthread_mutex_unlock(&thread->lock);
    pthread_join(thread->id, NULL);
    destroy(thread);
}

/* Hands the trainer to the thread, after queueing `tensor` if that is not NULL. */
static void resume_with(struct progress_thread *thread, const struct early_tensor *tensor)
{
    pthread_mutex_lock(&thread->lock);
    if (tensor && thread->queue_count < thread->queue_capacity)
        thread->queue[thread->queue_count++] = *tensor;
    thread->resumed = true;
    thread->has_turn = true;
    pthread_cond_broadcast(&thread->changed);
    pthread_mutex_unlock(&thread->lock);
}

void progress_thread_resume(struct progress_thread *thread)
{
    resume_with(thread, NULL);
}

void progress_thread_push_early(struct progress_thread *thread, size_t tensor, const void *elements)
{
    resume_with(thread, &(struct early_tensor){tensor, elements});
}

void progress_thread_pause(struct progress_thread *thread)
{
    if (!thread || !thread->resumed)
        return;
    pthread_mutex_lock(&thread->lock);
    thread->resumed = false;
    thread->has_turn = false;
    thread->queue_count = 0;
    if (thread->working)
        rpc_wake(thread->rpc);
    while (thread->working)
        pthread_cond_wait(&thread->changed, &thread->lock);
    pthread_mutex_unlock(&thread->lock);
}
