/* The limits of control groups, on made-up /proc and /sys folders. */
#include "base/numbers.h"
#include "base/quota.h"
#include "support/scratch.h"
#include "support/testing.h"

#include <string.h>
#include <unistd.h>

static void put(const char *name, const char *text) {
    scratch_write(name, text, strlen(text));
}

/* The machine has 100 MiB available. */
static mr_quota find_in(const char *groups) {
    put("proc/meminfo", "MemTotal: 1 kB\nMemAvailable:    102400 kB\n");
    put("proc/self/cgroup", groups);
    return mr_quota_find_below(scratch_path(""));
}

static uint64_t installed(void) {
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
}

static void this_process_is_within_the_machine(void **state) {
    (void)state;
    mr_quota quota = mr_quota_find();
    assert_in_range(quota.ram_total, 64 * MR_MIB, installed());
    assert_in_range(quota.ram_available, 64 * MR_MIB, quota.ram_total);
}

static void groups_without_limits_leave_the_machine(void **state) {
    (void)state;
    put("sys/fs/cgroup/a/memory.max", "max\n");
    put("sys/fs/cgroup/a/memory.current", "5000\n");
    put("sys/fs/cgroup/a/cpu.max", "max 100000\n");
    put("sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "-1\n");
    put("sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "100000\n");
    mr_quota quota = find_in("2:cpu:/a\nnonsense\n0::/a\n");
    assert_int_equal(quota.ram_total, installed());
    assert_int_equal(quota.ram_available, 100 * MR_MIB);
    assert_int_equal(quota.processors, UINT32_MAX);
}

static void the_tightest_group_above_counts(void **state) {
    (void)state;
    put("sys/fs/cgroup/cpu.max", "350000 100000\n");
    put("sys/fs/cgroup/a/memory.max", "9000\n");
    put("sys/fs/cgroup/a/memory.current", "5000\n");
    put("sys/fs/cgroup/a/memory.stat", "anon 2000\ninactive_file 1000\nactive_file 2000\n");
    put("sys/fs/cgroup/a/b/memory.max", "8000\n");
    put("sys/fs/cgroup/a/b/cpu.max", "800000 100000\n");
    mr_quota quota = find_in("0::/a/b\n");
    assert_int_equal(quota.ram_total, 8000);
    assert_int_equal(quota.ram_available, 7000);
    assert_int_equal(quota.processors, 3);
}

static void the_throttling_limit_counts(void **state) {
    (void)state;
    put("sys/fs/cgroup/a/memory.max", "max\n");
    put("sys/fs/cgroup/a/memory.high", "6000\n");
    put("sys/fs/cgroup/a/memory.current", "1000\n");
    assert_int_equal(find_in("0::/a\n").ram_available, 5000);
}

static void version_1_controllers_may_share_a_line(void **state) {
    (void)state;
    put("sys/fs/cgroup/memory/a/memory.limit_in_bytes", "9000\n");
    put("sys/fs/cgroup/memory/a/memory.usage_in_bytes", "5000\n");
    put("sys/fs/cgroup/memory/a/memory.stat", "total_inactive_file 1000\ntotal_active_file 500\n");
    put("sys/fs/cgroup/cpu/b/cpu.cfs_quota_us", "50000\n");
    put("sys/fs/cgroup/cpu/b/cpu.cfs_period_us", "100000\n");
    mr_quota quota = find_in("4:hugetlb,memory:/a\n3:cpu,cpuacct:/b\n");
    assert_int_equal(quota.ram_available, 5500);
    assert_int_equal(quota.processors, 1);
    assert_int_equal(find_in("3:cpuset:/b\n").processors, UINT32_MAX);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, scratch_create, scratch_remove)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(this_process_is_within_the_machine),     TEST(groups_without_limits_leave_the_machine),
        TEST(the_tightest_group_above_counts),        TEST(the_throttling_limit_counts),
        TEST(version_1_controllers_may_share_a_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
