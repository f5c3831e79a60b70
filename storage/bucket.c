/* A store in S3, Google Cloud Storage or Azure Blob Storage: one run of rclone for each operation.
 * An object appears only once its upload is complete, so nothing needs renaming. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "storage/rclone.h"

enum {
    LINE_BYTES = 16384, /* a key has at most 1,024, and rclone may spell each with three */
    GAP_BYTES = 16 << 20,
};

/* ---- Folders */

/* A line is a size, a semicolon and a path, which for a folder ends in a slash. */
static bool add_line(struct listing *listing, char *line, struct status *status)
{
    char *path = strchr(line, ';');
    if (!path++)
        return true;
    uint64_t bytes = strtoull(line, NULL, 10);
    char *slash = strchr(path, '/');
    if (!slash)
        return listing_add(listing, "", path, bytes, status);
    *slash = '\0';
    return strchr(slash + 1, '/') || listing_add(listing, path, slash + 1, bytes, status);
}

static bool read_listing(struct rclone *rclone, struct listing *listing, struct status *status)
{
    char text[LINE_BYTES];
    for (size_t used = 0, count;;) {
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

/* With a slash at its end, rclone does not first ask whether the path is a file. */
static struct rclone rclone_for_folder(const struct blob_store *blobs, const char *step,
                                       const char *folder)
{
    return (struct rclone){.blobs = blobs, .step = step, .path = layout_join(folder, "")};
}

static bool bucket_list(const struct blob_store *blobs, const char *folder, bool deep,
                        struct listing *listing, struct status *status)
{
    const char *arguments[] = {"lsf", "--format=sp", deep ? "--recursive" : NULL, "--files-only",
                               NULL};
    struct rclone rclone = rclone_for_folder(blobs, "list", folder);
    if (!rclone_start(&rclone, arguments, status))
        return false;
    bool ok = read_listing(&rclone, listing, status);
    rclone_stop(&rclone);
    return ok;
}

/* The names are a filter on a listing: given none, rclone deletes nothing. Without the listing it
 * would take an object that it could not ask about for one that is not there. */
static bool bucket_remove(const struct blob_store *blobs, const char *folder,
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
    ok = ok && rclone_wait(&rclone, status);
    rclone_stop(&rclone);
    return ok;
}

static void bucket_remove_if_empty(const struct blob_store *blobs, const char *folder)
{
    (void)blobs;
    (void)folder;
}

/* ---- Files */

struct stream {
    struct rclone rclone;
    uint64_t position; /* in the object, of the next byte to be read */
};

static struct stream *start_stream(struct stream plan, const char *command, const char *flag,
                                   uint64_t value, struct status *status)
{
    char option[48];
    text_format(option, sizeof option, "%s=%" PRIu64, flag, value);
    struct stream *stream = malloc(sizeof *stream);
    if (!stream) {
        status_set_memory(status);
        return NULL;
    }
    *stream = plan;
    if (rclone_start(&stream->rclone, (const char *[]){command, option, NULL}, status))
        return stream;
    free(stream);
    return NULL;
}

static struct stream *bucket_create(const struct blob_store *blobs, const char *path,
                                    uint64_t bytes, struct status *status)
{
    struct rclone plan = {
        .blobs = blobs, .step = "write", .path = layout_join("", path), .uploads = true};
    return start_stream((struct stream){plan, 0}, "rcat", "--size", bytes, status);
}

static bool bucket_write(struct stream *stream, const void *data, size_t bytes,
                         struct status *status)
{
    return rclone_send(&stream->rclone, data, bytes, status);
}

static bool bucket_finish(struct stream *stream, struct status *status)
{
    rclone_end_input(&stream->rclone);
    return rclone_wait(&stream->rclone, status);
}

static struct stream *bucket_open(const struct blob_store *blobs, const char *path, uint64_t offset,
                                  struct status *status)
{
    struct rclone plan = {.blobs = blobs, .step = "read", .path = layout_join("", path)};
    return start_stream((struct stream){plan, offset}, "cat", "--offset", offset, status);
}

/* rclone ends early, and reports success, both for an object that is missing and for one that it
 * could not ask about. Only a listing tells the two apart. */
static bool explain_early_end(const struct stream *stream, struct status *status)
{
    const struct blob_store *blobs = stream->rclone.blobs;
    const char *path = stream->rclone.path.text;
    struct path folder = stream->rclone.path;
    const char *slash = strrchr(path, '/');
    folder.text[slash ? slash - path : 0] = '\0';
    struct listing listing = {0};
    if (bucket_list(blobs, folder.text, false, &listing, status)) {
        const struct item *object = listing_find(&listing, slash ? slash + 1 : path);
        if (object && object->bytes > stream->position)
            status_set(
                status, CODE_UNAVAILABLE,
                "cannot read %s: it is listed, but the store did not send it; check the store",
                blob_store_locate(blobs, path).text);
        else
            blob_store_damaged(blobs, path, object ? "is truncated" : "is missing", status);
    }
    listing_free(&listing);
    return false;
}

static bool bucket_read(struct stream *stream, void *data, size_t bytes, struct status *status)
{
    for (size_t done = 0, count; done < bytes; done += count) {
        if (!rclone_receive(&stream->rclone, (char *)data + done, bytes - done, &count, status))
            return false;
        if (count == 0)
            return rclone_wait(&stream->rclone, status) && explain_early_end(stream, status);
        stream->position += count;
    }
    return true;
}

static void bucket_close(struct stream *stream)
{
    rclone_stop(&stream->rclone);
    free(stream);
}

const struct blob_store_kind bucket_store = {
    .check = rclone_check_version,
    .list = bucket_list,
    .remove = bucket_remove,
    .remove_if_empty = bucket_remove_if_empty,
    .create = bucket_create,
    .write = bucket_write,
    .finish = bucket_finish,
    .open = bucket_open,
    .read = bucket_read,
    .close = bucket_close,
    .gap_bytes = GAP_BYTES,
};
