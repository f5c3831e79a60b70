/* The blob store for a folder in a file system.
 *
 * A file is written as <name>.partial, synced and renamed, and then its folder is synced. So after
 * a crash the file is either whole or absent. */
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
    /* A file of at least this size is written with O_DIRECT, through an aligned buffer. The page
     * cache would cost several times as much CPU as the one copy into that buffer. */
    BUFFER_BYTES = 4 << 20,
    HUGE_PAGE_BYTES = 2 << 20,
};

/* Reports errno as "cannot OPERATION PATH", with a remedy, and returns false. */
static bool fail_errno(const char *operation, const char *path, struct status *status)
{
    int error = errno;
    enum code code = CODE_UNAVAILABLE;
    const char *remedy = "check the checkpoint storage";
    if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
        code = CODE_EXHAUSTED;
        remedy = "make room there, or keep fewer checkpoints";
    } else if (error == EACCES || error == EPERM || error == EROFS) {
        remedy = "check its permissions and how it is mounted";
    }
    return fail(status, code, "cannot %s %s: %s; %s", operation, path, strerror(error), remedy);
}

static struct location parent_of(struct location location)
{
    char *slash = strrchr(location.text, '/');
    if (slash == location.text)
        slash++; /* the root keeps its slash */
    *slash = '\0';
    return location;
}

/* ---- Folders */

static bool sync_folder(const char *path, struct status *status)
{
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno("sync the folder", path, status);
    bool ok = true;
    /* Some network file systems answer EINVAL, since their folders need no syncing. */
    if (fsync(descriptor) != 0 && errno != EINVAL)
        ok = fail_errno("sync the folder", path, status);
    close(descriptor);
    return ok;
}

/* Makes the folder and any missing parents, like `mkdir -p`, and makes each of them durable. */
static bool make_folders(struct location folder, struct status *status)
{
    char *end = folder.text;
    do {
        end = strchrnul(end + 1, '/');
        char separator = *end;
        *end = '\0';
        struct stat about;
        if (stat(folder.text, &about) != 0) {
            if (mkdir(folder.text, 0777) != 0 && errno != EEXIST)
                return fail_errno("make the folder", folder.text, status);
            if (!sync_folder(parent_of(folder).text, status))
                return false;
        }
        *end = separator;
    } while (*end);
    return true;
}

/* Adds the contents of `subfolder` to a listing of `folder`, or with "" those of `folder` itself.
 * Only regular files count as files, because opening a pipe would hang. */
static bool list_level(const struct blob_store *blobs, const char *folder, const char *subfolder,
                       struct listing *listing, struct status *status)
{
    struct location location =
        blob_store_locate(blobs, *subfolder ? layout_join(folder, subfolder).text : folder);
    blob_store_note_progress(blobs);
    DIR *directory = opendir(location.text);
    if (!directory)
        return errno == ENOENT || fail_errno("list", location.text, status);
    bool ok = true;
    while (ok) {
        errno = 0;
        const struct dirent *entry = readdir(directory);
        if (!entry) {
            if (errno != 0)
                ok = fail_errno("list", location.text, status);
            break;
        }
        struct stat about;
        if (fstatat(dirfd(directory), entry->d_name, &about, 0) != 0) {
            /* The file may have just been removed, or be a link that leads nowhere. */
            if (errno != ENOENT && errno != ELOOP)
                ok = fail_errno("list", location.text, status);
        } else if (S_ISREG(about.st_mode)) {
            ok = listing_add(listing, subfolder, entry->d_name, (uint64_t)about.st_size, status);
        } else if (S_ISDIR(about.st_mode) && !*subfolder) {
            ok = listing_add(listing, entry->d_name, "", 0, status);
        }
    }
    closedir(directory);
    return ok;
}

