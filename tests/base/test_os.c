/* Page allocation and mapped files, through base/os.h. */
#include "base/numbers.h"
#include "base/os.h"
#include "support/contains.h"
#include "support/scratch.h"

#include <unistd.h>

static void pages_are_aligned_and_zeroed(void **state) {
    (void)state;
    static const size_t sizes[] = {1, 2 * MR_MIB, 5 * MR_MIB + 1};
    for (size_t i = 0; i < MR_COUNT(sizes); i++) {
        uint8_t *pages = mr_pages_alloc(sizes[i]);
        assert_non_null(pages);
        assert_int_equal((uintptr_t)pages % (2 * MR_MIB), 0);
        assert_int_equal(pages[0] | pages[sizes[i] - 1], 0);
        pages[0] = pages[sizes[i] - 1] = 1;
        mr_pages_free(pages, sizes[i]);
    }
    assert_null(mr_pages_alloc(SIZE_MAX));
    assert_null(mr_pages_alloc(SIZE_MAX / 4));
}

static void a_file_that_shrinks_is_an_error(void **state) {
    (void)state;
    const char *path = scratch_write("digits", "0123456789", 10);
    mr_file file;
    char got[4] = "";
    assert_ok(mr_file_open(&file, path, &error));
    assert_int_equal(file.size, 10);
    assert_ok(mr_file_read(&file, file.data + 6, 3, got, &error));
    assert_string_equal(got, "678");

    assert_int_equal(truncate(path, 7), 0);
    moraine_error failure;
    assert_false(mr_file_try_read(&file, file.data + 6, 3, got));
    assert_int_equal(mr_file_read(&file, file.data + 6, 3, got, &failure), MORAINE_ERROR_IO);
    assert_contains(failure.message, "3 bytes at offset 6");
    assert_contains(failure.message, path);
    mr_file_close(&file);
}

static void a_borrowed_file_outlasts_its_name(void **state) {
    (void)state;
    const char *path = scratch_write("letters", "abcdef", 6);
    mr_file file;
    assert_ok(mr_file_open(&file, path, &error));
    assert_int_equal(unlink(path), 0);
    scratch_write("letters", "uvwxyz", 6);

    const mr_file borrowed = mr_file_borrow(&file);
    assert_int_not_equal(borrowed.descriptor, file.descriptor);
    char got[4] = "";
    assert_ok(mr_file_read(&borrowed, borrowed.data + 1, 3, got, &error));
    assert_string_equal(got, "bcd");
    mr_file_return(&file, &borrowed);
    assert_int_equal(close(borrowed.descriptor), -1);
    assert_ok(mr_file_read(&file, file.data + 3, 3, got, &error));
    assert_string_equal(got, "def");
    mr_file_close(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_are_aligned_and_zeroed),
        cmocka_unit_test(a_file_that_shrinks_is_an_error),
        cmocka_unit_test(a_borrowed_file_outlasts_its_name),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
