/* The blob store for S3, Google Cloud Storage and Azure Blob Storage. Each operation is one run of
 * rclone. An object appears only once its upload is complete, so nothing needs renaming. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "storage/rclone.h"

enum {
    /* A key has at most 1,024 bytes, and rclone may spell each of them with three. */
    MAX_LINE_BYTES = 16384,
    GAP_BYTES = 16 << 20,
};

/* ---- Folders */

/* Adds one line of `rclone lsf` to the listing. A line is a size, a semicolon and a path, which
 * ends in a slash if it is a folder's. Anything more than one folder deep is left out. */
static bool add_line(struct listing *listing, char *line, struct status *status)
{
    char *semicolon = strchr(line, ';');
    if (!semicolon)
        return true;
    uint64_t bytes = strtoull(line, NULL, 10);
    char *path = semicolon + 1;
    char *slash = strchr(path, '/');
    if (!slash)
        return listing_add(listing, "", path, bytes, status);
    *slash = '\0';
    const char *name = slash + 1;
    if (strchr(name, '/'))
        return true;
    return listing_add(listing, path, name, bytes, status);
}

static bool read_listing(struct rclone *rclone, struct listing *listing, struct status *status)
{
    char text[MAX_LINE_BYTES];
    size_t used = 0;
    for (;;) {
        size_t count;
        if (!rclone_receive(rclone, text + used, sizeof text - used, &count, status))
            return false;
        if (count == 0)
            return rclone_wait(rclone, status);
        used += count;
        char *line = text;
        for (char *end; (end = memchr(line, '\n', used)); line = end + 1) {
            *end = '\0';
            used -= (size_t)(end + 1 - line);
            if (!add_line(listing, line, status))
                return false;
        }
        memmove(text, line, used);
    }
}

/* Prepares a command on a folder. The path gets a final slash, which saves rclone from first asking
 * the store whether it is a file. */
static struct rclone rclone_for_folder(const struct blob_store *blobs, const char *operation,
                                       const char *folder)
{
    return (struct rclone){.blobs = blobs, .operation = operation, .path = layout_join(folder, "")};
}

static bool object_list(const struct blob_store *blobs, const char *folder, bool deep,
                        struct listing *listing, struct status *status)
{
    static const char *const shallow[] = {"lsf", "--format=sp", NULL};
    static const char *const recursive[] = {"lsf", "--format=sp", "--recursive", "--files-only",
                                            NULL};
    struct rclone rclone = rclone_for_folder(blobs, "list", folder);
    if (!rclone_start(&rclone, deep ? recursive : shallow, status))
        return false;
    bool ok = read_listing(&rclone, listing, status);
    rclone_stop(&rclone);
    return ok;
}

/* rclone lists the folder and deletes the objects whose names it was sent, so with no names it
 * deletes nothing. The listing matters: without it, rclone would take an object that it could not
 * ask about for one that does not exist. */
static bool object_remove(const struct blob_store *blobs, const char *folder,
                          const char *const *names, size_t count, struct status *status)
{
    struct rclone rclone = rclone_for_folder(blobs, "remove files from", folder);
    if (!rclone_start(&rclone, (const char *[]){"delete", "--files-from-raw=-", NULL}, status))
        return false;
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        struct label line;
        text_format(line.text, sizeof line.text, "%s\n", names[i]);
        ok = rclone_send(&rclone, line.text, strlen(line.text), status);
    }
    rclone_end_input(&rclone);
    if (ok)
        ok = rclone_wait(&rclone, status);
    rclone_stop(&rclone);
    return ok;
}

/* A folder in an object store is only a prefix, and goes with its last object. */
static void object_remove_if_empty(const struct blob_store *blobs, const char *folder)
{
    (void)blobs;
    (void)folder;
}

/* ---- Files */

struct object_stream {
    struct rclone rclone;
    uint64_t position; /* in the object, of the next byte to be read */
};

