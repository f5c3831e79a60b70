/* Linux promises memory that it does not have, and kills a process when it is touched. So arrays
 * are checked against what is free and touched at once, which also shows them to the next check, in
 * this process or another, and keeps page faults out of the first step. */
#include "kernels/cpu/memory.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include <sys/mman.h>

#include "common/text.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/isa.h"

enum {
    LEAST_PAGE_BYTES = 4096,
    HUGE_PAGE_BYTES = 2 << 20,
    /* Shards on one host allocate at the same moment, so each looks again after this much. */
    CHECK_EVERY_BYTES = 256 << 20,
    /* A pass walks several arrays at equal offsets. If they all began at a huge page's edge they
     * would fight over the same cache sets, and loads would be mistaken for recent stores. */
    STAGGER_BYTES = LEAST_PAGE_BYTES + 9 * CACHE_LINE_BYTES,
    STAGGER_POSITIONS = 7,
};

static uint64_t round_up(uint64_t bytes, uint64_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

/* `touched` of the `bytes` are ours already. */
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
        (void)fail_memory(status);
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

struct touching {
    volatile char *pages;
    _Atomic uint64_t next;
    uint64_t end;
};

static void touch_pages(void *context)
{
    struct touching *touching = context;
    for (uint64_t at; (at = atomic_fetch_add(&touching->next, HUGE_PAGE_BYTES)) < touching->end;) {
        for (uint64_t offset = 0; offset < HUGE_PAGE_BYTES; offset += LEAST_PAGE_BYTES)
            touching->pages[at + offset] = 0;
    }
}

static bool back_pages(struct cpu_memory *memory, char *pages, uint64_t bytes,
                       struct status *status)
{
    uint64_t mapped = mapped_bytes(bytes);
    for (uint64_t at = 0; at < mapped; at += CHECK_EVERY_BYTES) {
        if (at > 0 && at < bytes && !check_room(memory, bytes, at, status))
            return false;
        uint64_t length = mapped - at < CHECK_EVERY_BYTES ? mapped - at : CHECK_EVERY_BYTES;
        struct touching touching = {pages, at, at + length};
        thread_pool_run(memory->pool, length / HUGE_PAGE_BYTES - 1, touch_pages, &touching);
    }
    return true;
}

static void *allocate_large(struct cpu_memory *memory, uint64_t bytes, struct status *status)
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
    if (!back_pages(memory, pages, bytes, status)) {
        munmap(pages, mapped_bytes(bytes));
        return NULL;
    }
    return pages + (size_t)(memory->large_count++ % STAGGER_POSITIONS) * STAGGER_BYTES;
}

void *cpu_memory_allocate(struct cpu_memory *memory, uint64_t bytes, struct status *status)
{
    return bytes < HUGE_PAGE_BYTES ? allocate_small(memory, bytes, status)
                                   : allocate_large(memory, bytes, status);
}

void cpu_memory_release(void *array, uint64_t bytes)
{
    if (bytes < HUGE_PAGE_BYTES)
        free(array);
    else if (array)
        munmap((char *)array - (uintptr_t)array % HUGE_PAGE_BYTES, mapped_bytes(bytes));
}
