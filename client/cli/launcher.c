#include "client/cli/launcher.h"

#include <stdlib.h>
#include <string.h>

#include <sys/wait.h>

#include "client/cli/child.h"
#include "client/cli/endpoint.h"
#include "client/cli/master_port.h"
#include "client/cli/rank_environment.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "common/wire/methods.h"
#include "kernels/device.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    /* A rank restarts at once, unless it keeps failing within STABLE_MS of its start. */
    STABLE_MS = 20000,
    FIRST_BACKOFF_MS = 500,
    MAX_BACKOFF_MS = 30000,
    /* A command that fails this often with no step in between is taken to be broken. */
    MAX_FAILURES_WITHOUT_STEP = 3,
    /* How long a rank that is asked to stop may take before it is killed. */
    STOP_TIMEOUT_MS = 30000,
    STATUS_TIMEOUT_MS = 10000,
};

enum rank_state {
    RANK_WAITING, /* to start, at `start_ms` */
    RANK_RUNNING,
    RANK_SUCCEEDED,
    RANK_FAILED, /* and is not restarted */
};

struct rank {
    enum rank_state state;
    struct child child;
    uint64_t start_ms;
    uint64_t backoff_ms; /* the wait before its next restart */
    uint32_t restarts;
    bool alone; /* its last restart was without the other ranks */
    uint32_t failures_without_step;
    uint64_t steps_at_failure; /* of all jobs, when it last failed */
};

enum launcher_phase {
    PHASE_RUNNING,
    PHASE_RESTARTING, /* every rank is being stopped, to start again */
    PHASE_STOPPING,   /* every rank is being stopped for good */
};

struct launcher {
    const struct arguments *arguments;
    struct local_cluster *cluster;
    struct status *status;
    enum launcher_phase phase;
    uint64_t kill_ms; /* when ranks that are being stopped are killed, or UINT64_MAX */
    bool interrupted; /* the user has asked for a stop */
    int exit_status;  /* of the first failure that no restart follows */
    uint64_t run;
    struct master_port port;
    bool formed_group;         /* some failure has found the port in use */
    uint64_t steps_at_restart; /* when all ranks last restarted together, or UINT64_MAX */
    sigset_t handled;
    sigset_t original_mask;
    uint32_t count;
    struct rank ranks[];
};

static uint32_t count_ranks(const struct launcher *launcher, enum rank_state state)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < launcher->count; i++)
        count += launcher->ranks[i].state == state;
    return count;
}

static void note_exit_status(struct launcher *launcher, int exit_status)
{
    if (launcher->exit_status == EXIT_SUCCESS)
        launcher->exit_status = exit_status;
}

/* ---- Stopping and starting */

static void signal_ranks(const struct launcher *launcher, int signal_number)
{
    for (uint32_t i = 0; i < launcher->count; i++)
        child_signal(&launcher->ranks[i].child, signal_number);
}

static void stop_ranks(struct launcher *launcher, enum launcher_phase phase, int signal_number)
{
    launcher->phase = phase;
    launcher->kill_ms = system_now_ms() + STOP_TIMEOUT_MS;
    signal_ranks(launcher, signal_number);
    /* A suspended process would not act on the signal. */
    signal_ranks(launcher, SIGCONT);
}

static void give_up(struct launcher *launcher, int exit_status)
{
    note_exit_status(launcher, exit_status);
    stop_ranks(launcher, PHASE_STOPPING, SIGTERM);
}

static void start_rank(struct launcher *launcher, uint32_t index)
{
    struct rank *rank = &launcher->ranks[index];
    uint32_t threads = device_host_threads() / launcher->count;
    char **environment = rank_environment(&(struct rank_variables){
        .rank = index,
        .world_size = launcher->count,
        .restarts = rank->restarts,
        .max_restarts = launcher->arguments->max_restarts,
        .threads = threads > 0 ? threads : 1,
        .master_port = rank->alone ? 0 : launcher->port.number,
        .run = launcher->run,
    });
    if (!environment) {
        status_set_memory(launcher->status);
        give_up(launcher, EXIT_FAILURE);
        return;
    }
    char **command = launcher->arguments->operands;
    int error = child_start(&rank->child, command, environment, &launcher->original_mask);
    free(environment);
    if (error) {
        give_up(launcher, child_explain_error(command[0], error, launcher->status));
        return;
    }
    rank->state = RANK_RUNNING;
    rank->start_ms = system_now_ms();
}

