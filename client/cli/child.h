/* Runs a user's command as a child process, together with whatever that command starts. */
#pragma once

#include <signal.h>

#include <sys/types.h>

#include "common/base/status.h"

/* The exit statuses that a shell gives in the same cases. */
enum {
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNALLED = 128,
};

/* Returns the exit status that a shell would report for a status from waitpid(). */
int child_exit_status(int wait_status);

/* Explains the errno value with which a program could not be started, and returns the exit status
 * for that. */
int child_explain_error(const char *program, int error, struct status *status);

/* A command that leads a process group of its own, which also holds its descendants, such as a
 * DataLoader's workers. One more member is the *watchdog*: a process that kills the group if this
 * program dies, even by SIGKILL. While the watchdog is unreaped, no other group can get the id. */
struct child {
    pid_t pid; /* 0 unless the command is running */
    pid_t watchdog;
    int pipe; /* the watchdog waits for this to close */
};

/* Starts the command with the signal mask `mask`, and with /dev/null as its stdin. Returns an errno
 * value. */
int child_start(struct child *child, char *const *command, char *const *environment,
                const sigset_t *mask);

/* Sends a signal to the whole group, if the command is running. */
void child_signal(const struct child *child, int signal_number);

/* Returns true, once, when the command has ended, and then kills what is left of its group. */
bool child_reap(struct child *child, int *wait_status);