static struct object_stream *object_of(struct blob_stream *stream)
{
    return (struct object_stream *)stream;
}

/* Starts `rclone COMMAND FLAG=VALUE` for a copy of `initial`, and returns that copy. */
static struct blob_stream *start_stream(struct object_stream initial, const char *command,
                                        const char *flag, uint64_t value, struct status *status)
{
    char option[48];
    text_format(option, sizeof option, "%s=%" PRIu64, flag, value);
    struct object_stream *object = malloc(sizeof *object);
    if (!object) {
        status_set_memory(status);
        return NULL;
    }
    *object = initial;
    if (!rclone_start(&object->rclone, (const char *[]){command, option, NULL}, status)) {
        free(object);
        return NULL;
    }
    return (struct blob_stream *)object;
}

static struct blob_stream *object_create(const struct blob_store *blobs, const char *path,
                                         uint64_t bytes, struct status *status)
{
    struct rclone upload = {
        .blobs = blobs, .operation = "write", .path = layout_join("", path), .uploads = true};
    return start_stream((struct object_stream){upload, 0}, "rcat", "--size", bytes, status);
}

static bool object_write(struct blob_stream *stream, const void *data, size_t bytes,
                         struct status *status)
{
    return rclone_send(&object_of(stream)->rclone, data, bytes, status);
}

static bool object_finish(struct blob_stream *stream, struct status *status)
{
    struct rclone *rclone = &object_of(stream)->rclone;
    rclone_end_input(rclone);
    return rclone_wait(rclone, status);
}

static struct blob_stream *object_open(const struct blob_store *blobs, const char *path,
                                       uint64_t offset, struct status *status)
{
    struct rclone download = {.blobs = blobs, .operation = "read", .path = layout_join("", path)};
    return start_stream((struct object_stream){download, offset}, "cat", "--offset", offset,
                        status);
}

/* Finds out why a download ended early, and returns false. rclone ends early and reports success
 * both for an object that is missing and for one that it could not ask about. Only the first is
 * damage, and only a listing tells the two apart. */
static bool fail_early_end(const struct object_stream *object, struct status *status)
{
    const struct blob_store *blobs = object->rclone.blobs;
    const char *path = object->rclone.path.text;
    const char *slash = strrchr(path, '/');
    struct path folder = object->rclone.path;
    folder.text[slash ? slash - path : 0] = '\0';

    struct listing listing = {0};
    if (object_list(blobs, folder.text, false, &listing, status)) {
        const struct listing_item *listed = listing_find(&listing, slash ? slash + 1 : path);
        if (listed && listed->bytes > object->position)
            status_set(
                status, CODE_UNAVAILABLE,
                "cannot read %s: it is listed, but the store did not send it; check the store",
                blob_store_locate(blobs, path).text);
        else
            blob_store_damaged(blobs, path, listed ? "is truncated" : "is missing", status);
    }
    listing_free(&listing);
    return false;
}

static bool object_read(struct blob_stream *stream, void *data, size_t bytes, struct status *status)
{
    struct object_stream *object = object_of(stream);
    for (size_t done = 0; done < bytes;) {
        size_t count;
        if (!rclone_receive(&object->rclone, (char *)data + done, bytes - done, &count, status))
            return false;
        if (count == 0) {
            if (!rclone_wait(&object->rclone, status))
                return false;
            return fail_early_end(object, status);
        }
        object->position += count;
        done += count;
    }
    return true;
}

static void object_close(struct blob_stream *stream)
{
    struct object_stream *object = object_of(stream);
    rclone_stop(&object->rclone);
    free(object);
}

const struct blob_store_ops object_store = {
    .check = rclone_check_version,
    .list = object_list,
    .remove = object_remove,
    .remove_if_empty = object_remove_if_empty,
    .create = object_create,
    .write = object_write,
    .finish = object_finish,
    .open = object_open,
    .read = object_read,
    .close = object_close,
    .gap_bytes = GAP_BYTES,
};
