/* Reading GGUF files and split sets, and refusing damaged ones. */
#include "gguf_builder.h"
#include "support/contains.h"
#include "support/scratch.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static moraine_status open_built(const builder *b, mr_gguf **gguf, moraine_error *error) {
    mr_gguf_image image = {"built.gguf", b->bytes, b->size};
    return mr_gguf_open_memory(&image, 1, gguf, error);
}

static void expect_refusal(const builder *b, moraine_status status, const char *part) {
    mr_gguf *gguf;
    moraine_error error;
    assert_int_equal(open_built(b, &gguf, &error), status);
    assert_null(gguf);
    assert_contains(error.message, "built.gguf");
    assert_contains(error.message, part);
}

static void expect_path_refusal(const char *name, moraine_status status, const char *part) {
    mr_gguf *gguf;
    moraine_error error;
    assert_int_equal(mr_gguf_open(scratch_path(name), &gguf, &error), status);
    assert_contains(error.message, part);
}

/* ---- Keys ---- */

static void integers_of_any_type(void **state) {
    (void)state;
    static const struct {
        mr_gguf_type type;
        int64_t value;
    } cases[] = {{MR_GGUF_U8, 200},
                 {MR_GGUF_I8, -100},
                 {MR_GGUF_U16, 65535},
                 {MR_GGUF_I16, -30000},
                 {MR_GGUF_U32, 4000000000},
                 {MR_GGUF_I32, -7},
                 {MR_GGUF_U64, 23703573157769},
                 {MR_GGUF_I64, INT64_MIN},
                 {MR_GGUF_BOOL, 1}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        builder b = start_file();
        put_scalar(&b, "one", cases[i].type, (uint64_t)cases[i].value);
        put_array(&b, "two", cases[i].type, 2);
        put(&b, 0, mr_gguf_type_bytes[cases[i].type]);
        put(&b, (uint64_t)cases[i].value, mr_gguf_type_bytes[cases[i].type]);
        mr_gguf *gguf;
        int64_t value;
        mr_gguf_integers list;
        assert_ok(open_built(&b, &gguf, &error));
        assert_ok(mr_gguf_get_integer(gguf, "one", INT64_MIN, INT64_MAX, &value, &error));
        assert_int_equal(value, cases[i].value);
        assert_ok(mr_gguf_get_integers(gguf, "two", &list, &error));
        assert_int_equal(list.count, 2);
        assert_int_equal(mr_gguf_integer_at(&list, 0), 0);
        assert_int_equal(mr_gguf_integer_at(&list, 1), cases[i].value);
        mr_gguf_close(gguf);
    }
}

static builder assorted_keys(void) {
    builder b = start_file();
    put_scalar(&b, "count", MR_GGUF_U32, 7);
    put_scalar(&b, "single", MR_GGUF_F32, 0x3fc00000);
    put_scalar(&b, "double", MR_GGUF_F64, 0xc004000000000000);
    put_scalar(&b, "huge", MR_GGUF_F64, 0x7fe0000000000000);
    put_key(&b, "name", MR_GGUF_STRING);
    put_text(&b, "pico");
    put_array(&b, "words", MR_GGUF_STRING, 3);
    put_text(&b, "ab");
    put_text(&b, "");
    put_text(&b, "cde");
    put_array(&b, "empty", MR_GGUF_I32, 0);
    return b;
}

static void floats_and_strings(void **state) {
    (void)state;
    builder b = assorted_keys();
    mr_gguf *gguf;
    float number;
    mr_text name;
    mr_gguf_texts words;
    assert_ok(open_built(&b, &gguf, &error));
    assert_true(mr_gguf_has(gguf, "name") && !mr_gguf_has(gguf, "nam") && !mr_gguf_has(gguf, "names"));
    assert_ok(mr_gguf_get_float(gguf, "single", &number, &error));
    assert_true(number == 1.5F);
    assert_ok(mr_gguf_get_float(gguf, "double", &number, &error));
    assert_true(number == -2.5F);
    assert_ok(mr_gguf_get_text(gguf, "name", &name, &error));
    assert_true(mr_text_is(name, "pico") && !mr_text_is(name, "pic"));
    assert_ok(mr_gguf_get_texts(gguf, "words", &words, &error));
    assert_int_equal(words.count, 3);
    assert_int_equal(words.text_bytes, 5);
    assert_true(mr_text_is(mr_gguf_next_text(&words), "ab"));
    assert_true(mr_text_is(mr_gguf_next_text(&words), ""));
    assert_true(mr_text_is(mr_gguf_next_text(&words), "cde"));
    assert_null(mr_gguf_tensor(gguf, "name"));
    mr_gguf_close(gguf);
}

