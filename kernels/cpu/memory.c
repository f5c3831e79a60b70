/* Linux overcommits memory, and kills a process that touches more than there is. So each array is
 * checked against what is free, and then touched. Touching also makes the array count in the next
 * check, in this process or another, and keeps page faults out of the first step. */
#include "kernels/cpu/memory.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include <sys/mman.h>

#include "common/base/integers.h"
#include "common/base/text.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/isa.h"

enum {
    LEAST_PAGE_BYTES = 4096,
    HUGE_PAGE_BYTES = 2 << 20,
    /* Shards on one host allocate at the same moment, so each checks what is free again after
     * touching this much. */
    CHECK_EVERY_BYTES = 256 << 20,
    POPULATE_SLICE_BYTES = 4 << 20, /* for each thread */
    /* Large arrays start at staggered offsets. A pass reads several arrays at equal indices, so if
     * they all began at a huge page's edge they would compete for the same cache sets, and the
     * processor would mistake loads for ones that depend on recent stores. */
    STAGGER_BYTES = LEAST_PAGE_BYTES + 9 * CACHE_LINE_BYTES,
    STAGGER_POSITIONS = 7,
};

/* Checks that there is room for an array of `bytes`, of which `touched` are resident already. */
static bool check_room(const struct cpu_memory *memory, uint64_t bytes, uint64_t touched,
                       struct status *status)
{
    uint64_t free_bytes = host_free_bytes(memory->root);
    if (bytes - touched <= free_bytes)
        return true;
    return fail(status, CODE_EXHAUSTED, "%s of host memory is needed, but only %s is free",
                text_bytes(bytes).text, text_bytes(free_bytes + touched).text);
}

static void *allocate_small(struct cpu_memory *memory, uint64_t bytes, struct status *status)
{
    if (memory->unchecked_bytes + bytes >= HUGE_PAGE_BYTES) {
        if (!check_room(memory, bytes, 0, status))
            return NULL;
        memory->unchecked_bytes = 0;
    }
    void *array = aligned_alloc(CACHE_LINE_BYTES, round_up(bytes, CACHE_LINE_BYTES));
    if (!array) {
        status_set_memory(status);
        return NULL;
    }
    memory->unchecked_bytes += bytes;
    return memset(array, 0, bytes);
}

static uint64_t mapped_bytes(uint64_t bytes)
{
    return round_up(bytes + (uint64_t)STAGGER_POSITIONS * STAGGER_BYTES, HUGE_PAGE_BYTES);
}

/* Maps a huge page too many, and gives back what lies outside the aligned part. */
static char *map_huge_pages(uint64_t bytes)
{
    char *mapping = mmap(NULL, bytes + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)mapping % HUGE_PAGE_BYTES;
    if (before > 0)
        munmap(mapping, before);
    munmap(mapping + before + bytes, HUGE_PAGE_BYTES - before);
    /* Where this fails, small pages serve. */
    madvise(mapping + before, bytes, MADV_HUGEPAGE);
    return mapping + before;
}

struct touch_range {
    volatile _Atomic char *pages;
    _Atomic uint64_t next;
    uint64_t end;
};

/* Adding 0 makes one fault, for writing, and keeps what a page already holds. */
static void touch_pages(void *context)
{
    struct touch_range *range = context;
    for (uint64_t at; (at = atomic_fetch_add(&range->next, HUGE_PAGE_BYTES)) < range->end;) {
        for (uint64_t offset = 0; offset < HUGE_PAGE_BYTES; offset += LEAST_PAGE_BYTES)
            atomic_fetch_add_explicit(&range->pages[at + offset], 0, memory_order_relaxed);
    }
}

/* Returns how much of an array is resident. Pages that were written before they were backed no
 * longer count as free, and must not be asked for a second time. */
static uint64_t resident_bytes(char *pages, uint64_t bytes)
{
    unsigned char resident[HUGE_PAGE_BYTES / LEAST_PAGE_BYTES] = {0};
    uint64_t total = 0;
    for (uint64_t at = 0; at < bytes; at += HUGE_PAGE_BYTES)
        if (mincore(pages + at, HUGE_PAGE_BYTES, resident) == 0 && resident[0] & 1)
            total += HUGE_PAGE_BYTES;
    return total < bytes ? total : bytes;
}

bool cpu_memory_back(struct cpu_memory *memory, void *array, uint64_t bytes, uint64_t *backed_bytes,
                     struct status *status)
{
    if (bytes < HUGE_PAGE_BYTES) {
        *backed_bytes = bytes;
        return true;
    }
    char *pages = (char *)array - (uintptr_t)array % HUGE_PAGE_BYTES;
    uint64_t at = *backed_bytes;
    if (at % CHECK_EVERY_BYTES == 0 &&
        !check_room(memory, bytes, resident_bytes(pages, bytes), status))
        return false;
    uint64_t end = at + (uint64_t)POPULATE_SLICE_BYTES * thread_pool_size(memory->pool);
    if (end > round_up(at + 1, CHECK_EVERY_BYTES))
        end = round_up(at + 1, CHECK_EVERY_BYTES);
    *backed_bytes = end < bytes ? end : bytes;
    struct touch_range range = {(_Atomic char *)pages, at, end < bytes ? end : mapped_bytes(bytes)};
    thread_pool_run(memory->pool, (range.end - at) / HUGE_PAGE_BYTES - 1, touch_pages, &range);
    return true;
}

static void *map_large(struct cpu_memory *memory, uint64_t bytes, struct status *status)
{
    if (!check_room(memory, bytes, 0, status))
        return NULL;
    errno = ENOMEM;
    char *pages = bytes <= PTRDIFF_MAX ? map_huge_pages(mapped_bytes(bytes)) : NULL;
    if (!pages) {
        status_set(status, CODE_EXHAUSTED,
                   "cannot map %s of host memory: %s; add shards, or raise the process's limit on "
                   "address space",
                   text_bytes(bytes).text, strerror(errno));
        return NULL;
    }
    return pages + (size_t)(memory->large_count++ % STAGGER_POSITIONS) * STAGGER_BYTES;
}

void *cpu_memory_map(struct cpu_memory *memory, uint64_t bytes, struct status *status)
{
    return bytes < HUGE_PAGE_BYTES ? allocate_small(memory, bytes, status)
                                   : map_large(memory, bytes, status);
}

void *cpu_memory_allocate(struct cpu_memory *memory, uint64_t bytes, struct status *status)
{
    void *array = cpu_memory_map(memory, bytes, status);
    for (uint64_t backed_bytes = 0; array && backed_bytes < bytes;) {
        if (!cpu_memory_back(memory, array, bytes, &backed_bytes, status)) {
            cpu_memory_release(array, bytes);
            return NULL;
        }
    }
    return array;
}

void cpu_memory_release(void *array, uint64_t bytes)
{
    if (bytes < HUGE_PAGE_BYTES)
        free(array);
    else if (array)
        munmap((char *)array - (uintptr_t)array % HUGE_PAGE_BYTES, mapped_bytes(bytes));
}
