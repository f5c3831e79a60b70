/* A store in a folder. A file is written under another name, synced and renamed, and then its
 * folder is synced: after a crash it is whole or absent. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sys/mman.h>
#include <sys/stat.h>

#include "common/base/text.h"
#include "storage/blob_store.h"

enum {
    /* Large files bypass the page cache, which costs several times the CPU of this one copy. */
    BUFFER_BYTES = 4 << 20,
    HUGE_PAGE_BYTES = 2 << 20,
};

struct stream {
    const struct blob_store *blobs;
    struct path path;
    int descriptor;
    struct location partial; /* empty unless there is one to remove */
    char *buffer;            /* NULL for a small file */
    size_t buffered;
};

static bool explain_errno(const char *step, const char *path, struct status *status)
{
    int error = errno;
    bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
    bool barred = error == EACCES || error == EPERM || error == EROFS;
    return fail(status, full ? CODE_EXHAUSTED : CODE_UNAVAILABLE, "cannot %s %s: %s; %s", step,
                path, strerror(error),
                full     ? "make room there, or keep fewer checkpoints"
                : barred ? "check its permissions and how it is mounted"
                         : "check the checkpoint storage");
}

static struct location parent_of(struct location location)
{
    char *slash = strrchr(location.text, '/');
    slash[slash == location.text] = '\0';
    return location;
}

/* ---- Folders */

static bool sync_folder(const char *path, struct status *status)
{
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some network file systems answer EINVAL, since their folders need no syncing. */
    bool ok = (descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL)) ||
              explain_errno("sync the folder", path, status);
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}

static bool make_folders(struct location folder, struct status *status)
{
    struct stat about;
    char *end = folder.text;
    for (char cut = '/'; cut; *end = cut) {
        end = strchrnul(end + 1, '/');
        cut = *end;
        *end = '\0';
        if (stat(folder.text, &about) == 0)
            continue;
        if (mkdir(folder.text, 0777) != 0 && errno != EEXIST)
            return explain_errno("make the folder", folder.text, status);
        if (!sync_folder(parent_of(folder).text, status))
            return false;
    }
    return true;
}

/* Lists `inner`, which is "" or a folder in `outer`. Only regular files count: to open a pipe would
 * be to hang. */
static bool list_one(const struct blob_store *blobs, const char *outer, const char *inner,
                     struct listing *listing, struct status *status)
{
    struct location location =
        blob_store_locate(blobs, *inner ? layout_join(outer, inner).text : outer);
    blob_store_note_progress(blobs);
    DIR *folder = opendir(location.text);
    if (!folder)
        return errno == ENOENT || explain_errno("list", location.text, status);
    bool ok = true;
    for (const struct dirent *entry; ok && (errno = 0, entry = readdir(folder));) {
        struct stat about;
        if (fstatat(dirfd(folder), entry->d_name, &about, 0) != 0)
            ok = errno == ENOENT || errno == ELOOP || explain_errno("list", location.text, status);
        else if (S_ISREG(about.st_mode))
            ok = listing_add(listing, inner, entry->d_name, (uint64_t)about.st_size, status);
        else if (S_ISDIR(about.st_mode) && !*inner)
            ok = listing_add(listing, entry->d_name, "", 0, status);
    }
    ok = ok && (errno == 0 || explain_errno("list", location.text, status));
    closedir(folder);
    return ok;
}

static bool folder_list(const struct blob_store *blobs, const char *folder, bool deep,
                        struct listing *listing, struct status *status)
{
    bool ok = list_one(blobs, folder, "", listing, status);
    for (size_t i = 0, count = listing->count; ok && deep && i < count; i++)
        if (layout_parse_checkpoint(listing->items[i].folder).id)
            ok = list_one(blobs, folder, listing->items[i].folder, listing, status);
    return ok;
}

static bool folder_remove(const struct blob_store *blobs, const char *folder,
                          const char *const *names, size_t count, struct status *status)
{
    struct location location = blob_store_locate(blobs, folder);
    struct stat about;
    if (strchr(folder, '/') && lstat(location.text, &about) == 0 && S_ISLNK(about.st_mode))
        return fail(status, CODE_PRECONDITION,
                    "%s is a link, and Stepwell deletes nothing through one; remove it yourself",
                    location.text);
    for (size_t i = 0; i < count; i++) {
        struct location file = blob_store_locate(blobs, layout_join(folder, names[i]).text);
        blob_store_note_progress(blobs);
        if (unlink(file.text) != 0 && errno != ENOENT)
            return explain_errno("remove", file.text, status);
    }
    /* Someone else may have removed the folder too. */
    return sync_folder(location.text, status) || access(location.text, F_OK) != 0;
}

static void folder_remove_if_empty(const struct blob_store *blobs, const char *folder)
{
    rmdir(blob_store_locate(blobs, folder).text);
}

/* ---- Files */

static struct stream *stream_new(const struct blob_store *blobs, const char *path,
                                 struct status *status)
{
    struct stream *stream = malloc(sizeof *stream);
    if (stream)
        *stream = (struct stream){.blobs = blobs, .path = layout_join("", path), .descriptor = -1};
    else
        status_set_memory(status);
    return stream;
}

