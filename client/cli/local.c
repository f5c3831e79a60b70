/* stepwell local: runs a command with a cluster of its own, and otherwise stays out of its way. */
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/wait.h>

#include "client/cli/command.h"
#include "common/base/system.h"
#include "common/grpc/credentials.h"
#include "common/process/local_cluster.h"
#include "kernels/device.h"

/* As a shell has them. */
enum {
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNALLED = 128,
};

enum {
    QUIET_SAVE_MS = 3000,
};

/* Blocks the signals that supervise() takes, so that none can come between a look and a wait. */
static void block_signals(sigset_t *blocked, sigset_t *previous)
{
    static const int signals[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigemptyset(blocked);
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        sigaddset(blocked, signals[i]);
    sigprocmask(SIG_BLOCK, blocked, previous);
}

/* The terminal signals the whole process group, so the command has had these already. */
static bool is_from_keyboard(const siginfo_t *info)
{
    return info->si_code == SI_KERNEL && (info->si_signo == SIGINT || info->si_signo == SIGQUIT);
}

/* Passes signals on until the command ends, however long that is: the shards must outlive it. */
static int supervise(pid_t command, const sigset_t *blocked)
{
    int ending = 0;
    while (waitpid(command, &ending, WNOHANG) == 0) {
        siginfo_t info;
        if (sigwaitinfo(blocked, &info) > 0 && info.si_signo != SIGCHLD && !is_from_keyboard(&info))
            kill(command, info.si_signo);
    }
    return WIFSIGNALED(ending) ? EXIT_SIGNALLED + WTERMSIG(ending) : WEXITSTATUS(ending);
}

static int run_command(char **command, struct status *status)
{
    sigset_t blocked;
    sigset_t previous;
    block_signals(&blocked, &previous);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawnattr_setsigmask(&attributes, &previous);
    pid_t pid;
    int error = posix_spawnp(&pid, command[0], NULL, &attributes, command, environ);
    posix_spawnattr_destroy(&attributes);
    if (!error)
        return supervise(pid, &blocked);
    status_set(status, CODE_INVALID,
               "cannot run \"%s\": %s; give a program that is on the PATH, or its path", command[0],
               strerror(error));
    return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

struct last_save {
    uint64_t quiet_until_ms;
    bool announced;
    bool interrupted;
};

/* A Ctrl-C from before the announcement was meant for the command, and must not cost the save. */
static bool awaits_save(void *context)
{
    struct last_save *save = context;
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    bool pending = sigtimedwait(&interrupt, NULL, &(struct timespec){0}) == SIGINT;
    save->interrupted = pending && save->announced;
    if (!save->announced && system_now_ms() >= save->quiet_until_ms) {
        save->announced = true;
        fputs("stepwell: waiting for the shards to save their jobs; Ctrl-C gives that up\n",
              stderr);
    }
    return !save->interrupted;
}

/* Returns `exit_status`, unless that is 0 and the last save failed, or the save was cut short. */
static int stop_shards(struct launch *launch, int exit_status, struct status *status)
{
    /* The Ctrl-C that ended the command may have ended a `tee` too. */
    signal(SIGPIPE, SIG_IGN);
    struct last_save save = {.quiet_until_ms = system_now_ms() + QUIET_SAVE_MS};
    if (launch_stop(launch, &(struct save_waiter){awaits_save, &save}, status))
        return exit_status;
    if (save.interrupted)
        return EXIT_SIGNALLED + SIGINT;
    return exit_status == EXIT_SUCCESS || status->code == CODE_CANCELLED ? EXIT_FAILURE
                                                                         : exit_status;
}

/* They are for some other cluster. */
static void forget_credentials(void)
{
    char **kept = environ;
    for (char **entry = environ; *entry; entry++)
        if (!is_credential_variable(*entry))
            *kept++ = *entry;
    *kept = NULL;
}

static int run(const struct arguments *arguments, struct status *status)
{
    if (!arguments->operands[0]) {
        status_set(status, CODE_INVALID,
                   "there is no command to run; try `stepwell local -- python train.py`");
        return EXIT_USAGE;
    }
    /* If it was inherited as ignored, the command's exit status would be thrown away. */
    signal(SIGCHLD, SIG_DFL);
    struct launch_plan plan = {arguments->shards, device_host_threads(), NULL, device_gpu_count()};
    struct launch *launch = launch_start(&plan, status);
    if (!launch)
        return EXIT_FAILURE;
    forget_credentials();
    int exit_status = EXIT_FAILURE;
    if (setenv("STEPWELL_ADDRESS", launch_address(launch), true) == 0)
        exit_status = run_command(arguments->operands, status);
    else
        status_set_memory(status);
    return stop_shards(launch, exit_status, status);
}

static const struct flag FLAGS[] = {
    {"shards", FLAG_NUMBER, ARGUMENT(shards), "N", "1", .least = 1, .most = MAX_SHARDS,
     .help = "How many shards to start. They share the cores, and take the GPUs in turn."},
    {0},
};

const struct command COMMAND_LOCAL = {
    .name = "local",
    .brief = "Run a command with a cluster of its own on this machine",
    .usage.program = "stepwell local",
    .usage.operands = "COMMAND...",
    .usage.summary =
        "Starts shards on free loopback ports, runs COMMAND with STEPWELL_ADDRESS "
        "set, stops the shards, and exits as COMMAND did, unless their last save fails or is "
        "cut short. The shards follow "
        "STEPWELL_DEVICE, STEPWELL_THREADS, STEPWELL_LEASE, STEPWELL_TIMELINE, "
        "STEPWELL_STOP_SECONDS, STEPWELL_CHECKPOINT_STORAGE and the STEPWELL_CHECKPOINT_EVERY_* "
        "variables.",
    .usage.flags = FLAGS,
    .run = run,
};
