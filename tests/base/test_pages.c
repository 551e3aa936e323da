/* When huge pages are asked for, on a mock /proc and /sys. The kernel's own smaps tells what was asked. */
#include "base/numbers.h"
#include "base/os_pages.h"
#include "base/path.h"
#include "support/contains.h"
#include "support/pages.h"
#include "support/scratch.h"

#include <unistd.h>

/* 10 MiB in blocks of 2 and 4 MiB, and gigabytes in smaller ones. */
static const char BLOCKS[] =
    "Node 0, zone      DMA      0      0      0      0      0      0      0      0      1      1      0 \n"
    "Node 0, zone   Normal 942261  21273   5560   1477    855    373    103    927    916      0      1 \n"
    "Node 1, zone   Normal 942261  21273   5560   1477    855    373    103    927    916      2      0 \n";

static const char *advice_for(size_t bytes) {
    void *pages = mr_pages_alloc(bytes);
    const char *advice = pages_have(pages, "hg") ? "huge" : pages_have(pages, "nh") ? "small" : "none";
    mr_pages_free(pages, bytes);
    return advice;
}

static void huge_pages_are_asked_for_only_if_no_fault_will_compact(void **state) {
    (void)state;
    if (access("/sys/kernel/mm/transparent_hugepage", F_OK) != 0)
        skip_because("this kernel has no transparent huge pages");
    static mr_path root;
    root = mr_path_of("%s", scratch_path(""));
    mr_pages_set_root(root.text);
    assert_string_equal(advice_for(1), "none");

    scratch_write("proc/buddyinfo", BLOCKS, strlen(BLOCKS));
    static const char *const settings[][2] = {
        {"always defer defer+madvise [madvise] never\n", "none"},
        {"always defer [defer+madvise] madvise never\n", "none"},
        {"[always] defer defer+madvise madvise never\n", "small"},
        {"always [defer] defer+madvise madvise never\n", "huge"},
        {"always defer defer+madvise madvise [never]\n", "huge"},
    };
    for (size_t i = 0; i < MR_COUNT(settings); i++) {
        scratch_write("sys/kernel/mm/transparent_hugepage/defrag", settings[i][0], strlen(settings[i][0]));
        assert_string_equal(advice_for(10 * MR_MIB), "huge");
        assert_string_equal(advice_for(10 * MR_MIB + 1), settings[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(huge_pages_are_asked_for_only_if_no_fault_will_compact)};
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