/* Starts the ranks whose time has come. Returns when the next one's comes, or UINT64_MAX. */
static uint64_t start_due_ranks(struct launcher *launcher)
{
    uint64_t next_ms = UINT64_MAX;
    for (uint32_t i = 0; i < launcher->count && launcher->phase == PHASE_RUNNING; i++) {
        const struct rank *rank = &launcher->ranks[i];
        if (rank->state != RANK_WAITING)
            continue;
        if (rank->start_ms <= system_now_ms())
            start_rank(launcher, i);
        else if (rank->start_ms < next_ms)
            next_ms = rank->start_ms;
    }
    return next_ms;
}

/* ---- Failures */

/* What the lead's jobs mean for a restart. */
struct job_summary {
    uint32_t min_trainers; /* the largest of any job; 0 if a job is not elastic, or there is none */
    uint64_t steps;        /* of all jobs */
};

/* If the lead does not answer, the jobs count as not elastic, since a restart of all ranks suits
 * any job. */
static struct job_summary summarize_jobs(const struct launcher *launcher)
{
    static const Wire__GetStatusRequest request = WIRE__GET_STATUS_REQUEST__INIT;
    struct arguments call = {.address = local_cluster_address(launcher->cluster),
                             .timeout_ms = STATUS_TIMEOUT_MS};
    struct status ignored;
    struct message *answer =
        call_lead_once(&call, "waiting for the lead", &METHOD_GET_STATUS, &request.base, &ignored);
    if (!answer)
        return (struct job_summary){0};
    const Wire__GetStatusResponse *cluster = (const Wire__GetStatusResponse *)answer->body;
    struct job_summary summary = {0};
    bool elastic = true;
    for (size_t i = 0; i < cluster->n_jobs; i++) {
        const Wire__JobStatus *job = cluster->jobs[i];
        summary.steps += job->step;
        /* A job that is only in the storage has had no trainer of this run. */
        if (job->phase == WIRE__JOB_STATUS__PHASE__PHASE_STORED)
            continue;
        if (job->min_trainers == 0)
            elastic = false;
        if (job->min_trainers > summary.min_trainers)
            summary.min_trainers = job->min_trainers;
    }
    message_free(answer);
    if (!elastic)
        summary.min_trainers = 0;
    return summary;
}

/* Returns why a rank that has just failed is not restarted, or NULL if it is. */
static const char *why_no_restart(const struct launcher *launcher, const struct rank *rank)
{
    if (rank->restarts >= launcher->arguments->max_restarts)
        return "it has had all the restarts that --max-restarts allows";
    if (rank->failures_without_step >= MAX_FAILURES_WITHOUT_STEP)
        return "it keeps failing with no step made in between";
    return NULL;
}

/* Makes a failed rank wait for its restart, and returns how long it waits. */
static uint64_t schedule_restart(struct rank *rank)
{
    uint64_t now_ms = system_now_ms();
    uint64_t wait_ms = now_ms - rank->start_ms < STABLE_MS ? rank->backoff_ms : 0;
    rank->backoff_ms = wait_ms > 0 ? 2 * wait_ms : FIRST_BACKOFF_MS;
    if (rank->backoff_ms > MAX_BACKOFF_MS)
        rank->backoff_ms = MAX_BACKOFF_MS;
    rank->state = RANK_WAITING;
    rank->start_ms = now_ms + wait_ms;
    rank->restarts++;
    return wait_ms;
}

/* Stops the other ranks, and gives them the failed rank's start and counts. The limits then apply
 * to the ranks as a whole, whichever of them fails first each time. */
static void restart_all_with(struct launcher *launcher, const struct rank *failed)
{
    for (uint32_t i = 0; i < launcher->count; i++) {
        struct rank *rank = &launcher->ranks[i];
        struct child child = rank->child;
        *rank = *failed;
        rank->child = child;
        rank->state = child.pid ? RANK_RUNNING : RANK_WAITING;
    }
    launcher->exit_status = EXIT_SUCCESS;
    stop_ranks(launcher, PHASE_RESTARTING, SIGTERM);
}