static void folder_close(struct stream *stream)
{
    if (stream->descriptor >= 0)
        close(stream->descriptor);
    if (stream->partial.text[0])
        unlink(stream->partial.text);
    free(stream->buffer);
    free(stream);
}

/* A file system that cannot do it refuses, and is written through the cache. */
static void set_direct(struct stream *stream, bool direct)
{
    fcntl(stream->descriptor, F_SETFL, direct ? O_DIRECT : 0);
}

static bool start_partial(struct stream *stream, uint64_t bytes, struct status *status)
{
    struct location partial = blob_store_locate(stream->blobs, stream->path.text);
    text_append(partial.text, sizeof partial.text, PARTIAL_SUFFIX);
    if (!make_folders(parent_of(partial), status))
        return false;
    unlink(partial.text);
    stream->descriptor = open(partial.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (stream->descriptor < 0)
        return explain_errno("create", partial.text, status);
    stream->partial = partial;
    if (bytes < BUFFER_BYTES)
        return true;
    stream->buffer = aligned_alloc(HUGE_PAGE_BYTES, BUFFER_BYTES);
    if (!stream->buffer)
        return fail_memory(status);
    madvise(stream->buffer, BUFFER_BYTES, MADV_HUGEPAGE); /* fewer pages to pin for each write */
    set_direct(stream, true);
    return true;
}

static struct stream *folder_create(const struct blob_store *blobs, const char *path,
                                    uint64_t bytes, struct status *status)
{
    struct stream *stream = stream_new(blobs, path, status);
    if (stream && !start_partial(stream, bytes, status)) {
        folder_close(stream);
        return NULL;
    }
    return stream;
}

static bool write_all(struct stream *stream, const char *data, size_t bytes, struct status *status)
{
    for (size_t done = 0; done < bytes;) {
        if (!blob_store_goes_on(stream->blobs, status))
            return false;
        ssize_t count = write(stream->descriptor, data + done, bytes - done);
        if (count >= 0)
            done += (size_t)count;
        else if (errno == EINVAL && fcntl(stream->descriptor, F_GETFL) & O_DIRECT)
            set_direct(stream, false); /* a quota can cut a write short of a block's edge */
        else if (errno != EINTR)
            return explain_errno("write", stream->partial.text, status);
    }
    return true;
}

static bool folder_write(struct stream *stream, const void *data, size_t bytes,
                         struct status *status)
{
    if (!stream->buffer)
        return write_all(stream, data, bytes, status);
    for (size_t done = 0; done < bytes;) {
        size_t room = BUFFER_BYTES - stream->buffered;
        size_t count = bytes - done < room ? bytes - done : room;
        memcpy(stream->buffer + stream->buffered, (const char *)data + done, count);
        done += count;
        stream->buffered = (stream->buffered + count) % BUFFER_BYTES;
        if (count == room && !write_all(stream, stream->buffer, BUFFER_BYTES, status))
            return false;
    }
    return true;
}

static bool folder_finish(struct stream *stream, struct status *status)
{
    const char *partial = stream->partial.text;
    set_direct(stream, false); /* the tail is not whole blocks */
    if (!write_all(stream, stream->buffer, stream->buffered, status))
        return false;
    if (fsync(stream->descriptor) != 0)
        return explain_errno("sync", partial, status);
    int descriptor = stream->descriptor;
    stream->descriptor = -1;
    if (close(descriptor) != 0)
        return explain_errno("close", partial, status);
    struct location whole = blob_store_locate(stream->blobs, stream->path.text);
    if (!blob_store_goes_on(stream->blobs, status))
        return false;
    if (rename(partial, whole.text) != 0)
        return explain_errno("rename", partial, status);
    stream->partial.text[0] = '\0';
    return sync_folder(parent_of(whole).text, status);
}

static struct stream *folder_open(const struct blob_store *blobs, const char *path, uint64_t offset,
                                  struct status *status)
{
    struct stream *stream = stream_new(blobs, path, status);
    if (!stream)
        return NULL;
    struct location location = blob_store_locate(blobs, path);
    stream->descriptor = open(location.text, O_RDONLY | O_CLOEXEC);
    if (stream->descriptor >= 0 && lseek(stream->descriptor, (off_t)offset, SEEK_SET) >= 0)
        return stream;
    if (errno == ENOENT)
        blob_store_damaged(blobs, path, "is missing", status);
    else
        explain_errno("open", location.text, status);
    folder_close(stream);
    return NULL;
}

static bool folder_read(struct stream *stream, void *data, size_t bytes, struct status *status)
{
    for (size_t done = 0; done < bytes;) {
        if (!blob_store_goes_on(stream->blobs, status))
            return false;
        ssize_t count = read(stream->descriptor, (char *)data + done, bytes - done);
        if (count == 0)
            return blob_store_damaged(stream->blobs, stream->path.text, "is truncated", status);
        if (count > 0)
            done += (size_t)count;
        else if (errno != EINTR)
            return explain_errno("read", blob_store_locate(stream->blobs, stream->path.text).text,
                                 status);
    }
    return true;
}

const struct blob_store_kind folder_store = {
    .list = folder_list,
    .remove = folder_remove,
    .remove_if_empty = folder_remove_if_empty,
    .create = folder_create,
    .write = folder_write,
    .finish = folder_finish,
    .open = folder_open,
    .read = folder_read,
    .close = folder_close,
};
