/* Secrets reach rclone only through its environment, and are taken out of whatever it says. */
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
    STOP_TIMEOUT_MS = 2000, /* for it to take back the parts of an upload */
    CANCEL_INTERVAL_MS = 20,
    REAP_INTERVAL_MS = 2,
    MAX_ARGUMENTS = 12,
    LOG_TAIL_BYTES = 16384,
    CHANNEL_BYTES = 1 << 20,
    LIFELINE_FILENO = STDERR_FILENO + 1,
};

static const char *const fixed_settings[] = {
    "RCLONE_CONFIG=/dev/null",
    "RCLONE_CONTIMEOUT=10s",
    "RCLONE_TIMEOUT=60s",
    "RCLONE_RETRIES=1", /* a whole command cannot be run again, since its input is gone */
    "RCLONE_LOW_LEVEL_RETRIES=4",
    "RCLONE_BUFFER_SIZE=0",
    "RCLONE_USE_SERVER_MODTIME=true",
    /* So a mistyped name is an error rather than a new bucket, and fewer rights are needed. */
    "RCLONE_S3_NO_CHECK_BUCKET=true",
    "RCLONE_GCS_NO_CHECK_BUCKET=true",
    "RCLONE_AZUREBLOB_NO_CHECK_CONTAINER=true",
    "RCLONE_GCS_BUCKET_POLICY_ONLY=true",
    "RCLONE_S3_UPLOAD_CUTOFF=1B", /* a part can be sent again, but a whole stream cannot */
    /* Under KMS encryption an ETag is no checksum. The store still checks each part's. */
    "RCLONE_S3_USE_MULTIPART_ETAG=false",
    "RCLONE_AZUREBLOB_UPLOAD_CONCURRENCY=4",
};
#define FIXED_SETTINGS (sizeof fixed_settings / sizeof *fixed_settings)

/* ---- Errors */

static void mask(char *text, const char *secret)
{
    size_t length = secret ? strlen(secret) : 0;
    for (; length > 0 && (text = strstr(text, secret)); text += length)
        memset(text, '*', length);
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
    /* A URL's query may be a signature, spelt otherwise than it was given. */
    while ((text = strchr(text, '?')))
        memset(text, '*', strcspn(text, " \"\n"));
}

/* Makes one line of it, without the rules and padding that some providers draw. */
static void squeeze(char *text)
{
    char *to = text;
    for (const char *from = text; *from; from++) {
        char letter = strchr("\r\n\t", *from) ? ' ' : *from;
        if (to == text || letter != to[-1] || !strchr(" -*", letter))
            *to++ = letter;
    }
    to -= to > text && to[-1] == ' ';
    *to = '\0';
}

static bool explain(const struct rclone *rclone, const char *cause, struct status *status)
{
    return fail(status, CODE_UNAVAILABLE,
                "cannot %s %s: %s; check the bucket, the endpoint and the credentials",
                rclone->step, blob_store_locate(rclone->blobs, rclone->path.text).text, cause);
}

/* Its last words start with "Failed to", and repeat the cause. */
static bool explain_exit(const struct rclone *rclone, int ending, struct status *status)
{
    char log[LOG_TAIL_BYTES + 1] = "";
    off_t start = lseek(rclone->log, 0, SEEK_END) - LOG_TAIL_BYTES;
    if (pread(rclone->log, log, LOG_TAIL_BYTES, start > 0 ? start : 0) < 0)
        log[0] = '\0';
    mask_secrets(log, rclone->blobs->config);
    squeeze(log);
    const char *words = log;
    for (const char *later = log; (later = strstr(later, "Failed to")); later++)
        words = later;
    char cause[640];
    text_format(cause, sizeof cause, "rclone %s %d%s",
                WIFSIGNALED(ending) ? "was ended by signal" : "exited with status",
                WIFSIGNALED(ending) ? WTERMSIG(ending) : WEXITSTATUS(ending), *words ? ": " : "");
    text_escape(cause + strlen(cause), sizeof cause - strlen(cause), words);
    return explain(rclone, cause, status);
}

/* ---- Starting */

/* One of the user's RCLONE_ variables could make every write a dry run. AWS_CA_BUNDLE, which stops
 * Debian 12's rclone from starting, is passed on as a setting. */
