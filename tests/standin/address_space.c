#include "tests/standin/address_space.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/standin/call.h"

enum {
    /* mprotect() takes time for every page, and most work touches little of a large range such as a
     * staging ring. So without protection keys, a range is opened in blocks of this size. */
    OPEN_BLOCK_BYTES = 64 << 10
};

static void *ranges; /* a tsearch() tree */
static struct range *open_ranges;
static uint64_t used_bytes[MAX_GPUS];

size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

void *calloc_or_abort(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        misuse("the host is out of memory");
    return memory;
}

/* Returns the key that guards device memory, or a negative number if there is none. Every thread
 * starts with no access to that key. */
static int protection_key(void)
{
    static int key;
    if (!key)
        key = settings.no_keys ? -1 : pkey_alloc(0, PKEY_DISABLE_ACCESS);
    return key;
}

static void protect(char *start, size_t bytes, bool open)
{
    size_t slack = (uintptr_t)start % page_bytes();
    int key = protection_key();
    int rights = open || key > 0 ? PROT_READ | PROT_WRITE : PROT_NONE;
    if (pkey_mprotect(start - slack, slack + bytes, rights, key) != 0)
        misuse("the host cannot protect %zu bytes", bytes);
}

/* Orders ranges by address. Ranges that overlap compare as equal. */
static int compare(const void *left_range, const void *right_range)
{
    const struct range *left = left_range;
    const struct range *right = right_range;
    if ((uintptr_t)left->start < (uintptr_t)right->start)
        return (uintptr_t)right->start - (uintptr_t)left->start < left->bytes ? 0 : -1;
    return (uintptr_t)left->start - (uintptr_t)right->start < right->bytes ? 0 : 1;
}

void space_add(struct range range)
{
    if (space_find(range.start, range.bytes))
        misuse("host memory at %p was unmapped while it was registered", (void *)range.start);
    struct range *kept = calloc_or_abort(sizeof *kept);
    *kept = range;
    if (!tsearch(kept, &ranges, compare))
        misuse("the host is out of memory");
    if (range_on_device(kept)) {
        protect(kept->start, kept->bytes, false);
    } else {
        kept->open_start = kept->start;
        kept->open_bytes = kept->bytes;
    }
}

void space_remove(struct range *range)
{
    tdelete(range, &ranges, compare);
    free(range);
}

struct range *space_find(const void *start, size_t bytes)
{
    struct range wanted = {.start = (char *)start, .bytes = bytes};
    struct range **found = tfind(&wanted, &ranges, compare);
    return found ? *found : NULL;
}

bool range_contains(const struct range *range, const void *start, size_t bytes)
{
    uintptr_t offset = (uintptr_t)start - (uintptr_t)range->start;
    return offset <= range->bytes && bytes <= range->bytes - offset;
}

/* Extends the range's open part, which has no gaps, to the blocks that contain these bytes. */
static void open_blocks(struct range *range, const void *start, size_t bytes)
{
    size_t offset = (uintptr_t)start - (uintptr_t)range->start;
    size_t first = offset / OPEN_BLOCK_BYTES * OPEN_BLOCK_BYTES;
    size_t end = (offset + bytes + OPEN_BLOCK_BYTES - 1) / OPEN_BLOCK_BYTES * OPEN_BLOCK_BYTES;
    if (end > range->bytes)
        end = range->bytes;

    size_t open_first = range->open_bytes ? (size_t)(range->open_start - range->start) : first;
    size_t open_end = open_first + range->open_bytes;
    if (first < open_first) {
        protect(range->start + first, open_first - first, true);
        open_first = first;
    }
    if (end > open_end) {
        protect(range->start + open_end, end - open_end, true);
        open_end = end;
    }
    range->open_start = range->start + open_first;
    range->open_bytes = open_end - open_first;
}

void space_open(struct range *range, const void *start, size_t bytes)
{
    if (!range_on_device(range) || bytes == 0)
        return;
    if (range->open_bytes == 0) {
        range->next_open = open_ranges;
        open_ranges = range;
    }
    if (protection_key() > 0) {
        pkey_set(protection_key(), 0);
        range->open_start = range->start;
        range->open_bytes = range->bytes;
    } else {
        open_blocks(range, start, bytes);
    }
}

void space_close_all(void)
{
    for (; open_ranges; open_ranges = open_ranges->next_open) {
        if (protection_key() > 0)
            pkey_set(protection_key(), PKEY_DISABLE_ACCESS);
        else
            protect(open_ranges->open_start, open_ranges->open_bytes, false);
        open_ranges->open_bytes = 0;
    }
}

static const char *access_fault(const struct range *range, int gpu, const void *start, size_t bytes,
                                bool write)
{
    if (!range)
        return "pageable, freed or out of bounds";
    if (!range_contains(range, start, bytes))
        return "partly out of bounds";
    if (!((write ? range->writers : range->readers) >> gpu & 1))
        return "memory to which that GPU has no such access";
    return NULL;
}

struct range *space_use(const char *who, int gpu, const void *start, size_t bytes, bool write)
{
    struct range *range = space_find(start, 1);
    const char *fault = access_fault(range, gpu, start, bytes, write);
    if (fault)
        misuse("%s on GPU %d %s %zu bytes at %p, which is %s", who, gpu, write ? "wrote" : "read",
               bytes, start, fault);
    space_open(range, start, bytes);
    return range;
}

uint64_t space_free_bytes(int gpu)
{
    return used_bytes[gpu] < settings.memory_bytes ? settings.memory_bytes - used_bytes[gpu] : 0;
}

bool space_charge(int gpu, uint64_t bytes)
{
    if (bytes > space_free_bytes(gpu))
        return false;
    used_bytes[gpu] += bytes;
    counters.device_bytes += bytes;
    return true;
}

void space_refund(int gpu, uint64_t bytes)
{
    used_bytes[gpu] -= bytes;
    counters.device_bytes -= bytes;
}
