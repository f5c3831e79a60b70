/* How much of the host this process may use, from /proc and from cgroups of either version.
 *
 * `root` goes before every path that is read, so that tests can lay out a host in a folder. A limit
 * that cannot be read is no limit. */
#pragma once

#include <stdint.h>

#define HOST_ROOT ""

/* Returns how many processors the calling thread's affinity allows. */
uint32_t host_processors(void);

/* Returns `processors`, or fewer if this process's cgroup or one above it has a CPU quota. A quota
 * is rounded up to whole processors. */
uint32_t host_threads_within_quota(const char *root, uint32_t processors);

/* Returns how much memory can be touched without swapping or meeting a cgroup's limit. Cached files
 * count as free. */
uint64_t host_free_bytes(const char *root);
