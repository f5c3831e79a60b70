/* The cluster that cluster_fuzz runs: the real cores of the lead, the shards and the trainers, in
 * one thread, on a fake clock. They are joined by the links of tamper.h, and their storage is that
 * of inline_storage.h. There is one such cluster at a time. */
#pragma once

#include "common/shm/fd_passing.h"
#include "common/wire/methods.h"
#include "kernels/device.h"
#include "tests/fuzz/fuzz.h"

enum {
    HARNESS_SHARDS = 2
};

struct fuzz_harness {
    uint64_t now_ms;
    struct device *device;
};

extern struct fuzz_harness harness;

/* Starts the servers. The bits of `options` choose the number of shards, the storage, the tuning
 * and how much arithmetic one poll does. */
void harness_begin(uint8_t options);

/* Frees every core, and checks that the shards have refunded all their memory. */
void harness_end(void);

/* Makes the ids of new sessions and tickets jump far ahead. A forged call that is still waiting
 * then cannot have guessed one, just as it could not guess a real, random id. */
void harness_skip_ids(void);

/* These are the functions of a `struct dialler` and of `pass_fd`. */
struct link *harness_dial(void *context, const char *address, const struct rpc_method *method);
fd_send_function harness_pass_fd;

/* Serves a storage request if one waits, and polls every core. Returns whether there was anything
 * to do. */
bool harness_poll(void);

/* Polls until there is nothing more to do. The clock stands still. */
void harness_settle(void);

/* These act as SIGKILL and SIGTERM do. A shard that ends is replaced at once. */
void harness_kill(uint32_t shard);
void harness_drain(uint32_t shard);
