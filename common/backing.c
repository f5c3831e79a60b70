#include "common/backing.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/text.h"

static void unmap(struct backing *backing)
{
    munmap(backing->base, backing->bytes);
    if (backing->descriptor >= 0)
        close(backing->descriptor);
    free(backing);
}

static struct backing *map(int descriptor, uint64_t bytes, struct status *status)
{
    struct backing *backing = malloc(sizeof *backing);
    void *base =
        backing ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0) : MAP_FAILED;
    if (base == MAP_FAILED) {
        status_set(status, CODE_EXHAUSTED, "cannot map a shared region of %s: %s",
                   text_bytes(bytes).text, strerror(errno));
        free(backing);
        return NULL;
    }
    /* Both are only advice. A forked child must not keep a dead trainer's region alive. */
    madvise(base, bytes, MADV_DONTFORK);
    madvise(base, bytes, MADV_HUGEPAGE);
    *backing = (struct backing){.base = base, .bytes = bytes, .descriptor = -1, .free = unmap};
    return backing;
}

struct backing *backing_create(uint64_t bytes, struct status *status)
{
    struct backing *backing = NULL;
    int descriptor = memfd_create("stepwell", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0 || ftruncate(descriptor, (off_t)bytes) != 0 ||
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        status_set(status, CODE_EXHAUSTED, "cannot make a shared region of %s: %s",
                   text_bytes(bytes).text, strerror(errno));
    else
        backing = map(descriptor, bytes, status);
    if (backing)
        backing->descriptor = descriptor;
    else if (descriptor >= 0)
        close(descriptor);
    return backing;
}

static bool check_file(int descriptor, uint64_t bytes, struct status *status)
{
    int seals = fcntl(descriptor, F_GET_SEALS);
    struct statfs system;
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(descriptor, &system) != 0 ||
        system.f_type != TMPFS_MAGIC || fstat(descriptor, &file) != 0)
        return fail(status, CODE_INVALID, "the region is not a memfd sealed against shrinking");
    if ((uint64_t)file.st_size != bytes)
        return fail(status, CODE_INVALID, "the region has %jd bytes, but the model needs %ju",
                    (intmax_t)file.st_size, (uintmax_t)bytes);
    return true;
}

struct backing *backing_adopt(int descriptor, uint64_t bytes, struct status *status)
{
    return check_file(descriptor, bytes, status) ? map(descriptor, bytes, status) : NULL;
}
