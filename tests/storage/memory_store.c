#include "tests/storage/memory_store.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

#define ensure(condition) ((condition) ? (void)0 : abort())

enum {
    MAX_FILES = 1024,
    MAX_FILE_BYTES = 4 << 20,
};

struct memory_file {
    struct path path;
    struct iovec contents;
};

/* A stream has its own copy of the file, since an open file outlives its removal. */
struct memory_stream {
    struct memory_file file;
    uint64_t position;
};

static struct memory_file files[MAX_FILES];
static size_t file_count;

static struct memory_file *find(const char *path)
{
    for (struct memory_file *file = files; file < files + file_count; file++)
        if (strcmp(file->path.text, path) == 0)
            return file;
    return NULL;
}

/* Makes a file, with a copy of `data` unless that is NULL. It aborts on a path that leads out of
 * the storage. */
static struct memory_file file_new(const char *path, const void *data, size_t bytes)
{
    struct memory_file file = {.contents = {malloc(bytes ? bytes : 1), bytes}};
    ensure(file.contents.iov_base && *path != '/' && !strstr(path, "/../") &&
           strncmp(path, "../", 3) != 0);
    text_format(file.path.text, sizeof file.path.text, "%s", path);
    if (data)
        memcpy(file.contents.iov_base, data, bytes);
    return file;
}

static void remove_file(struct memory_file *file)
{
    if (!file)
        return;
    free(file->contents.iov_base);
    *file = files[--file_count];
}

struct iovec memory_store_get(const char *path)
{
    const struct memory_file *file = find(path);
    return file ? file->contents : (struct iovec){0};
}

void memory_store_put(const char *path, const void *data, size_t bytes)
{
    remove_file(find(path));
    ensure(file_count < MAX_FILES);
    files[file_count++] = file_new(path, data, bytes);
}

void memory_store_clear(void)
{
    while (file_count > 0)
        remove_file(files);
}

void memory_store_damage(size_t choice)
{
    if (file_count == 0)
        return;
    struct iovec contents = files[choice % file_count].contents;
    if (contents.iov_len > 0)
        ((uint8_t *)contents.iov_base)[contents.iov_len / 2]++;
}

/* ---- The blob store's operations */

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
    for (const struct memory_file *file = files; file < files + file_count; file++) {
        struct path path = file->path;
        if (length > 0 && (strncmp(path.text, folder, length) != 0 || path.text[length] != '/'))
            continue;
        char *name = path.text + length + (length > 0);
        const char *subfolder = strchr(name, '/') ? strsep(&name, "/") : "";
        if (*subfolder && !has_folder(listing, subfolder))
            ensure(listing_add(listing, subfolder, "", 0, status));
        if (!*subfolder || deep)
            ensure(listing_add(listing, subfolder, name, file->contents.iov_len, status));
    }
    return true;
}

static bool remove_files(const struct blob_store *blobs, const char *folder,
                         const char *const *names, size_t count, struct status *status)
{
    (void)blobs, (void)status;
    for (size_t i = 0; i < count; i++)
        remove_file(find(layout_join(folder, names[i]).text));
    return true;
}

static void remove_if_empty(const struct blob_store *blobs, const char *folder)
{
    (void)blobs, (void)folder;
}

static struct blob_stream *stream_new(struct memory_file file, uint64_t position)
{
    struct memory_stream *stream = malloc(sizeof *stream);
    ensure(stream);
    *stream = (struct memory_stream){file, position};
    return (struct blob_stream *)stream;
}

static struct blob_stream *create(const struct blob_store *blobs, const char *path, uint64_t bytes,
                                  struct status *status)
{
    (void)blobs;
    if (bytes <= MAX_FILE_BYTES && file_count < MAX_FILES)
        return stream_new(file_new(path, NULL, bytes), 0);
    status_set(status, CODE_EXHAUSTED, "the store is full");
    return NULL;
}

static bool write_bytes(struct blob_stream *handle, const void *data, size_t bytes,
                        struct status *status)
{
    struct memory_stream *stream = (struct memory_stream *)handle;
    (void)status;
    memcpy((char *)stream->file.contents.iov_base + stream->position, data, bytes);
    stream->position += bytes;
    return true;
}

static bool finish(struct blob_stream *handle, struct status *status)
{
    struct memory_stream *stream = (struct memory_stream *)handle;
    (void)status;
    ensure(stream->position == stream->file.contents.iov_len);
    memory_store_put(stream->file.path.text, stream->file.contents.iov_base, stream->position);
    return true;
}

static struct blob_stream *open_file(const struct blob_store *blobs, const char *path,
                                     uint64_t offset, struct status *status)
{
    struct iovec contents = memory_store_get(path);
    if (contents.iov_base && offset <= contents.iov_len)
        return stream_new(file_new(path, contents.iov_base, contents.iov_len), offset);
    blob_store_damaged(blobs, path, "is missing or truncated", status);
    return NULL;
}

static bool read_bytes(struct blob_stream *handle, void *data, size_t bytes, struct status *status)
{
    struct memory_stream *stream = (struct memory_stream *)handle;
    if (bytes > stream->file.contents.iov_len - stream->position)
        return fail(status, CODE_DATA_LOSS, "%s is truncated", stream->file.path.text);
    memcpy(data, (char *)stream->file.contents.iov_base + stream->position, bytes);
    stream->position += bytes;
    return true;
}

static void close_file(struct blob_stream *handle)
{
    struct memory_stream *stream = (struct memory_stream *)handle;
    free(stream->file.contents.iov_base);
    free(stream);
}

const struct blob_store_ops memory_store = {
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
