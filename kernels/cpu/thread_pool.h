/* Threads that help one caller with one piece of work at a time, and sleep in between. */
#pragma once

#include <stdint.h>

#include "common/base/status.h"

struct thread_pool;

/* Starts `helpers` threads, which may be 0, with every signal blocked. */
struct thread_pool *thread_pool_open(uint32_t helpers, struct status *status);
void thread_pool_close(struct thread_pool *pool);

/* Returns the number of threads: the helpers and the caller. */
uint32_t thread_pool_size(const struct thread_pool *pool);

/* Calls `work` on this thread and on at most `helpers` others, and returns when all those calls
 * have. A helper that wakes after this thread's call has returned is not waited for, so each call
 * must go on taking parts until none is left. */
void thread_pool_run(struct thread_pool *pool, uint64_t helpers, void (*work)(void *context),
                     void *context);