static bool is_inherited(const char *variable)
{
    return strstr(variable, "RCLONE_") != variable &&
           strstr(variable, "AWS_CA_BUNDLE=") != variable;
}

static const char **make_environment(const struct storage_config *config)
{
    size_t count = 0;
    while (environ[count])
        count++;
    const char **variables = calloc(count + FIXED_SETTINGS + MAX_SETTINGS + 1, sizeof *variables);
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

/* In a process group of its own, so that Ctrl-C does not cut short a last checkpoint. */
static int spawn(struct rclone *rclone, const char **arguments, const char **environment,
                 int channel, int lifeline)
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
    int error = ENOMEM;
    if (environment && posix_spawn_file_actions_adddup2(&actions, channel, STDIN_FILENO) == 0 &&
        posix_spawn_file_actions_adddup2(&actions, channel, STDOUT_FILENO) == 0 &&
        posix_spawn_file_actions_adddup2(&actions, rclone->log, STDERR_FILENO) == 0 &&
        posix_spawn_file_actions_adddup2(&actions, lifeline, LIFELINE_FILENO) == 0 &&
        posix_spawn_file_actions_addclosefrom_np(&actions, LIFELINE_FILENO + 1) == 0)
        error = posix_spawnp(&rclone->pid, "rclone", &actions, &attributes, (char **)arguments,
                             (char **)environment);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return error;
}

/* Has the kernel kill rclone when the pipe loses its writer, so it ends with this process however
 * that ends. An upload is spared, to take back its parts. Failing this, rclone's timeouts end it.
 */
static void tether(const struct rclone *rclone, int lifeline)
{
    if (!rclone->uploads && fcntl(lifeline, F_SETOWN, rclone->pid) == 0 &&
        fcntl(lifeline, F_SETSIG, SIGKILL) == 0)
        fcntl(lifeline, F_SETFL, O_ASYNC);
}

static int spawn_tethered(struct rclone *rclone, const char **arguments, int channel)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return errno;
    rclone->lifeline = ends[1];
    const char **environment = make_environment(rclone->blobs->config);
    int error = spawn(rclone, arguments, environment, channel, ends[0]);
    if (!error)
        tether(rclone, ends[0]);
    free(environment);
    close(ends[0]);
    return error;
}

/* If this process is killed, a pipe would show rclone a clean end to its upload. A socket that is
 * closed with a byte unread shows it an error. Returns an errno. */
