/* Secrets reach rclone only through its environment, since any user can read its arguments. They
 * are masked in whatever it prints. */
#include "storage/rclone.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/base/system.h"
#include "common/base/text.h"

enum {
    STOP_TIMEOUT_MS = 2000, /* for rclone to abort a multipart upload */
    CANCEL_INTERVAL_MS = 20,
    REAP_INTERVAL_MS = 2,
    MAX_ARGUMENTS = 12,
    LOG_TAIL_BYTES = 16384,
    SOCKET_BUFFER_BYTES = 1 << 20,
    KILL_PIPE_FILENO = STDERR_FILENO + 1,
};

static const char *const fixed_settings[] = {
    "RCLONE_CONFIG=/dev/null",
    "RCLONE_CONTIMEOUT=10s",
    "RCLONE_TIMEOUT=60s",
    "RCLONE_RETRIES=1", /* a whole command cannot be run again, since its input is gone */
    "RCLONE_LOW_LEVEL_RETRIES=4",
    "RCLONE_BUFFER_SIZE=0",
    "RCLONE_USE_SERVER_MODTIME=true",
    /* These make a mistyped name an error rather than a new bucket, and need fewer permissions. */
    "RCLONE_S3_NO_CHECK_BUCKET=true",
    "RCLONE_GCS_NO_CHECK_BUCKET=true",
    "RCLONE_AZUREBLOB_NO_CHECK_CONTAINER=true",
    "RCLONE_GCS_BUCKET_POLICY_ONLY=true",
    "RCLONE_S3_UPLOAD_CUTOFF=1B", /* a part can be sent again, but a whole stream cannot */
    /* Under KMS encryption an ETag is no checksum. The store still checks each part's. */
    "RCLONE_S3_USE_MULTIPART_ETAG=false",
    "RCLONE_AZUREBLOB_UPLOAD_CONCURRENCY=4",
};
#define FIXED_SETTING_COUNT (sizeof fixed_settings / sizeof *fixed_settings)

/* ---- Errors */

static void mask(char *text, const char *secret)
{
    if (!secret || !*secret)
        return;
    size_t length = strlen(secret);
    for (char *found = strstr(text, secret); found; found = strstr(found + length, secret))
        memset(found, '*', length);
}

static void mask_secrets(char *text, const struct storage_config *config)
{
    static const char *const variables[] = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY",
                                            "AWS_SESSION_TOKEN", "AZURE_CLIENT_SECRET"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++)
        mask(text, getenv(variables[i]));
    for (size_t i = 0; i < config->setting_count; i++)
        if (config->settings[i].secret)
            mask(text, strchr(config->settings[i].variable, '=') + 1);
    /* A URL's query may be a signature that rclone has encoded anew, so all are masked. */
    while ((text = strchr(text, '?')))
        memset(text, '*', strcspn(text, " \"\n"));
}

/* Makes one line of the text, and shortens the runs of spaces, dashes and stars that some providers
 * use as rules and padding. */
static void flatten(char *text)
{
    char *to = text;
    for (const char *from = text; *from; from++) {
        char letter = strchr("\r\n\t", *from) ? ' ' : *from;
        if (to == text || letter != to[-1] || !strchr(" -*", letter))
            *to++ = letter;
    }
    if (to > text && to[-1] == ' ')
        to--;
    *to = '\0';
}

static bool fail_with_cause(const struct rclone *rclone, const char *cause, struct status *status)
{
    return fail(status, CODE_UNAVAILABLE,
                "cannot %s %s: %s; check the bucket, the endpoint and the credentials",
                rclone->operation, blob_store_locate(rclone->blobs, rclone->path.text).text, cause);
}

/* Reports how rclone ended, with the end of its log, and returns false. Its final message starts
 * with "Failed to" and repeats the cause, so only that is quoted. */
static bool fail_with_exit(const struct rclone *rclone, int wait_status, struct status *status)
{
    char log[LOG_TAIL_BYTES + 1] = "";
    off_t start = lseek(rclone->log, 0, SEEK_END) - LOG_TAIL_BYTES;
    if (pread(rclone->log, log, LOG_TAIL_BYTES, start > 0 ? start : 0) < 0)
        log[0] = '\0';
    mask_secrets(log, rclone->blobs->config);
    flatten(log);
    const char *last_error = log;
    for (const char *later = log; (later = strstr(later, "Failed to")); later++)
        last_error = later;
    char cause[640];
    text_format(cause, sizeof cause, "rclone %s %d%s",
                WIFSIGNALED(wait_status) ? "was ended by signal" : "exited with status",
                WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : WEXITSTATUS(wait_status),
                *last_error ? ": " : "");
    text_escape(cause + strlen(cause), sizeof cause - strlen(cause), last_error);
    return fail_with_cause(rclone, cause, status);
}

/* ---- Starting */

/* Returns whether rclone gets this variable of our environment. The user's RCLONE_ variables are
 * dropped, as one of them could make every write a dry run. AWS_CA_BUNDLE stops Debian 12's rclone
 * from starting, so it is passed on as a setting instead. */