static void failed_look_ups_name_the_key(void **state) {
    (void)state;
    builder b = assorted_keys();
    mr_gguf *gguf;
    int64_t value;
    float number;
    assert_ok(open_built(&b, &gguf, &error));
    moraine_error failure;
    static const char *const cases[][2] = {
        {"absent", "built.gguf: key absent is missing"},
        {"count", "key count is 7, outside 0 to 6"},
        {"name", "key name should hold an integer, but has type string"},
        {"empty", "key empty should hold an integer, but has type i32[]"},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        assert_int_equal(mr_gguf_get_integer(gguf, cases[i][0], 0, 6, &value, &failure),
                         MORAINE_ERROR_FORMAT);
        assert_contains(failure.message, cases[i][1]);
    }
    assert_int_equal(mr_gguf_get_float(gguf, "huge", &number, &failure), MORAINE_ERROR_FORMAT);
    assert_contains(failure.message, "key huge");
    mr_gguf_close(gguf);
}

/* ---- Damaged headers ---- */

static void foreign_files(void **state) {
    (void)state;
    builder b = start_file();
    b.bytes[VERSION_AT] = 1;
    expect_refusal(&b, MORAINE_ERROR_UNSUPPORTED, "version 1");
    b.bytes[VERSION_AT] = 0;
    b.bytes[VERSION_AT + 3] = 3;
    expect_refusal(&b, MORAINE_ERROR_UNSUPPORTED, "big-endian");
    b.bytes[0] = '<';
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "not a GGUF file");
    scratch_write("empty.gguf", "", 0);
    expect_path_refusal("empty.gguf", MORAINE_ERROR_FORMAT, "empty.gguf is not a GGUF file");
    expect_path_refusal("absent.gguf", MORAINE_ERROR_IO, "absent.gguf: No such file");
    assert_int_equal(mkfifo(scratch_path("pipe"), 0600), 0);
    expect_path_refusal("pipe", MORAINE_ERROR_IO, "not a regular file");
}

static void claims_beyond_the_file(void **state) {
    (void)state;
    builder b = start_file();
    b.bytes[KEY_COUNT_AT + 5] = 1;
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "1099511627776 keys");
    b = start_file();
    b.bytes[TENSOR_COUNT_AT + 5] = 1;
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "1099511627776 tensors");
    b = start_file();
    put_array(&b, "wraps", MR_GGUF_U64, (uint64_t)1 << 61);
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "wraps: it needs 2305843009213693952 x 8 bytes");
    b = start_file();
    put_scalar(&b, "long", MR_GGUF_STRING, UINT64_MAX);
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "long: it needs 18446744073709551615 x 1 bytes");

    /* A huge file of zeros does hold four billion empty strings. */
    b = start_file();
    put_array(&b, "blanks", MR_GGUF_STRING, (uint64_t)1 << 32);
    scratch_write("huge.gguf", b.bytes, b.size);
    assert_int_equal(truncate(scratch_path("huge.gguf"), 40 * MR_GIB), 0);
    expect_path_refusal("huge.gguf", MORAINE_ERROR_FORMAT, "blanks");
}

static void bad_keys(void **state) {
    (void)state;
    builder b = start_file();
    put_key(&b, "strange", 13);
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "key strange has values of the unknown type 13");
    b = start_file();
    put_array(&b, "nested", MR_GGUF_ARRAY, 1);
    expect_refusal(&b, MORAINE_ERROR_UNSUPPORTED, "key nested is a list of lists");
    b = assorted_keys();
    put_scalar(&b, "count", MR_GGUF_U8, 1);
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "key count occurs twice");
    b = assorted_keys();
    put_scalar(&b, "\x1b[2J", MR_GGUF_U8, 1);
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "after empty are not a name");
    for (uint64_t alignment = 0; alignment <= 12; alignment += 12) {
        b = start_file();
        put_scalar(&b, "general.alignment", MR_GGUF_U32, alignment);
        put_tensor(&b, "t", 8, 1, MR_F32, 0);
        put_data(&b, 64, 0);
        expect_refusal(&b, MORAINE_ERROR_FORMAT, "general.alignment is");
    }
}

