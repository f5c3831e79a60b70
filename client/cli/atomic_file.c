#include "client/cli/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/stat.h>

#include "common/base/system.h"
#include "common/base/text.h"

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
static bool resolve(struct atomic_file *file, const char *path, struct status *status)
{
    struct stat found;
    if (stat(path, &found) != 0) {
        text_format(file->path, sizeof file->path, "%s", path);
        return errno == ENOENT || fail_to("create", path, status);
    }
    if (!S_ISREG(found.st_mode))
        return fail(status, CODE_INVALID,
                    "%s is %s; give --output a file's name, such as model.safetensors", path,
                    S_ISDIR(found.st_mode) ? "a folder" : "not a plain file");
    return realpath(path, file->path) || fail_to("find", path, status);
}

/* With its last slash. */
static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash + 1 - path) : 0;
}

bool atomic_file_open(struct atomic_file *file, const char *path, struct status *status)
{
    file->descriptor = -1;
    if (!resolve(file, path, status))
        return false;
    text_format(temporary, sizeof temporary, "%.*s.stepwell-%016" PRIx64 ".part",
                folder_length(file->path), file->path, system_random(NULL));
    catch_signals();
    file->descriptor = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return file->descriptor >= 0 || fail_to("create", file->path, status);
}

bool atomic_file_write(struct atomic_file *file, uint64_t offset, const void *data, size_t bytes,
                       struct status *status)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t written = pwrite(file->descriptor, (const char *)data + done, bytes - done,
                                 (off_t)(offset + done));
        if (written < 0)
            return fail_to("write", file->path, status);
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

bool atomic_file_commit(struct atomic_file *file, struct status *status)
{
    if (fsync(file->descriptor) != 0)
        return fail_to("sync", file->path, status);
    if (rename(temporary, file->path) != 0)
        return fail_to("create", file->path, status);
    sync_folder(file->path);
    return true;
}

void atomic_file_close(struct atomic_file *file)
{
    if (file->descriptor < 0)
        return;
    close(file->descriptor);
    unlink(temporary);
}
