#include "common/region.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/limits.h"
#include "common/text.h"

enum {
    CACHE_LINE_BYTES = 64
};

struct region {
    int descriptor; /* -1 if adopted */
    char *base;
    uint64_t bytes;
    uint64_t offsets[][2]; /* by tensor and area */
};

static uint64_t slot_bytes(const Wire__Tensor *tensor, size_t element_bytes)
{
    return (tensor->elements * element_bytes + CACHE_LINE_BYTES - 1) / CACHE_LINE_BYTES *
           CACHE_LINE_BYTES;
}

static struct region *lay_out(const struct model *model, struct wire_dtypes dtypes,
                              struct status *status)
{
    struct region *region = malloc(sizeof *region + model->count * sizeof *region->offsets);
    if (!region) {
        status_set_memory(status);
        return NULL;
    }
    *region = (struct region){.descriptor = -1, .bytes = MAX_SHARDS * sizeof(uint64_t)};
    for (size_t i = 0; i < model->count; i++) {
        const Wire__Tensor *tensor = model->tensors[i];
        enum dtype own = (enum dtype)tensor->dtype; /* in which weights to assign are pushed */
        enum dtype gradient = tensor_dtype(tensor, dtypes.gradient);
        enum dtype weight = tensor_dtype(tensor, dtypes.weight);
        region->offsets[i][REGION_PUSH] = region->bytes;
        if (own != weight || gradient != weight)
            region->bytes += slot_bytes(tensor, dtype_bytes(own) > dtype_bytes(gradient)
                                                    ? dtype_bytes(own)
                                                    : dtype_bytes(gradient));
        region->offsets[i][REGION_WEIGHTS] = region->bytes;
        region->bytes += slot_bytes(tensor, dtype_bytes(weight));
    }
    return region;
}

static bool map(struct region *region, int descriptor, struct status *status)
{
    void *base = mmap(NULL, region->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED)
        return fail(status, CODE_EXHAUSTED, "cannot map a shared region of %s: %s",
                    text_bytes(region->bytes).text, strerror(errno));
    region->base = base;
    /* Both are only advice. A forked child must not keep a dead trainer's region alive. */
    madvise(base, region->bytes, MADV_DONTFORK);
    madvise(base, region->bytes, MADV_HUGEPAGE);
    return true;
}

static bool make_file(struct region *region, struct status *status)
{
    region->descriptor = memfd_create("stepwell", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (region->descriptor < 0 || ftruncate(region->descriptor, (off_t)region->bytes) != 0 ||
        fcntl(region->descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return fail(status, CODE_EXHAUSTED, "cannot make a shared region of %s: %s",
                    text_bytes(region->bytes).text, strerror(errno));
    return true;
}

struct region *region_create(const struct model *model, struct wire_dtypes dtypes,
                             struct status *status)
{
    struct region *region = lay_out(model, dtypes, status);
    if (region && make_file(region, status) && map(region, region->descriptor, status))
        return region;
    region_free(region);
    return NULL;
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

struct region *region_adopt(int descriptor, const struct model *model, struct wire_dtypes dtypes,
                            struct status *status)
{
    struct region *region = lay_out(model, dtypes, status);
    if (region && check_file(descriptor, region->bytes, status) && map(region, descriptor, status))
        return region;
    region_free(region);
    return NULL;
}

void region_free(struct region *region)
{
    if (!region)
        return;
    if (region->base)
        munmap(region->base, region->bytes);
    if (region->descriptor >= 0)
        close(region->descriptor);
    free(region);
}

int region_descriptor(const struct region *region)
{
    return region->descriptor;
}

void *region_piece(const struct region *region, enum region_area area, const struct piece *piece,
                   enum dtype dtype)
{
    return region->base + region->offsets[piece->tensor][area] + piece->first * dtype_bytes(dtype);
}

volatile uint64_t *region_probe(const struct region *region, uint32_t shard)
{
    return (volatile uint64_t *)(void *)region->base + shard;
}