static void bad_tensors(void **state) {
    (void)state;
    static const struct {
        uint64_t cols, rows;
        uint32_t type;
        uint64_t next, data; /* the offset of a second tensor of 32 bytes, if any; bytes of data */
        const char *message;
    } cases[] = {
        {48, 1, MR_Q8_0, 0, 64, "tensor t has rows of 48 values, but Q8_0 comes in blocks of 32"},
        {0, 1, MR_F32, 0, 0, "tensor t has the impossible dimension 0"},
        {1ULL << 32, 1ULL << 32, MR_F32, 0, 0, "tensor t has the impossible dimension 4294967296"},
        {8, 4, MR_F32, 0, 127, "it has 223 bytes, but tensor t ends at 224"},
        {8, 4, MR_F32, 96, 128, "tensor t should take 128 bytes as F32, but the file gives it 96"},
        {8, 4, MR_F32, UINT64_MAX - 31, 160, "the file gives it 18446744073709551584"},
        /* Id 42 as 128 values in 34 bytes, and as one byte a value, before another tensor and last. */
        {128, 16, MR_Q2_0, 544, 576, "576 bytes as Q2_0, but the file gives it 544. Other programs"},
        {128, 16, MR_Q2_0, 2048, 2080, "the file gives it 2048. Other programs"},
        {128, 16, MR_Q2_0, 0, 2048, "the file gives it 2048. Other programs"},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        builder b = start_file();
        put_tensor(&b, "t", cases[i].cols, cases[i].rows, cases[i].type, 0);
        if (cases[i].next)
            put_tensor(&b, "next", 8, 1, MR_F32, cases[i].next);
        put_data(&b, cases[i].data, 0);
        expect_refusal(&b, MORAINE_ERROR_FORMAT, cases[i].message);
    }
    builder b = start_file();
    put_tensor(&b, "t", 256, 1, 104, 0);
    expect_refusal(&b, MORAINE_ERROR_UNSUPPORTED, "tensor t has the unknown type 104");
    b.bytes[24 + 8 + 1] = 5;
    expect_refusal(&b, MORAINE_ERROR_FORMAT, "tensor t has 5 dimensions");
}

/* ---- Split sets ---- */

/* The first of three shards has the keys and no tensor, and ends before its aligned data would start. */
static builder shard(uint32_t number, uint32_t total, const char *tensor) {
    builder b = start_file();
    put_scalar(&b, "split.no", MR_GGUF_U16, number);
    put_scalar(&b, "split.count", MR_GGUF_U16, 3);
    put_scalar(&b, "split.tensors.count", MR_GGUF_I32, total);
    if (!tensor) {
        put_scalar(&b, "answer", MR_GGUF_U8, 42);
        assert_int_not_equal(b.size % 32, 0);
        return b;
    }
    put_tensor(&b, tensor, 32, 2, MR_Q4_0, 0);
    put_data(&b, 36, (uint8_t)tensor[0]);
    return b;
}

static void write_shard(const char *stem, uint32_t number, builder b) {
    char name[128];
    snprintf(name, sizeof name, "%s-%05u-of-00003.gguf", stem, number + 1);
    scratch_write(name, b.bytes, b.size);
}

static void write_set(const char *stem) {
    write_shard(stem, 0, shard(0, 2, NULL));
    write_shard(stem, 1, shard(1, 2, "z"));
    write_shard(stem, 2, shard(2, 2, "a"));
}

static void expect_set(const char *name) {
    mr_gguf *gguf;
    assert_ok(mr_gguf_open(scratch_path(name), &gguf, &error));
    assert_true(mr_gguf_has(gguf, "answer"));
    assert_contains(mr_gguf_path(gguf), "-00001-of-00003.gguf");
    assert_int_equal(mr_gguf_bytes(gguf), shard(0, 2, NULL).size + 2 * shard(1, 2, "z").size);
    for (const char *const *wanted = (const char *[]){"a", "z", NULL}; *wanted; wanted++) {
        const mr_tensor *tensor = mr_gguf_tensor(gguf, *wanted);
        assert_non_null(tensor);
        assert_true(tensor->type == MR_Q4_0 && tensor->bytes == 36);
        assert_memory_equal(tensor->dims, ((uint64_t[]){32, 2, 1, 1}), sizeof tensor->dims);
        assert_ptr_equal(tensor->data + 36, tensor->file->data + tensor->file->size);
        assert_int_equal(tensor->data[0], **wanted);
    }
    mr_gguf_close(gguf);
}