static bool is_inherited(const char *variable)
{
    return strstr(variable, "RCLONE_") != variable &&
           strstr(variable, "AWS_CA_BUNDLE=") != variable;
}

/* Returns rclone's environment, or NULL if out of memory. The caller frees the array only. */
static const char **make_environment(const struct storage_config *config)
{
    size_t count = 0;
    while (environ[count])
        count++;
    const char **variables =
        calloc(count + FIXED_SETTING_COUNT + MAX_SETTINGS + 1, sizeof *variables);
    if (!variables)
        return NULL;
    const char **next = mempcpy(variables, fixed_settings, sizeof fixed_settings);
    for (size_t i = 0; i < config->setting_count; i++)
        *next++ = config->settings[i].variable;
    for (size_t i = 0; i < count; i++)
        if (is_inherited(environ[i]))
            *next++ = environ[i];
    return variables;
}

/* Spawns rclone with the child's ends of the socket and the pipe. Returns 0 or an errno. rclone
 * gets a process group of its own, so that Ctrl-C does not cut short a last checkpoint. */
static int spawn(struct rclone *rclone, const char **command, int child_socket, int child_pipe)
{
    sigset_t none;
    sigset_t all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                              POSIX_SPAWN_SETPGROUP);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int failed = posix_spawn_file_actions_adddup2(&actions, child_socket, STDIN_FILENO);
    failed |= posix_spawn_file_actions_adddup2(&actions, child_socket, STDOUT_FILENO);
    failed |= posix_spawn_file_actions_adddup2(&actions, rclone->log, STDERR_FILENO);
    failed |= posix_spawn_file_actions_adddup2(&actions, child_pipe, KILL_PIPE_FILENO);
    failed |= posix_spawn_file_actions_addclosefrom_np(&actions, KILL_PIPE_FILENO + 1);

    const char **environment = make_environment(rclone->blobs->config);
    int error = ENOMEM;
    if (environment && !failed)
        error = posix_spawnp(&rclone->pid, "rclone", &actions, &attributes, (char **)command,
                             (char **)environment);
    free(environment);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return error;
}

/* Has the kernel send SIGKILL to the child when the pipe loses its writer, so that the child ends
 * with this process, however this process ends. If that fails, rclone's own timeouts end it. */
static void kill_when_pipe_closes(pid_t child, int child_pipe)
{
    if (fcntl(child_pipe, F_SETOWN, child) != 0)
        return;
    if (fcntl(child_pipe, F_SETSIG, SIGKILL) != 0)
        return;
    fcntl(child_pipe, F_SETFL, O_ASYNC);
}

/* Makes the descriptors and spawns rclone. Returns 0 or an errno. Whatever has been stored in
 * `rclone` by then is left for rclone_stop(). */
static int launch(struct rclone *rclone, const char **command)
{
    rclone->log = memfd_create("rclone", MFD_CLOEXEC);
    if (rclone->log < 0)
        return errno;
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0)
        return errno;
    rclone->socket = sockets[0];
    int child_socket = sockets[1];
    for (int i = 0; i < 2; i++)
        setsockopt(sockets[i], SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BUFFER_BYTES}, sizeof(int));

    /* If this process is killed, rclone must not see a clean end of its input and complete the
     * upload. A socket that is closed with a byte unread shows its peer an error instead. So an
     * upload leaves one byte unread at our end. */
    int error = 0;
    int pipe_ends[2];
    if ((rclone->uploads && write(child_socket, "", 1) != 1) || pipe2(pipe_ends, O_CLOEXEC) != 0) {
        error = errno;
    } else {
        rclone->kill_pipe = pipe_ends[1];
        error = spawn(rclone, command, child_socket, pipe_ends[0]);
        /* An upload outlives this process, so that it can abort the parts that it has sent. */
        if (!error && !rclone->uploads)
            kill_when_pipe_closes(rclone->pid, pipe_ends[0]);
        close(pipe_ends[0]);
    }
    close(child_socket);
    return error;
}

/* Starts a whole command line, whose first word is "rclone". */
static bool start_command(struct rclone *rclone, const char **command, struct status *status)
{
    rclone->socket = rclone->kill_pipe = -1;
    int error = launch(rclone, command);
    if (!error)
        return true;
    rclone->pid = 0;
    rclone_stop(rclone);
    bool is_missing = error == ENOENT;
    return fail(status, is_missing ? CODE_PRECONDITION : CODE_UNAVAILABLE,
                "%s needs rclone, which cannot be run: %s; %s", rclone->blobs->config->location,
                strerror(error),
                is_missing ? "install it, and put it on the PATH"
                           : "check its installation, and the limits on processes and files");
}

bool rclone_start(struct rclone *rclone, const char *const *arguments, struct status *status)
{
    if (!blob_store_check_not_cancelled(rclone->blobs, status))
        return false;
    struct location remote;
    text_format(remote.text, sizeof remote.text, "%s/%s", rclone->blobs->config->remote,
                rclone->path.text);
    const char *command[MAX_ARGUMENTS + 3] = {"rclone"};
    size_t count = 1;
    while (*arguments)
        command[count++] = *arguments++;
    command[count] = remote.text;
    return start_command(rclone, command, status);
}