static int launch(struct rclone *rclone, const char **arguments)
{
    int ends[2];
    rclone->log = memfd_create("rclone", MFD_CLOEXEC);
    if (rclone->log < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    rclone->channel = ends[0];
    for (int i = 0; i < 2; i++)
        setsockopt(ends[i], SOL_SOCKET, SO_SNDBUF, &(int){CHANNEL_BYTES}, sizeof(int));
    int error = rclone->uploads && write(ends[1], "", 1) != 1
                    ? errno
                    : spawn_tethered(rclone, arguments, ends[1]);
    close(ends[1]);
    return error;
}

/* `line` is the whole command. */
static bool start(struct rclone *rclone, const char **line, struct status *status)
{
    rclone->channel = rclone->lifeline = -1;
    int error = launch(rclone, line);
    if (!error)
        return true;
    rclone->pid = 0;
    rclone_stop(rclone);
    return fail(status, error == ENOENT ? CODE_PRECONDITION : CODE_UNAVAILABLE,
                "%s needs rclone, which cannot be run: %s; %s", rclone->blobs->config->location,
                strerror(error),
                error == ENOENT ? "install it, and put it on the PATH"
                                : "check its installation, and the limits on processes and files");
}

bool rclone_start(struct rclone *rclone, const char *const *arguments, struct status *status)
{
    struct location remote;
    text_format(remote.text, sizeof remote.text, "%s/%s", rclone->blobs->config->remote,
                rclone->path.text);
    const char *line[MAX_ARGUMENTS + 3] = {"rclone"};
    size_t count = 1;
    while (*arguments)
        line[count++] = *arguments++;
    line[count] = remote.text;
    return blob_store_goes_on(rclone->blobs, status) && start(rclone, line, status);
}

/* ---- Talking */

static bool await(const struct rclone *rclone, short events, struct status *status)
{
    while (blob_store_goes_on(rclone->blobs, status)) {
        if (poll(&(struct pollfd){rclone->channel, events, 0}, 1, CANCEL_INTERVAL_MS) > 0) {
            blob_store_note_progress(rclone->blobs);
            return true;
        }
    }
    return false;
}

bool rclone_send(struct rclone *rclone, const void *data, size_t bytes, struct status *status)
{
    for (size_t done = 0; done < bytes;) {
        if (!await(rclone, POLLOUT, status))
            return false;
        ssize_t count = send(rclone->channel, (const char *)data + done, bytes - done,
                             MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count >= 0)
            done += (size_t)count;
        else if (errno != EAGAIN)
            return errno == EPIPE || errno == ECONNRESET
                       ? rclone_wait(rclone, status) && explain(rclone, "rclone left early", status)
                       : explain(rclone, strerror(errno), status);
    }
    return true;
}

void rclone_end_input(struct rclone *rclone)
{
    shutdown(rclone->channel, SHUT_WR);
}

bool rclone_receive(struct rclone *rclone, void *data, size_t size, size_t *count,
                    struct status *status)
{
    if (!await(rclone, POLLIN, status))
        return false;
    ssize_t received = recv(rclone->channel, data, size, 0);
    *count = received > 0 ? (size_t)received : 0;
    return received >= 0 || explain(rclone, strerror(errno), status);
}

/* ---- Ending */

/* `*ending` is left alone if the host program has reaped it. */
static bool reap(struct rclone *rclone, int flags, int *ending)
{
    if (rclone->pid && waitpid(rclone->pid, ending, flags) != 0)
        rclone->pid = 0;
    return rclone->pid == 0;
}

bool rclone_wait(struct rclone *rclone, struct status *status)
{
    int ending = -1;
    while (!reap(rclone, WNOHANG, &ending)) {
        if (!blob_store_goes_on(rclone->blobs, status))
            return false;
        poll(NULL, 0, REAP_INTERVAL_MS);
    }
    if (ending == -1)
        return fail(status, CODE_PRECONDITION,
                    "rclone's exit status was lost; start Stepwell with SIGCHLD not ignored");
    return ending == 0 || explain_exit(rclone, ending, status);
}

/* The channel is closed last, so that a live rclone never takes that for the end of its input. */
void rclone_stop(struct rclone *rclone)
{
    int ending;
    if (rclone->uploads && !reap(rclone, WNOHANG, &ending)) {
        kill(rclone->pid, SIGTERM);
        for (uint64_t deadline_ms = system_now_ms() + STOP_TIMEOUT_MS;
             !reap(rclone, WNOHANG, &ending) && system_now_ms() < deadline_ms;)
            poll(NULL, 0, REAP_INTERVAL_MS);
    }
    if (!reap(rclone, WNOHANG, &ending)) {
        kill(rclone->pid, SIGKILL);
        while (waitpid(rclone->pid, &ending, 0) < 0 && errno == EINTR)
            continue;
    }
    if (rclone->channel >= 0)
        close(rclone->channel);
    if (rclone->lifeline >= 0)
        close(rclone->lifeline);
    if (rclone->log >= 0)
        close(rclone->log);
}

/* ---- The version */

bool rclone_check_version(const struct blob_store *blobs, struct status *status)
{
    static const char prefix[] = "rclone v1.";
    const struct storage_config *config = blobs->config;
    struct rclone rclone = {.blobs = blobs, .step = "reach"};
    if (!start(&rclone, (const char *[]){"rclone", "version", NULL}, status))
        return false;
    char text[1024] = "";
    bool ok = true;
    for (size_t used = 0, count = 1; ok && count > 0; used += count)
        ok = rclone_receive(&rclone, text + used, sizeof text - 1 - used, &count, status);
    ok = ok && rclone_wait(&rclone, status);
    rclone_stop(&rclone);
    /* A build that gives no such version is a later one, or is from source. */
    if (!ok || strncmp(text, prefix, strlen(prefix)) != 0)
        return ok;
    unsigned long minor = strtoul(text + strlen(prefix), NULL, 10);
    return minor >= config->rclone.minor ||
           fail(status, CODE_PRECONDITION,
                "%s needs rclone 1.%u or later for %s, and the one on the PATH is 1.%lu; install a "
                "current one from rclone.org",
                config->location, config->rclone.minor, config->rclone.purpose, minor);
}
