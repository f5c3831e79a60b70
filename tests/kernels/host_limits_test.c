/* Quotas and memory limits, read from hosts laid out in a temporary folder. */
#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <sys/stat.h>

#include "common/base/text.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cpu/memory.h"
#include "tests/kernels/fixture.h"

#define MIB (UINT64_C(1) << 20)

static char root[256];

static int make_root(void **state)
{
    (void)state;
    text_format(root, sizeof root, "%s/stepwell-host-XXXXXX", P_tmpdir);
    return mkdtemp(root) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *stat, int type, struct FTW *position)
{
    (void)stat, (void)type, (void)position;
    return remove(path);
}

static int remove_root(void **state)
{
    (void)state;
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void write_file(const char *name, const char *contents)
{
    char path[512];
    text_format(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(contents, file);
    assert_int_equal(fclose(file), 0);
}

static void write_cgroup_v2(const char *membership)
{
    write_file("proc/self/cgroup", membership);
    write_file("proc/self/mountinfo",
               "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
               "30 22 0:26 / /cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n");
}

/* As in a container: each mount shows the container's own group at its top. */
static void write_cgroup_v1(void)
{
    write_file("proc/self/cgroup",
               "5:cpuset:/other\n4:memory:/docker/a\n3:cpuacct,cpu:/docker/a/job\n"
               "0::/\n");
    write_file("proc/self/mountinfo",
               "30 22 0:26 / /cgroup/unified rw - cgroup2 cgroup2 rw\n"
               "31 22 0:27 / /cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
               "32 22 0:28 /docker/a /cgroup/cpu rw - cgroup cgroup rw,cpuacct,cpu\n"
               "33 22 0:29 /docker/a /cgroup/memory rw - cgroup cgroup rw,memory\n");
}

static void a_quota_of_two_on_a_large_host_gives_two_threads(void **state)
{
    (void)state;
    write_cgroup_v2("0::/\n");
    write_file("cgroup/cpu.max", "200000 100000\n");
    assert_int_equal(host_threads_within_quota(root, 192), 2);
    assert_int_equal(host_threads_within_quota(root, 1), 1);
}

static void part_of_a_processor_rounds_up(void **state)
{
    (void)state;
    write_cgroup_v2("0::/\n");
    write_file("cgroup/cpu.max", "1000 100000\n");
    assert_int_equal(host_threads_within_quota(root, 192), 1);
    write_file("cgroup/cpu.max", "125000 50000\n");
    assert_int_equal(host_threads_within_quota(root, 192), 3);
}

static void the_tightest_ancestor_decides(void **state)
{
    (void)state;
    write_cgroup_v2("0::/pods/pod:1/container\n");
    write_file("cpu.max", "100000 100000\n");
    write_file("cgroup/pods/cpu.max", "1600000 100000\n");
    write_file("cgroup/pods/pod:1/cpu.max", "400000 100000\n");
    write_file("cgroup/pods/pod:1/container/cpu.max", "max 100000\n");
    assert_int_equal(host_threads_within_quota(root, 192), 4);
}

static void version_1_quotas_are_found_below_the_mounts_top(void **state)
{
    (void)state;
    write_cgroup_v1();
    write_file("cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    write_file("cgroup/cpu/cpu.cfs_period_us", "100000\n");
    assert_int_equal(host_threads_within_quota(root, 192), 192);
    write_file("cgroup/cpu/job/cpu.cfs_quota_us", "600000\n");
    write_file("cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
    assert_int_equal(host_threads_within_quota(root, 192), 6);
    write_file("cgroup/cpu/cpu.cfs_quota_us", "200000\n");
    assert_int_equal(host_threads_within_quota(root, 192), 2);
}

static void what_cannot_be_read_is_no_limit(void **state)
{
    (void)state;
    static const char *const quotas[] = {"", "\n", "200000", "200000 0\n", "0 100000\n", "two\n"};
    assert_int_equal(host_threads_within_quota(root, 192), 192);
    assert_int_equal(host_free_bytes(root), UINT64_MAX);
    write_cgroup_v2("nonsense\n0::/\n");
    for (size_t i = 0; i < COUNT_OF(quotas); i++) {
        write_file("cgroup/cpu.max", quotas[i]);
        assert_int_equal(host_threads_within_quota(root, 192), 192);
    }
}

static void affinity_caps_the_threads(void **state)
{
    (void)state;
    cpu_set_t previous;
    cpu_set_t one;
    assert_int_equal(sched_getaffinity(0, sizeof previous, &previous), 0);
    assert_int_equal(host_processors(), CPU_COUNT(&previous));
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(device_host_threads(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof previous, &previous), 0);
}

static void free_memory_is_the_least_of_host_and_cgroups(void **state)
{
    (void)state;
    write_cgroup_v2("0::/pod/container\n");
    write_file("proc/meminfo",
               "MemTotal:  9999999 kB\nMemFree:  1 kB\nMemAvailable:    102400 kB\n");
    write_file("cgroup/pod/container/memory.max", "max\n");
    assert_int_equal(host_free_bytes(root), 100 * MIB);
    write_file("cgroup/pod/memory.max", "9000\n");
    write_file("cgroup/pod/memory.current", "5000\n");
    write_file("cgroup/pod/memory.stat",
               "anon 4000\nfile 999\ninactive_file 300\nactive_file 20\n");
    assert_int_equal(host_free_bytes(root), 4320);
    write_file("cgroup/pod/memory.current", "20000\n");
    assert_int_equal(host_free_bytes(root), 0);
}

static void version_1_memory_limits_count_too(void **state)
{
    (void)state;
    write_cgroup_v1();
    write_file("cgroup/memory/memory.limit_in_bytes", "9000\n");
    write_file("cgroup/memory/memory.usage_in_bytes", "5000\n");
    write_file("cgroup/memory/memory.stat",
               "inactive_file 1\ntotal_inactive_file 300\ntotal_active_file 20\n");
    assert_int_equal(host_free_bytes(root), 4320);
}

static void allocation_stops_at_what_is_free(void **state)
{
    (void)state;
    struct status status;
    struct cpu_memory memory = {.root = root, .pool = thread_pool_open(0, &status)};
    write_file("proc/meminfo", "MemAvailable: 3072 kB\n");
    assert_null(cpu_memory_allocate(&memory, 4 * MIB, &status));
    assert_int_equal(status.code, CODE_EXHAUSTED);
    assert_non_null(strstr(status.message, "4.0 MiB of host memory is needed, but only 3.0 MiB"));
    void *large = cpu_memory_allocate(&memory, 3 * MIB, &status);
    void *small = cpu_memory_allocate(&memory, MIB, &status);
    assert_true(large && small);
    write_file("proc/meminfo", "MemAvailable: 512 kB\n");
    assert_null(cpu_memory_allocate(&memory, MIB, &status));
    cpu_memory_release(large, 3 * MIB);
    cpu_memory_release(small, MIB);
    thread_pool_close(memory.pool);
}

int main(void)
{
#define CASE(name) cmocka_unit_test_setup_teardown(name, make_root, remove_root)
    const struct CMUnitTest tests[] = {
        CASE(a_quota_of_two_on_a_large_host_gives_two_threads),
        CASE(part_of_a_processor_rounds_up),
        CASE(the_tightest_ancestor_decides),
        CASE(version_1_quotas_are_found_below_the_mounts_top),
        CASE(what_cannot_be_read_is_no_limit),
        CASE(affinity_caps_the_threads),
        CASE(free_memory_is_the_least_of_host_and_cgroups),
        CASE(version_1_memory_limits_count_too),
        CASE(allocation_stops_at_what_is_free),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
