#include "tests/storage/memory_store.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

#define ensure(condition) ((condition) ? (void)0 : abort())

enum {
    MAX_FILES = 1024,
    MAX_FILE_BYTES = 4 << 20,
};

struct file {
    struct path path;
    struct iovec contents;
};

/* It has a copy of its own, as an open file outlives its name. */
struct stream {
    struct file file;
    uint64_t position;
};

static struct file files[MAX_FILES];
static size_t file_count;

static struct file *find(const char *path)
{
    for (struct file *file = files; file < files + file_count; file++)
        if (strcmp(file->path.text, path) == 0)
            return file;
    return NULL;
}

static struct file file_new(const char *path, const void *data, size_t bytes)
{
    struct file file = {.contents = {malloc(bytes ? bytes : 1), bytes}};
    ensure(file.contents.iov_base && *path != '/' && !strstr(path, "/../") &&
           strncmp(path, "../", 3) != 0);
    text_format(file.path.text, sizeof file.path.text, "%s", path);
    if (data)
        memcpy(file.contents.iov_base, data, bytes);
    return file;
}

static void discard(struct file *file)
{
    if (!file)
        return;
    free(file->contents.iov_base);
    *file = files[--file_count];
}

struct iovec memory_store_get(const char *path)
{
    const struct file *file = find(path);
    return file ? file->contents : (struct iovec){0};
}

void memory_store_put(const char *path, const void *data, size_t bytes)
{
    discard(find(path));
    ensure(file_count < MAX_FILES);
    files[file_count++] = file_new(path, data, bytes);
}

void memory_store_clear(void)
{
    while (file_count > 0)
        discard(files);
}

void memory_store_damage(size_t choice)
{
    struct iovec contents = files[file_count ? choice % file_count : 0].contents;
    if (file_count > 0 && contents.iov_len > 0)
        ((uint8_t *)contents.iov_base)[contents.iov_len / 2]++;
}

/* ---- As a store */

static bool has_folder(const struct listing *listing, const char *folder)
{
    for (size_t i = 0; i < listing->count; i++)
        if (strcmp(listing->items[i].folder, folder) == 0)
            return true;
    return false;
}

static bool list(const struct blob_store *blobs, const char *folder, bool deep,
                 struct listing *listing, struct status *status)
{
    (void)blobs;
    size_t length = strlen(folder);
    for (const struct file *file = files; file < files + file_count; file++) {
        struct path path = file->path;
        if (length > 0 && (strncmp(path.text, folder, length) != 0 || path.text[length] != '/'))
            continue;
        char *name = path.text + length + (length > 0);
        const char *inner = strchr(name, '/') ? strsep(&name, "/") : "";
        if (*inner && !has_folder(listing, inner))
            ensure(listing_add(listing, inner, "", 0, status));
        if (!*inner || deep)
            ensure(listing_add(listing, inner, name, file->contents.iov_len, status));
    }
    return true;
}

static bool remove_files(const struct blob_store *blobs, const char *folder,
                         const char *const *names, size_t count, struct status *status)
{
    (void)blobs, (void)status;
    for (size_t i = 0; i < count; i++)
        discard(find(layout_join(folder, names[i]).text));
    return true;
}

static void remove_if_empty(const struct blob_store *blobs, const char *folder)
{
    (void)blobs, (void)folder;
}

static struct stream *stream_new(struct file file, uint64_t position)
{
    struct stream *stream = malloc(sizeof *stream);
    ensure(stream);
    *stream = (struct stream){file, position};
    return stream;
}

static struct stream *create(const struct blob_store *blobs, const char *path, uint64_t bytes,
                             struct status *status)
{
    (void)blobs;
    if (bytes <= MAX_FILE_BYTES && file_count < MAX_FILES)
        return stream_new(file_new(path, NULL, bytes), 0);
    status_set(status, CODE_EXHAUSTED, "the store is full");
    return NULL;
}

static bool write_bytes(struct stream *stream, const void *data, size_t bytes,
                        struct status *status)
{
    (void)status;
    memcpy((char *)stream->file.contents.iov_base + stream->position, data, bytes);
    stream->position += bytes;
    return true;
}

static bool finish(struct stream *stream, struct status *status)
{
    (void)status;
    ensure(stream->position == stream->file.contents.iov_len);
    memory_store_put(stream->file.path.text, stream->file.contents.iov_base, stream->position);
    return true;
}

static struct stream *open_file(const struct blob_store *blobs, const char *path, uint64_t offset,
                                struct status *status)
{
    struct iovec contents = memory_store_get(path);
    if (contents.iov_base && offset <= contents.iov_len)
        return stream_new(file_new(path, contents.iov_base, contents.iov_len), offset);
    blob_store_damaged(blobs, path, "is missing or truncated", status);
    return NULL;
}

static bool read_bytes(struct stream *stream, void *data, size_t bytes, struct status *status)
{
    if (bytes > stream->file.contents.iov_len - stream->position)
        return fail(status, CODE_DATA_LOSS, "%s is truncated", stream->file.path.text);
    memcpy(data, (char *)stream->file.contents.iov_base + stream->position, bytes);
    stream->position += bytes;
    return true;
}

static void close_file(struct stream *stream)
{
    free(stream->file.contents.iov_base);
    free(stream);
}

const struct blob_store_kind memory_store = {
    .list = list,
    .remove = remove_files,
    .remove_if_empty = remove_if_empty,
    .create = create,
    .write = write_bytes,
    .finish = finish,
    .open = open_file,
    .read = read_bytes,
    .close = close_file,
    .gap_bytes = 64,
};
