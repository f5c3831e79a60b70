/* The stepwell-server program: reads the flags, sets up the log, and runs the server. It exits with
 * 0 when it is told to stop, 2 for a bad flag, and 1 for any other failure. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include <jansson.h>
#include <sys/resource.h>

#include "common/base/system.h"
#include "common/base/text.h"
#include "common/process/local_cluster.h"
#include "kernels/cpu/blas.h"
#include "server/server.h"

/* Raises the limit on open files as far as is allowed. The usual soft limit of 1,024 would be
 * reached at 500 trainers. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static void log_json(uint32_t shard, enum log_level level, const char *line)
{
    json_t *entry = json_pack("{s:s, s:s, s:i, s:s}", "time", log_time().text, "level",
                              log_level_name(level), "shard", (int)shard, "message", line);
    char *text = json_dumps(entry, JSON_COMPACT);
    if (text)
        fprintf(stderr, "%s\n", text);
    free(text);
    json_decref(entry);
}

static void write_log(void *context, enum log_level level, const char *line)
{
    const struct server_settings *settings = context;
    /* A shard that a program started for itself shares that program's terminal, so it logs only
     * trouble. */
    if (settings->owner_pid && level == LOG_INFO)
        return;
    char name[32];
    text_format(name, sizeof name, "shard %u", settings->shard);
    if (settings->log_json)
        log_json(settings->shard, level, line);
    else
        log_to_stderr(name, level, line);
}

int main(int argc, char **argv)
{
    struct server_settings settings;
    struct status status;
    if (!settings_parse(argc, argv, &settings, &status)) {
        char escaped[STATUS_MESSAGE_BYTES];
        text_escape(escaped, sizeof escaped, status.message);
        fprintf(stderr, "stepwell-server: %s\n", escaped);
        return 2;
    }
    signal(SIGPIPE, SIG_IGN);
    raise_descriptor_limit();
    system_use_one_heap();
    blas_prepare_environment();

    struct log log = {write_log, &settings};
    bool ok = server_run(&settings, &log, &status);
    if (!ok)
        log_line(&log, LOG_ERROR, "%s", status.message);
    /* An owner that ignores SIGCHLD never learns the exit status, so the result is printed too. */
    if (settings.owner_pid)
        printf("%s%s\n", ok ? LOCAL_SHARD_STOPPED : LOCAL_SHARD_FAILED, ok ? "" : status.message);
    return ok ? 0 : 1;
}