static bool folder_list(const struct blob_store *blobs, const char *folder, bool deep,
                        struct listing *listing, struct status *status)
{
    if (!list_level(blobs, folder, "", listing, status))
        return false;
    if (!deep)
        return true;
    size_t top_level_count = listing->count;
    for (size_t i = 0; i < top_level_count; i++) {
        const char *subfolder = listing->items[i].folder;
        if (layout_parse_checkpoint(subfolder).id == 0)
            continue;
        if (!list_level(blobs, folder, subfolder, listing, status))
            return false;
    }
    return true;
}

static bool folder_remove(const struct blob_store *blobs, const char *folder,
                          const char *const *names, size_t count, struct status *status)
{
    struct location location = blob_store_locate(blobs, folder);
    bool is_checkpoint = strchr(folder, '/') != NULL;
    struct stat about;
    if (is_checkpoint && lstat(location.text, &about) == 0 && S_ISLNK(about.st_mode))
        return fail(status, CODE_PRECONDITION,
                    "%s is a link, and Stepwell deletes nothing through one; remove it yourself",
                    location.text);
    for (size_t i = 0; i < count; i++) {
        struct location file = blob_store_locate(blobs, layout_join(folder, names[i]).text);
        blob_store_note_progress(blobs);
        if (unlink(file.text) != 0 && errno != ENOENT)
            return fail_errno("remove", file.text, status);
    }
    if (sync_folder(location.text, status))
        return true;
    /* The sync does not matter if another process has removed the folder itself. */
    return access(location.text, F_OK) != 0;
}

static void folder_remove_if_empty(const struct blob_store *blobs, const char *folder)
{
    rmdir(blob_store_locate(blobs, folder).text);
}

/* ---- Open files */

struct file_stream {
    const struct blob_store *blobs;
    struct path path;
    int descriptor;
    struct location partial; /* the partial file while it exists; otherwise empty */
    char *buffer;            /* NULL unless a large file is being written */
    size_t buffered;
};

static struct file_stream *file_of(struct blob_stream *stream)
{
    return (struct file_stream *)stream;
}

static struct file_stream *file_new(const struct blob_store *blobs, const char *path,
                                    struct status *status)
{
    struct file_stream *file = malloc(sizeof *file);
    if (!file) {
        status_set_memory(status);
        return NULL;
    }
    *file = (struct file_stream){.blobs = blobs, .path = layout_join("", path), .descriptor = -1};
    return file;
}

static void file_free(struct file_stream *file)
{
    if (file->descriptor >= 0)
        close(file->descriptor);
    if (file->partial.text[0])
        unlink(file->partial.text);
    free(file->buffer);
    free(file);
}

static void folder_close(struct blob_stream *stream)
{
    file_free(file_of(stream));
}

/* ---- Writing */

/* Turns O_DIRECT on or off. A file system that refuses it is written through the page cache. */
static void set_direct(struct file_stream *file, bool direct)
{
    fcntl(file->descriptor, F_SETFL, direct ? O_DIRECT : 0);
}

static bool create_partial(struct file_stream *file, uint64_t bytes, struct status *status)
{
    struct location partial = blob_store_locate(file->blobs, file->path.text);
    text_append(partial.text, sizeof partial.text, PARTIAL_SUFFIX);
    if (!make_folders(parent_of(partial), status))
        return false;
    unlink(partial.text);
    file->descriptor = open(partial.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file->descriptor < 0)
        return fail_errno("create", partial.text, status);
    file->partial = partial;
    if (bytes < BUFFER_BYTES)
        return true;

    file->buffer = aligned_alloc(HUGE_PAGE_BYTES, BUFFER_BYTES);
    if (!file->buffer)
        return fail_memory(status);
    madvise(file->buffer, BUFFER_BYTES, MADV_HUGEPAGE); /* each write then pins fewer pages */
    set_direct(file, true);
    return true;
}