/* ---- Input and output */

static bool wait_for_socket(const struct rclone *rclone, short events, struct status *status)
{
    while (blob_store_check_not_cancelled(rclone->blobs, status)) {
        if (poll(&(struct pollfd){rclone->socket, events, 0}, 1, CANCEL_INTERVAL_MS) > 0) {
            blob_store_note_progress(rclone->blobs);
            return true;
        }
    }
    return false;
}

bool rclone_send(struct rclone *rclone, const void *data, size_t bytes, struct status *status)
{
    for (size_t done = 0; done < bytes;) {
        if (!wait_for_socket(rclone, POLLOUT, status))
            return false;
        ssize_t count = send(rclone->socket, (const char *)data + done, bytes - done,
                             MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count >= 0) {
            done += (size_t)count;
        } else if (errno == EPIPE || errno == ECONNRESET) {
            /* rclone has exited, and its own error says more than ours. */
            if (!rclone_wait(rclone, status))
                return false;
            return fail_with_cause(rclone, "rclone left early", status);
        } else if (errno != EAGAIN) {
            return fail_with_cause(rclone, strerror(errno), status);
        }
    }
    return true;
}

void rclone_end_input(struct rclone *rclone)
{
    shutdown(rclone->socket, SHUT_WR);
}

bool rclone_receive(struct rclone *rclone, void *data, size_t size, size_t *count,
                    struct status *status)
{
    if (!wait_for_socket(rclone, POLLIN, status))
        return false;
    ssize_t received = recv(rclone->socket, data, size, 0);
    *count = received > 0 ? (size_t)received : 0;
    return received >= 0 || fail_with_cause(rclone, strerror(errno), status);
}

/* ---- Ending */

/* Reaps rclone if it has exited, without waiting, and returns whether it is gone. `*wait_status` is
 * left alone if the program that hosts Stepwell has reaped it first. */
static bool try_reap(struct rclone *rclone, int *wait_status)
{
    if (rclone->pid && waitpid(rclone->pid, wait_status, WNOHANG) != 0)
        rclone->pid = 0;
    return rclone->pid == 0;
}

bool rclone_wait(struct rclone *rclone, struct status *status)
{
    int wait_status = -1;
    while (!try_reap(rclone, &wait_status)) {
        if (!blob_store_check_not_cancelled(rclone->blobs, status))
            return false;
        poll(NULL, 0, REAP_INTERVAL_MS);
    }
    if (wait_status == -1)
        return fail(status, CODE_PRECONDITION,
                    "rclone's exit status was lost; start Stepwell with SIGCHLD not ignored");
    if (wait_status != 0)
        return fail_with_exit(rclone, wait_status, status);
    return true;
}

void rclone_stop(struct rclone *rclone)
{
    int wait_status;
    if (rclone->uploads && !try_reap(rclone, &wait_status)) {
        kill(rclone->pid, SIGTERM);
        uint64_t deadline_ms = system_now_ms() + STOP_TIMEOUT_MS;
        while (!try_reap(rclone, &wait_status) && system_now_ms() < deadline_ms)
            poll(NULL, 0, REAP_INTERVAL_MS);
    }
    if (!try_reap(rclone, &wait_status)) {
        kill(rclone->pid, SIGKILL);
        while (waitpid(rclone->pid, &wait_status, 0) < 0 && errno == EINTR)
            continue;
    }
    /* The socket is closed last, since a live rclone could take that for the end of input. */
    if (rclone->socket >= 0)
        close(rclone->socket);
    if (rclone->kill_pipe >= 0)
        close(rclone->kill_pipe);
    if (rclone->log >= 0)
        close(rclone->log);
}

/* ---- The version */

bool rclone_check_version(const struct blob_store *blobs, struct status *status)
{
    static const char prefix[] = "rclone v1.";
    const struct storage_config *config = blobs->config;
    struct rclone rclone = {.blobs = blobs, .operation = "reach"};
    if (!start_command(&rclone, (const char *[]){"rclone", "version", NULL}, status))
        return false;
    char text[1024] = "";
    bool ok = true;
    for (size_t used = 0, count = 1; ok && count > 0; used += count)
        ok = rclone_receive(&rclone, text + used, sizeof text - 1 - used, &count, status);
    if (ok)
        ok = rclone_wait(&rclone, status);
    rclone_stop(&rclone);
    if (!ok)
        return false;

    /* A build that does not call itself 1.x is a later one, or was built from source. */
    if (strncmp(text, prefix, strlen(prefix)) != 0)
        return true;
    unsigned long minor = strtoul(text + strlen(prefix), NULL, 10);
    const struct rclone_version *oldest = &config->oldest_rclone;
    if (minor < oldest->minor)
        return fail(
            status, CODE_PRECONDITION,
            "%s needs rclone 1.%u or later for %s, and the one on the PATH is 1.%lu; install a "
            "current one from rclone.org",
            config->location, oldest->minor, oldest->needed_for, minor);
    return true;
}
