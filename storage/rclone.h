/* Runs one rclone command as a child process, and exchanges data with it.
 *
 * These functions block. Every wait ends once the request is cancelled, which the storage service
 * also does at the request's deadline. */
#pragma once

#include <sys/types.h>

#include "storage/blob_store.h"

struct rclone {
    /* The caller sets these before rclone_start(). */
    const struct blob_store *blobs;
    const char *operation; /* such as "write", for error messages */
    struct path path;
    /* The input is a file to upload, so rclone must see it end only at rclone_end_input(). */
    bool uploads;

    pid_t pid;     /* 0 once the child has been reaped */
    int socket;    /* joined to both the child's stdin and its stdout */
    int kill_pipe; /* never written: the kernel kills the child when this end is closed */
    int log;       /* a file in memory that takes the child's stderr */
};

/* Checks that rclone runs, and is recent enough for the store and its credentials. */
bool rclone_check_version(const struct blob_store *blobs, struct status *status);

/* Starts rclone. `arguments` are a command and its flags, ended by NULL; the path is added to them.
 * If this succeeds, the caller must call rclone_stop(). */
bool rclone_start(struct rclone *rclone, const char *const *arguments, struct status *status);

/* Writes all of the data to rclone's input. */
bool rclone_send(struct rclone *rclone, const void *data, size_t bytes, struct status *status);
void rclone_end_input(struct rclone *rclone);

/* Reads up to `size` bytes of rclone's output. `*count` is 0 once the output has ended. */
bool rclone_receive(struct rclone *rclone, void *data, size_t size, size_t *count,
                    struct status *status);

/* Waits for rclone to exit, and fails unless it succeeded. */
bool rclone_wait(struct rclone *rclone, struct status *status);

/* Ends rclone if it is still running, reaps it, and closes its descriptors. */
void rclone_stop(struct rclone *rclone);