static struct blob_stream *folder_create(const struct blob_store *blobs, const char *path,
                                         uint64_t bytes, struct status *status)
{
    struct file_stream *file = file_new(blobs, path, status);
    if (!file)
        return NULL;
    if (!create_partial(file, bytes, status)) {
        file_free(file);
        return NULL;
    }
    return (struct blob_stream *)file;
}

static bool write_all(struct file_stream *file, const char *data, size_t bytes,
                      struct status *status)
{
    for (size_t done = 0; done < bytes;) {
        if (!blob_store_check_not_cancelled(file->blobs, status))
            return false;
        ssize_t count = write(file->descriptor, data + done, bytes - done);
        if (count >= 0)
            done += (size_t)count;
        else if (errno == EINVAL && fcntl(file->descriptor, F_GETFL) & O_DIRECT)
            set_direct(file, false); /* a quota can cut a write short, and misalign the next */
        else if (errno != EINTR)
            return fail_errno("write", file->partial.text, status);
    }
    return true;
}

static bool folder_write(struct blob_stream *stream, const void *data, size_t bytes,
                         struct status *status)
{
    struct file_stream *file = file_of(stream);
    if (!file->buffer)
        return write_all(file, data, bytes, status);
    for (size_t done = 0; done < bytes;) {
        size_t room = BUFFER_BYTES - file->buffered;
        size_t count = bytes - done < room ? bytes - done : room;
        memcpy(file->buffer + file->buffered, (const char *)data + done, count);
        done += count;
        file->buffered += count;
        if (file->buffered == BUFFER_BYTES) {
            file->buffered = 0;
            if (!write_all(file, file->buffer, BUFFER_BYTES, status))
                return false;
        }
    }
    return true;
}

static bool folder_finish(struct blob_stream *stream, struct status *status)
{
    struct file_stream *file = file_of(stream);
    const char *partial = file->partial.text;
    set_direct(file, false); /* O_DIRECT takes only whole blocks, and the tail is not */
    if (!write_all(file, file->buffer, file->buffered, status))
        return false;
    if (fsync(file->descriptor) != 0)
        return fail_errno("sync", partial, status);
    int descriptor = file->descriptor;
    file->descriptor = -1;
    if (close(descriptor) != 0)
        return fail_errno("close", partial, status);

    struct location whole = blob_store_locate(file->blobs, file->path.text);
    if (!blob_store_check_not_cancelled(file->blobs, status))
        return false;
    if (rename(partial, whole.text) != 0)
        return fail_errno("rename", partial, status);
    file->partial.text[0] = '\0';
    return sync_folder(parent_of(whole).text, status);
}

/* ---- Reading */

static struct blob_stream *folder_open(const struct blob_store *blobs, const char *path,
                                       uint64_t offset, struct status *status)
{
    struct file_stream *file = file_new(blobs, path, status);
    if (!file)
        return NULL;
    struct location location = blob_store_locate(blobs, path);
    file->descriptor = open(location.text, O_RDONLY | O_CLOEXEC);
    if (file->descriptor >= 0 && lseek(file->descriptor, (off_t)offset, SEEK_SET) >= 0)
        return (struct blob_stream *)file;
    if (errno == ENOENT)
        blob_store_damaged(blobs, path, "is missing", status);
    else
        fail_errno("open", location.text, status);
    file_free(file);
    return NULL;
}

static bool folder_read(struct blob_stream *stream, void *data, size_t bytes, struct status *status)
{
    struct file_stream *file = file_of(stream);
    for (size_t done = 0; done < bytes;) {
        if (!blob_store_check_not_cancelled(file->blobs, status))
            return false;
        ssize_t count = read(file->descriptor, (char *)data + done, bytes - done);
        if (count == 0)
            return blob_store_damaged(file->blobs, file->path.text, "is truncated", status);
        if (count > 0)
            done += (size_t)count;
        else if (errno != EINTR)
            return fail_errno("read", blob_store_locate(file->blobs, file->path.text).text, status);
    }
    return true;
}

const struct blob_store_ops folder_store = {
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
