/* One run of rclone, as a child process. Every wait ends if the store is cancelled, as it is at
 * the errand's deadline. */
#pragma once

#include <sys/types.h>

#include "storage/blob_store.h"

struct rclone {
    const struct blob_store *blobs;
    const char *step; /* such as "write", for errors */
    struct path path;
    /* Its input is an upload, and must not seem to end unless rclone_end_input() says so. */
    bool uploads;

    pid_t pid;    /* 0 unless it has yet to be reaped */
    int channel;  /* its input and its output */
    int lifeline; /* a pipe that is never written, and closes when this process ends */
    int log;
};

/* Fails unless rclone runs, and is recent enough for the store and its credentials. */
bool rclone_check_version(const struct blob_store *blobs, struct status *status);

/* Set the first group of fields. `arguments` are a command and its flags, then NULL; the path is
 * added to them. If this succeeds, rclone_stop() must follow. */
bool rclone_start(struct rclone *rclone, const char *const *arguments, struct status *status);

bool rclone_send(struct rclone *rclone, const void *data, size_t bytes, struct status *status);
void rclone_end_input(struct rclone *rclone);

/* `*count` is 0 once the output is over. */
bool rclone_receive(struct rclone *rclone, void *data, size_t size, size_t *count,
                    struct status *status);

/* Waits for it to exit, and fails unless it succeeded. */
bool rclone_wait(struct rclone *rclone, struct status *status);

/* Ends it if it still runs, and reaps it. */
void rclone_stop(struct rclone *rclone);
