/* A store in S3, Google Cloud Storage or Azure Blob Storage: one run of rclone for each operation.
 * An object appears only once its upload is complete, so nothing needs renaming. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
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
static struct rclone rclone_for_folder(const struct store *store, const char *step,
                                       const char *folder)
{
    return (struct rclone){.store = store, .step = step, .path = layout_join(folder, "")};
}

static bool bucket_list(const struct store *store, const char *folder, bool deep,
                        struct listing *listing, struct status *status)
{
    const char *arguments[] = {"lsf", "--format=sp", deep ? "--recursive" : NULL, "--files-only",
                               NULL};
    struct rclone rclone = rclone_for_folder(store, "list", folder);
    if (!rclone_start(&rclone, arguments, status))
        return false;
    bool ok = read_listing(&rclone, listing, status);
    rclone_stop(&rclone);
    return ok;
}

static bool bucket_claim(const struct store *store, const char *folder, struct status *status)
{
    (void)folder;
    return store_goes_on(store, status);
}

/* The names are a filter: given none, rclone deletes nothing. */
static bool bucket_remove(const struct store *store, const char *folder, const char *const *names,
                          size_t count, struct status *status)
{
    struct rclone rclone = rclone_for_folder(store, "remove files from", folder);
    if (!rclone_start(&rclone,
                      (const char *[]){"delete", "--files-from-raw=-", "--no-traverse", NULL},
                      status))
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

static void bucket_remove_if_empty(const struct store *store, const char *folder)
{
    (void)store;
    (void)folder;
}

/* ---- Files */

static struct rclone *rclone_of(struct stream *stream)
{
    return (struct rclone *)stream;
}

static struct stream *start_stream(struct rclone plan, const char *command, const char *flag,
                                   uint64_t value, struct status *status)
{
    char option[48];
    text_format(option, sizeof option, "%s=%" PRIu64, flag, value);
    struct rclone *rclone = malloc(sizeof *rclone);
    if (!rclone) {
        status_set_memory(status);
        return NULL;
    }
    *rclone = plan;
    if (rclone_start(rclone, (const char *[]){command, option, NULL}, status))
        return (struct stream *)rclone;
    free(rclone);
    return NULL;
}

static struct stream *bucket_create(const struct store *store, const char *path, uint64_t bytes,
                                    struct status *status)
{
    struct rclone plan = {
        .store = store, .step = "write", .path = layout_join("", path), .uploads = true};
    return start_stream(plan, "rcat", "--size", bytes, status);
}

static bool bucket_write(struct stream *stream, const void *data, size_t bytes,
                         struct status *status)
{
    return rclone_send(rclone_of(stream), data, bytes, status);
}

static bool bucket_finish(struct stream *stream, struct status *status)
{
    rclone_end_input(rclone_of(stream));
    return rclone_wait(rclone_of(stream), status);
}

static struct stream *bucket_open(const struct store *store, const char *path, uint64_t offset,
                                  struct status *status)
{
    struct rclone plan = {.store = store, .step = "read", .path = layout_join("", path)};
    return start_stream(plan, "cat", "--offset", offset, status);
}

/* To rclone, an object that is missing is a folder with nothing in it. */
static bool bucket_read(struct stream *stream, void *data, size_t bytes, struct status *status)
{
    struct rclone *rclone = rclone_of(stream);
    for (size_t done = 0, count; done < bytes; done += count) {
        if (!rclone_receive(rclone, (char *)data + done, bytes - done, &count, status))
            return false;
        if (count == 0)
            return rclone_wait(rclone, status) && store_damaged(rclone->store, rclone->path.text,
                                                                "is missing or truncated", status);
    }
    return true;
}

static void bucket_close(struct stream *stream)
{
    rclone_stop(rclone_of(stream));
    free(stream);
}

const struct store_kind bucket_store = {
    .list = bucket_list,
    .claim = bucket_claim,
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