/* Lets all ranks start again, on a new port, since the old one may still have connections. */
static void finish_restart(struct launcher *launcher)
{
    launcher->phase = PHASE_RUNNING;
    launcher->kill_ms = UINT64_MAX;
    launcher->steps_at_restart = summarize_jobs(launcher).steps;
    if (!master_port_reserve(&launcher->port, launcher->status))
        give_up(launcher, EXIT_FAILURE);
}

static bool can_restart_alone(const struct launcher *launcher, const struct rank *rank,
                              struct job_summary jobs, int wait_status)
{
    if (jobs.min_trainers == 0)
        return false;
    /* Until they step again, ranks that restarted together may be waiting to form their group. */
    if (jobs.steps == launcher->steps_at_restart)
        return false;
    /* The script may have failed because it cannot do without its process group. */
    return !(launcher->formed_group && rank->alone && WIFEXITED(wait_status));
}

static void on_failure(struct launcher *launcher, uint32_t index, int wait_status)
{
    struct rank *rank = &launcher->ranks[index];
    rank->state = RANK_FAILED;
    char event[96];
    if (WIFSIGNALED(wait_status))
        text_format(event, sizeof event, "rank %u was ended by signal %d (%s)", index,
                    WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)));
    else
        text_format(event, sizeof event, "rank %u exited with status %d", index,
                    WEXITSTATUS(wait_status));
    if (!local_cluster_is_whole(launcher->cluster)) {
        fprintf(stderr, "stepwell: %s, and a shard has ended too; stopping all ranks\n", event);
        give_up(launcher, child_exit_status(wait_status));
        return;
    }

    struct job_summary jobs = summarize_jobs(launcher);
    if (master_port_is_used(&launcher->port))
        launcher->formed_group = true;
    rank->alone = can_restart_alone(launcher, rank, jobs, wait_status);
    if (jobs.steps != rank->steps_at_failure)
        rank->failures_without_step = 0;
    rank->failures_without_step++;
    rank->steps_at_failure = jobs.steps;

    const char *reason = why_no_restart(launcher, rank);
    if (reason) {
        uint32_t left = launcher->count - count_ranks(launcher, RANK_FAILED);
        bool go_on = rank->alone && left >= jobs.min_trainers;
        fprintf(stderr, "stepwell: %s, and %s; %s\n", event, reason,
                go_on ? "going on without it" : "stopping all ranks");
        note_exit_status(launcher, child_exit_status(wait_status));
        if (!go_on)
            stop_ranks(launcher, PHASE_STOPPING, SIGTERM);
        return;
    }
    uint64_t wait_ms = schedule_restart(rank);
    char when[32] = "";
    if (wait_ms > 0)
        text_format(when, sizeof when, " in %g s", (double)wait_ms / 1000);
    fprintf(stderr, "stepwell: %s; restarting %s%s (restart %u of at most %u)\n", event,
            rank->alone ? "it" : "all ranks", when, rank->restarts,
            launcher->arguments->max_restarts);
    if (!rank->alone)
        restart_all_with(launcher, rank);
}

/* ---- Events */

static void reap_ranks(struct launcher *launcher)
{
    for (uint32_t i = 0; i < launcher->count; i++) {
        struct rank *rank = &launcher->ranks[i];
        int wait_status;
        if (!child_reap(&rank->child, &wait_status))
            continue;
        int exit_status = child_exit_status(wait_status);
        if (launcher->phase == PHASE_RESTARTING) {
            rank->state = RANK_WAITING;
        } else if (exit_status == EXIT_SUCCESS) {
            rank->state = RANK_SUCCEEDED;
        } else if (launcher->phase == PHASE_STOPPING) {
            rank->state = RANK_FAILED;
            note_exit_status(launcher, exit_status);
        } else {
            on_failure(launcher, i, wait_status);
        }
    }
}