static void any_shard_opens_the_set(void **state) {
    (void)state;
    write_set("any");
    expect_set("any-00001-of-00003.gguf");
    expect_set("any-00002-of-00003.gguf");
    expect_set("any-00003-of-00003.gguf");
}

static void a_folder_opens_its_one_model(void **state) {
    (void)state;
    scratch_write("folder/mmproj-F16.gguf", "", 0);
    scratch_write("folder/mtp-m-Q8_0.gguf", "", 0);
    scratch_write("folder/other.gguf.partial", "", 0);
    expect_path_refusal("folder", MORAINE_ERROR_IO, "holds no model");
    write_set("folder/m");
    expect_set("folder");
    expect_set("folder/");
    scratch_write("folder/other.gguf", "", 0);
    expect_path_refusal("folder", MORAINE_ERROR_ARGUMENT, "other.gguf");
    expect_path_refusal("folder", MORAINE_ERROR_ARGUMENT, "m-00001-of-00003.gguf");
}

static void shards_go_by_the_name_of_a_link(void **state) {
    (void)state;
    assert_int_equal(mkdir(scratch_path("snapshot"), 0700), 0);
    for (uint32_t number = 0; number < 3; number++) {
        builder b = shard(number, 2, (const char *[]){NULL, "a", "z"}[number]);
        char blob[32], link[64];
        snprintf(blob, sizeof blob, "../9f3c%u", number);
        snprintf(link, sizeof link, "snapshot/m-%05u-of-00003.gguf", number + 1);
        scratch_write(blob + strlen("../"), b.bytes, b.size);
        assert_int_equal(symlink(blob, scratch_path(link)), 0);
    }
    expect_set("snapshot/m-00002-of-00003.gguf");
    expect_set("snapshot");
    expect_path_refusal("9f3c1", MORAINE_ERROR_FORMAT, "is shard 2 of 3, but its name makes it 1 of 1");
}

static void broken_sets(void **state) {
    (void)state;
    const char *first = "bad-00001-of-00003.gguf";
    write_shard("bad", 0, shard(0, 2, NULL));
    write_shard("bad", 1, shard(1, 2, "z"));
    expect_path_refusal(first, MORAINE_ERROR_IO, "bad-00003-of-00003.gguf: No such file");
    write_shard("bad", 2, shard(1, 2, "a"));
    expect_path_refusal(first, MORAINE_ERROR_FORMAT, "bad-00003-of-00003.gguf is shard 2 of 3");
    write_shard("bad", 2, shard(2, 5, "a"));
    expect_path_refusal(first, MORAINE_ERROR_FORMAT, "a set of 5 tensors, but these files hold 2");
    write_shard("bad", 2, shard(2, 2, "z"));
    expect_path_refusal(first, MORAINE_ERROR_FORMAT, "tensor z occurs twice");
}

static uint64_t fingerprint_of(const char *key, uint64_t cols, uint8_t fill) {
    builder b = start_file();
    put_scalar(&b, key, MR_GGUF_U8, 1);
    put_tensor(&b, "t", cols, 16 / cols, MR_F32, 0);
    put_data(&b, 64, fill);
    mr_gguf *gguf;
    uint64_t fingerprint;
    assert_ok(open_built(&b, &gguf, &error));
    assert_ok(mr_gguf_fingerprint(gguf, &fingerprint, &error));
    mr_gguf_close(gguf);
    return fingerprint;
}

static void the_fingerprint_follows_the_tensors(void **state) {
    (void)state;
    assert_int_equal(fingerprint_of("key", 8, 1),
                     fingerprint_of("a key that moves the data further on", 8, 1));
    assert_int_not_equal(fingerprint_of("key", 8, 1), fingerprint_of("key", 4, 1));
    assert_int_not_equal(fingerprint_of("key", 8, 1), fingerprint_of("key", 8, 2));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(integers_of_any_type),
        cmocka_unit_test(floats_and_strings),
        cmocka_unit_test(failed_look_ups_name_the_key),
        cmocka_unit_test(foreign_files),
        cmocka_unit_test(claims_beyond_the_file),
        cmocka_unit_test(bad_keys),
        cmocka_unit_test(bad_tensors),
        cmocka_unit_test(any_shard_opens_the_set),
        cmocka_unit_test(a_folder_opens_its_one_model),
        cmocka_unit_test(shards_go_by_the_name_of_a_link),
        cmocka_unit_test(broken_sets),
        cmocka_unit_test(the_fingerprint_follows_the_tensors),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
