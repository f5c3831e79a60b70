/* Finds this process's cgroups through /proc/self, and reads each level up to the mount point. */
#include "kernels/cpu/host_limits.h"

#include <ctype.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <linux/limits.h>

#include "common/base/integers.h"
#include "common/base/text.h"

#define UNLIMITED UINT64_MAX

enum {
    MAX_PROCESSORS = 8192, /* the most that Linux can be built for */
    LINE_BYTES = 2 * PATH_MAX,
};

enum cgroup_version {
    CGROUP_V1,
    CGROUP_V2,
};

struct cgroup {
    enum cgroup_version version;
    char folder[PATH_MAX];
    size_t mount_length; /* how much of `folder` is the mount point, above which nothing shows */
};

static FILE *open_in(const char *folder, const char *name)
{
    char path[PATH_MAX];
    text_format(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

/* Returns the number that is word `index` after `key`, on the first line that starts with `key`.
 * Returns `otherwise` if there is no such number. */
static uint64_t read_number(const char *folder, const char *name, const char *key, int index,
                            uint64_t otherwise)
{
    FILE *file = open_in(folder, name);
    if (!file)
        return otherwise;
    char line[256];
    char *word = NULL;
    while (!word && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) == 0)
            word = line + strlen(key);
    }
    fclose(file);
    for (; word && index > 0; index--)
        word = strchr(word + 1, ' ');
    if (word)
        word += strspn(word, " ");
    /* The kernel writes "max" or "-1" where there is no limit. */
    return word && isdigit((unsigned char)*word) ? strtoull(word, NULL, 10) : otherwise;
}

static bool list_has(char *list, const char *item)
{
    for (const char *next; (next = strsep(&list, ",\n"));) {
        if (strcmp(next, item) == 0)
            return true;
    }
    return false;
}

/* Finds this process's cgroup for a controller. The lines of /proc/self/cgroup are
 * "ID:CONTROLLERS:PATH". A controller that no version 1 line claims is version 2's. */
static bool find_membership(const char *root, const char *controller, enum cgroup_version *version,
                            char path[PATH_MAX])
{
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return false;
    *version = CGROUP_V2;
    *path = '\0';
    char line[LINE_BYTES];
    while (*version == CGROUP_V2 && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (!rest)
            continue;
        if (*controllers && !list_has(controllers, controller))
            continue;
        *version = *controllers ? CGROUP_V1 : CGROUP_V2;
        text_format(path, PATH_MAX, "%s", strsep(&rest, "\n"));
    }
    fclose(file);
    return *path != '\0';
}

/* Parses a line of mountinfo, if it is the controller's mount. The lines are "ID PARENT DEVICE TOP
 * POINT OPTIONS... - TYPE SOURCE OPTIONS", where TOP is the cgroup that shows at the mount point.
 * The results point into the line. */
static bool parse_mount(char *line, enum cgroup_version version, const char *controller,
                        const char **top, const char **point)
{
    const char *type = version == CGROUP_V2 ? " - cgroup2 " : " - cgroup ";
    if (!strstr(line, type))
        return false;
    if (version == CGROUP_V1 && !list_has(strrchr(line, ' ') + 1, controller))
        return false;
    for (int skipped = 0; skipped < 3; skipped++)
        strsep(&line, " ");
    *top = strsep(&line, " ");
    *point = strsep(&line, " ");
    return *point != NULL;
}

/* Returns what follows `top` in `path`, or NULL if the path is not under it. */
static const char *path_below(const char *path, const char *top)
{
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    if (strncmp(path, top, length) != 0 || strncmp(path, "/..", 3) == 0)
        return NULL;
    return path[length] == '/' || path[length] == '\0' ? path + length : NULL;
}

static bool find_cgroup(const char *root, const char *controller, struct cgroup *cgroup)
{
    char path[PATH_MAX];
    if (!find_membership(root, controller, &cgroup->version, path))
        return false;
    FILE *file = open_in(root, "proc/self/mountinfo");
    if (!file)
        return false;
    const char *below = NULL;
    char line[LINE_BYTES];
    while (!below && fgets(line, sizeof line, file)) {
        const char *top;
        const char *point;
        if (!parse_mount(line, cgroup->version, controller, &top, &point))
            continue;
        below = path_below(path, top);
        text_format(cgroup->folder, sizeof cgroup->folder, "%s%s", root, point);
    }
    fclose(file);
    if (!below)
        return false;
    cgroup->mount_length = strlen(cgroup->folder);
    text_append(cgroup->folder, sizeof cgroup->folder, "%s", below);
    return true;
}

/* Returns the least that `allowance` gives for this process's cgroup and the cgroups above it. */
static uint64_t tightest(const char *root, const char *controller,
                         uint64_t (*allowance)(const struct cgroup *cgroup))
{
    struct cgroup cgroup;
    if (!find_cgroup(root, controller, &cgroup))
        return UNLIMITED;
    uint64_t result = allowance(&cgroup);
    for (char *slash; (slash = strrchr(cgroup.folder + cgroup.mount_length, '/'));) {
        *slash = '\0';
        result = least(result, allowance(&cgroup));
    }
    return result;
}

static uint64_t allowed_threads(const struct cgroup *cgroup)
{
    const char *folder = cgroup->folder;
    bool v2 = cgroup->version == CGROUP_V2;
    uint64_t quota = read_number(folder, v2 ? "cpu.max" : "cpu.cfs_quota_us", "", 0, 0);
    uint64_t period = read_number(folder, v2 ? "cpu.max" : "cpu.cfs_period_us", "", v2 ? 1 : 0, 0);
    return quota > 0 && period > 0 ? (quota - 1) / period + 1 : UNLIMITED;
}

static uint64_t allowed_bytes(const struct cgroup *cgroup)
{
    static const struct memory_names {
        const char *limit, *usage, *active_cache, *inactive_cache;
    } versions[] = {
        [CGROUP_V1] = {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
                       "total_inactive_file "},
        [CGROUP_V2] = {"memory.max", "memory.current", "active_file ", "inactive_file "},
    };
    const struct memory_names *names = &versions[cgroup->version];
    const char *folder = cgroup->folder;
    uint64_t limit = read_number(folder, names->limit, "", 0, UNLIMITED);
    if (limit == UNLIMITED)
        return UNLIMITED;
    uint64_t used = read_number(folder, names->usage, "", 0, 0);
    used -= least(used, read_number(folder, "memory.stat", names->active_cache, 0, 0));
    used -= least(used, read_number(folder, "memory.stat", names->inactive_cache, 0, 0));
    return limit - least(limit, used);
}

uint32_t host_processors(void)
{
    cpu_set_t sets[MAX_PROCESSORS / CPU_SETSIZE];
    if (sched_getaffinity(0, sizeof sets, sets) != 0)
        return 1;
    return (uint32_t)CPU_COUNT_S(sizeof sets, sets);
}

uint32_t host_threads_within_quota(const char *root, uint32_t processors)
{
    return (uint32_t)least(processors, tightest(root, "cpu", allowed_threads));
}

uint64_t host_free_bytes(const char *root)
{
    uint64_t kibibytes = read_number(root, "proc/meminfo", "MemAvailable:", 0, UNLIMITED);
    uint64_t available = kibibytes > UNLIMITED / 1024 ? UNLIMITED : kibibytes * 1024;
    return least(available, tightest(root, "memory", allowed_bytes));
}
