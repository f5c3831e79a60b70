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

/* This is set before the signal handlers are installed, and never changes. The name is random, so a
 * handler may remove it even before the file is created or after it is renamed. */
static char temporary_path[PATH_MAX + 64];

static void on_fatal_signal(int number)
{
    unlink(temporary_path);
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_signals(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++)
        if (signal(fatal[i], on_fatal_signal) == SIG_IGN) /* as under nohup */
            signal(fatal[i], SIG_IGN);
    /* A write past the limit on file size then fails with an error that can be reported. */
    signal(SIGXFSZ, SIG_IGN);
}

static bool fail_to(const char *verb, const char *path, struct status *status)
{
    return fail(status, CODE_UNAVAILABLE, "cannot %s %s: %s; mend that, or choose another --output",
                verb, path, strerror(errno));
}

/* Works out the file's final path. It follows links and refuses devices, because a rename would
 * replace the link or the device itself, when the user means what it leads to. */
static bool resolve(struct atomic_file *file, const char *path, struct status *status)
{
    struct stat found;
    if (stat(path, &found) != 0) {
        text_format(file->path, sizeof file->path, "%s", path);
        if (errno != ENOENT)
            return fail_to("create", path, status);
        return true;
    }
    if (!S_ISREG(found.st_mode))
        return fail(status, CODE_INVALID,
                    "%s is %s; give --output a file's name, such as model.safetensors", path,
                    S_ISDIR(found.st_mode) ? "a folder" : "not a plain file");
    if (!realpath(path, file->path))
        return fail_to("find", path, status);
    return true;
}

/* Returns the length of a path's folder, including the last slash. */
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
    text_format(temporary_path, sizeof temporary_path, "%.*s.stepwell-%016" PRIx64 ".part",
                folder_length(file->path), file->path, system_random(NULL));
    catch_signals();
    file->descriptor = open(temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file->descriptor < 0)
        return fail_to("create", path, status);
    return true;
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
    if (rename(temporary_path, file->path) != 0)
        return fail_to("create", file->path, status);
    sync_folder(file->path);
    return true;
}

void atomic_file_close(struct atomic_file *file)
{
    if (file->descriptor < 0)
        return;
    close(file->descriptor);
    unlink(temporary_path);
}
