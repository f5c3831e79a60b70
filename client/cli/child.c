#include "client/cli/child.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

int child_exit_status(int wait_status)
{
    return WIFSIGNALED(wait_status) ? EXIT_SIGNALLED + WTERMSIG(wait_status)
                                    : WEXITSTATUS(wait_status);
}

int child_explain_error(const char *program, int error, struct status *status)
{
    status_set(status, CODE_INVALID,
               "cannot run \"%s\": %s; give a program that is on the PATH, or its path", program,
               strerror(error));
    return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

/* Replaces this process's name and the command line that it shows. Under this program's, a
 * `killall -9` or a `pkill -9 -f` of the program would take the watchdog too. */
static void rename_as_watchdog(void)
{
    static const char name[] = "rank-watchdog";
    prctl(PR_SET_NAME, name);
    int file = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return;
    size_t size = 0;
    char block[4096];
    for (ssize_t got; (got = read(file, block, sizeof block)) > 0;)
        size += (size_t)got;
    close(file);
    /* The kernel shows the memory that starts at argv[0]. */
    if (size >= sizeof name)
        strncpy(program_invocation_name, name, size);
}

/* Runs in a fork of a program that may have threads, so it takes no lock. */
static _Noreturn void run_watchdog(pid_t group, int input)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    rename_as_watchdog();
    dup2(input, STDIN_FILENO);
    closefrom(STDIN_FILENO + 1);
    char unused;
    if (read(STDIN_FILENO, &unused, 1) == 0)
        kill(-group, SIGKILL);
    _exit(EXIT_FAILURE);
}

static int start_watchdog(struct child *child)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return errno;
    pid_t watchdog = fork();
    if (watchdog == 0)
        run_watchdog(child->pid, ends[0]);
    int error = errno;
    close(ends[0]);
    if (watchdog < 0) {
        close(ends[1]);
        return error;
    }
    setpgid(watchdog, child->pid);
    child->watchdog = watchdog;
    child->pipe = ends[1];
    return 0;
}

/* Runs in a fork too. It waits for a byte from the parent, so that the command never runs without
 * its watchdog, and answers with an errno value if the command cannot be run. */
static _Noreturn void run_command(int parent, char *const *command, char *const *environment,
                                  const sigset_t *mask)
{
    char unused;
    if (read(parent, &unused, 1) != 1)
        _exit(EXIT_FAILURE);
    sigprocmask(SIG_SETMASK, mask, NULL);
    close(STDIN_FILENO);
    if (open("/dev/null", O_RDONLY) == STDIN_FILENO)
        execvpe(command[0], command, environment);
    int error = errno;
    send(parent, &error, sizeof error, MSG_NOSIGNAL);
    _exit(EXIT_FAILURE);
}

/* Lets run_command() go on, and returns its answer. An exec that succeeds closes the socket. */
static int await_exec(int socket)
{
    int error;
    send(socket, "", 1, MSG_NOSIGNAL);
    return recv(socket, &error, sizeof error, 0) == sizeof error ? error : 0;
}

/* Kills the group, and reaps its watchdog. */
static void end_group(struct child *child)
{
    kill(-child->pid, SIGKILL);
    if (child->watchdog) {
        close(child->pipe);
        waitpid(child->watchdog, NULL, 0);
    }
    *child = (struct child){0};
}

int child_start(struct child *child, char *const *command, char *const *environment,
                const sigset_t *mask)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    pid_t pid = fork();
    if (pid == 0) {
        close(ends[0]);
        run_command(ends[1], command, environment, mask);
    }
    int error = errno;
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return error;
    }

    setpgid(pid, pid);
    *child = (struct child){.pid = pid};
    error = start_watchdog(child);
    if (!error)
        error = await_exec(ends[0]);
    close(ends[0]);
    if (error) {
        end_group(child);
        waitpid(pid, NULL, 0);
    }
    return error;
}

void child_signal(const struct child *child, int signal_number)
{
    if (child->pid)
        kill(-child->pid, signal_number);
}

bool child_reap(struct child *child, int *wait_status)
{
    if (!child->pid || waitpid(child->pid, wait_status, WNOHANG) == 0)
        return false;
    end_group(child);
    return true;
}