static void on_signal(struct launcher *launcher, int signal_number)
{
    if (signal_number == SIGUSR1 || signal_number == SIGUSR2) {
        /* These mean something only to the command, and would kill its helper processes. */
        for (uint32_t i = 0; i < launcher->count; i++)
            if (launcher->ranks[i].child.pid)
                kill(launcher->ranks[i].child.pid, signal_number);
    } else if (!launcher->interrupted) {
        launcher->interrupted = true;
        /* A rank that awaits a restart has not finished, however the others end. */
        if (launcher->phase == PHASE_RESTARTING || count_ranks(launcher, RANK_WAITING) > 0)
            note_exit_status(launcher, EXIT_SIGNALLED + signal_number);
        stop_ranks(launcher, PHASE_STOPPING, signal_number);
    } else if (signal_number == SIGINT) {
        signal_ranks(launcher, SIGKILL);
    }
}

/* Blocks the signals that the launcher waits for. One that is ignored, as SIGHUP is under nohup,
 * stays ignored. */
static void take_over_signals(struct launcher *launcher)
{
    static const int signals[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigemptyset(&launcher->handled);
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction action;
        sigaction(signals[i], NULL, &action);
        if (action.sa_handler != SIG_IGN)
            sigaddset(&launcher->handled, signals[i]);
    }
    sigset_t blocked = launcher->handled;
    /* A closed stderr must not end the launcher, and with it the ranks. */
    sigaddset(&blocked, SIGPIPE);
    sigprocmask(SIG_BLOCK, &blocked, &launcher->original_mask);
    /* The ranks inherit these. They are not in the terminal's foreground group, so the terminal
     * would otherwise suspend one that uses it, and nothing would say so. */
    signal(SIGTTIN, SIG_IGN);
    signal(SIGTTOU, SIG_IGN);
}

/* Waits for a signal or the deadline, and acts on either. */
static void wait_for_event(struct launcher *launcher, uint64_t deadline_ms)
{
    uint64_t now_ms = system_now_ms();
    uint64_t wait_ms = deadline_ms > now_ms ? deadline_ms - now_ms : 0;
    struct timespec timeout = {(time_t)(wait_ms / 1000), (long)(wait_ms % 1000) * 1000000};
    int signal_number =
        sigtimedwait(&launcher->handled, NULL, deadline_ms == UINT64_MAX ? NULL : &timeout);
    if (signal_number > 0 && signal_number != SIGCHLD)
        on_signal(launcher, signal_number);
    reap_ranks(launcher);
    if (system_now_ms() >= launcher->kill_ms) {
        fprintf(stderr, "stepwell: killing the ranks that have not stopped within %d s\n",
                STOP_TIMEOUT_MS / 1000);
        signal_ranks(launcher, SIGKILL);
        launcher->kill_ms = UINT64_MAX;
    }
}

static void supervise(struct launcher *launcher)
{
    for (;;) {
        if (launcher->phase == PHASE_RESTARTING && count_ranks(launcher, RANK_RUNNING) == 0)
            finish_restart(launcher);
        uint64_t next_start_ms = start_due_ranks(launcher);
        bool will_start = launcher->phase == PHASE_RUNNING && next_start_ms != UINT64_MAX;
        if (!will_start && count_ranks(launcher, RANK_RUNNING) == 0)
            return;
        wait_for_event(launcher, will_start ? next_start_ms : launcher->kill_ms);
    }
}

int launcher_run(const struct arguments *arguments, struct local_cluster *cluster,
                 struct status *status)
{
    struct launcher *launcher =
        calloc(1, sizeof *launcher + arguments->trainers * sizeof *launcher->ranks);
    if (!launcher) {
        status_set_memory(status);
        return EXIT_FAILURE;
    }
    *launcher = (struct launcher){.arguments = arguments,
                                  .cluster = cluster,
                                  .status = status,
                                  .kill_ms = UINT64_MAX,
                                  .steps_at_restart = UINT64_MAX,
                                  .run = system_random(NULL),
                                  .count = arguments->trainers};
    int exit_status = EXIT_FAILURE;
    if (master_port_reserve(&launcher->port, status)) {
        take_over_signals(launcher);
        supervise(launcher);
        exit_status = launcher->exit_status;
    }
    master_port_release(&launcher->port);
    free(launcher);
    return exit_status;
}
