#include "client/cli/draft.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/stat.h>

#include "common/system.h"
#include "common/text.h"

/* Set before any handler is, and never again. The name is random, so it is safe to remove whether
 * or not the file exists yet, or still. */
static char temporary[PATH_MAX + 64];

static void remove_and_die(int number)
{
    unlink(temporary);
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_signals(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++)
        if (signal(fatal[i], remove_and_die) == SIG_IGN) /* as under nohup */
            signal(fatal[i], SIG_IGN);
    /* The write then fails, and says why. */
    signal(SIGXFSZ, SIG_IGN);
}

static bool fail_to(const char *verb, const char *path, struct status *status)
{
    return fail(status, CODE_UNAVAILABLE, "cannot %s %s: %s; mend that, or choose another --output",
                verb, path, strerror(errno));
}

/* A rename would replace a link or a device, where the user means what it leads to. */
static bool resolve(struct draft *draft, const char *path, struct status *status)
{
    struct stat found;
    if (stat(path, &found) != 0) {
        text_format(draft->path, sizeof draft->path, "%s", path);
        return errno == ENOENT || fail_to("create", path, status);
    }
    if (!S_ISREG(found.st_mode))
        return fail(status, CODE_INVALID,
                    "%s is %s; give --output a file's name, such as model.safetensors", path,
                    S_ISDIR(found.st_mode) ? "a folder" : "not a plain file");
    return realpath(path, draft->path) || fail_to("find", path, status);
}

/* With its last slash. */
static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash + 1 - path) : 0;
}

bool draft_open(struct draft *draft, const char *path, struct status *status)
{
    draft->descriptor = -1;
    if (!resolve(draft, path, status))
        return false;
    text_format(temporary, sizeof temporary, "%.*s.stepwell-%016" PRIx64 ".part",
                folder_length(draft->path), draft->path, system_random(NULL));
    catch_signals();
    draft->descriptor = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return draft->descriptor >= 0 || fail_to("create", draft->path, status);
}

bool draft_write(struct draft *draft, uint64_t offset, const void *data, size_t bytes,
                 struct status *status)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t written = pwrite(draft->descriptor, (const char *)data + done, bytes - done,
                                 (off_t)(offset + done));
        if (written < 0)
            return fail_to("write", draft->path, status);
        done += (size_t)written;
    }
    return true;
}

/* The file is whole and in place by now, so a folder that cannot be synced is no failure. */
static void sync_folder(const char *path)
{
    char folder[PATH_MAX + 1];
    text_format(folder, sizeof folder, "%.*s.", folder_length(path), path);
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return;
    fsync(descriptor);
    close(descriptor);
}

bool draft_commit(struct draft *draft, struct status *status)
{
    if (fsync(draft->descriptor) != 0)
        return fail_to("sync", draft->path, status);
    if (rename(temporary, draft->path) != 0)
        return fail_to("create", draft->path, status);
    sync_folder(draft->path);
    return true;
}

void draft_close(struct draft *draft)
{
    if (draft->descriptor < 0)
        return;
    close(draft->descriptor);
    unlink(temporary);
}
