/* Model files that change while an engine uses them. */
#include "base/path.h"
#include "fixture.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FIRST_SHARD, SECOND_SHARD, DRAFT, ENCODER, FILES };
static const char *const names[FILES] = {"pico-IQ3_S-00001-of-00002.gguf", "pico-IQ3_S-00002-of-00002.gguf",
                                         "mtp-pico-shared-Q4_K_M.gguf", "mmproj-pico-BF16.gguf"};
static mr_path paths[FILES], cache;

static void copy(size_t which, const char *name) {
    mr_file original;
    assert_ok(
        mr_file_open(&original, mr_path_of(MR_SOURCE_DIR "/models/pico/%s", names[which]).text, &error));
    unlink(scratch_path(name));
    scratch_write(name, original.data, original.size);
    mr_file_close(&original);
}

static void open_copy(void) {
    static unsigned round;
    close_engine();
    moraine_model_close(model);
    for (size_t i = 0; i < FILES; i++) {
        copy(i, names[i]);
        paths[i] = mr_path_of("%s", scratch_path(names[i]));
    }
    assert_ok(moraine_model_open(paths[FIRST_SHARD].text, &model, &error));
    assert_ok(moraine_model_add_draft(model, paths[DRAFT].text, &error));
    assert_ok(moraine_model_add_vision(
        model, &(moraine_vision){.size = sizeof(moraine_vision), .path = paths[ENCODER].text}, &error));
    cache = mr_path_of("%s%u", scratch_path("cache"), round++);
    open_engine((moraine_options){.cache_directory = cache.text});
}

typedef enum change { WRITTEN, WRITTEN_WITH_OLD_TIME, MAPPED_WITH_OLD_TIME, TRUNCATED, CHANGES } change;

/* Returns the descriptor, which is still open for writing. */
static int alter(const char *path, change how) {
    struct stat before;
    const int file = open(path, O_RDWR);
    assert_int_equal(fstat(file, &before), 0);
    if (how == TRUNCATED) {
        assert_int_equal(ftruncate(file, 0), 0);
    } else if (how == MAPPED_WITH_OLD_TIME) {
        uint8_t *bytes = mmap(NULL, (size_t)before.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        bytes[before.st_size / 2] ^= 1;
        munmap(bytes, (size_t)before.st_size);
    } else {
        assert_int_equal(pwrite(file, "other", 5, before.st_size / 2), 5);
    }
    if (how == WRITTEN_WITH_OLD_TIME || how == MAPPED_WITH_OLD_TIME)
        assert_int_equal(futimens(file, (struct timespec[]){before.st_atim, before.st_mtim}), 0);
    return file;
}

static moraine_status count_entry(void *user, const char *name, moraine_error *error) {
    (void)error;
    *(size_t *)user += name[0] != '.';
    return MORAINE_OK;
}

/* A job fails with a message that names `path`, and leaves no token or checkpoint. */
static void assert_nothing_comes(const char *path) {
    const chat c = golden_chat("hello");
    answer a = {0};
    moraine_request request = request_for(&c);
    request.user = &a;
    request.on_token = collect_token;
    moraine_error error;
    assert_int_equal(moraine_generate(engine, &request, NULL, &error), MORAINE_ERROR_IO);
    assert_mentions(error.message, path);
    assert_mentions(error.message, "start again");
    assert_int_equal(a.count, 0);
    assert_int_equal(moraine_engine_stats(engine)->conversations, 0);
    assert_int_equal(moraine_engine_check(engine, NULL), MORAINE_ERROR_IO);
    close_engine();
    size_t entries = 0;
    assert_ok(mr_folder_list(mr_path_of("%s/conversations-1/entries", cache.text).text, count_entry, &entries,
                             &error));
    assert_int_equal(entries, 0);
}

static void any_change_of_any_file_stops_the_engine(void **state) {
    (void)state;
    for (size_t which = 0; which < FILES; which++)
        for (change how = 0; how < CHANGES; how++) {
            open_copy();
            assert_ok(moraine_engine_check(engine, &error));
            const int file = alter(paths[which].text, how);
            if (which % 2)
                close(file);
            assert_nothing_comes(paths[which].text);
            if (which % 2 == 0)
                close(file);
        }
}

static const mr_backend_ops *real_ops;
static change in_the_pass;

static moraine_status begin_and_alter(mr_backend *backend, const mr_batch *batch, bool *done,
                                      moraine_error *error) {
    backend->ops = real_ops;
    close(alter(paths[FIRST_SHARD].text, in_the_pass));
    return real_ops->begin(backend, batch, done, error);
}

static void alter_in_the_next_pass(change how) {
    static mr_backend_ops ops;
    real_ops = engine->backend->ops;
    ops = *real_ops;
    ops.begin = begin_and_alter;
    engine->backend->ops = &ops;
    in_the_pass = how;
}

static void never_called(void *user, size_t position, const float *logits) {
    (void)user, (void)logits;
    fail_with("logits for position %zu", position);
}

/* A truncated file makes the pass read pages that are gone. */
static void a_change_during_a_pass_gives_no_logits_and_no_signal(void **state) {
    (void)state;
    for (change how = 0; how < CHANGES; how++) {
        open_copy();
        alter_in_the_next_pass(how);
        assert_nothing_comes(paths[FIRST_SHARD].text);

        open_copy();
        moraine_sequence *sequence;
        assert_ok(moraine_sequence_new(engine, &sequence, &error));
        alter_in_the_next_pass(how);
        const moraine_feed feed = {sizeof feed, (moraine_token[]){5, 6}, 2, .on_logits = never_called};
        assert_int_equal(moraine_sequence_feed(sequence, &feed, NULL), MORAINE_ERROR_IO);
        moraine_sequence_free(sequence);
    }
    assert_true(engine->files.files[FIRST_SHARD]->lost);
}

static bool collect_and_alter(void *user, moraine_token token) {
    collect_token(user, token);
    if (((answer *)user)->count == 2)
        alter_in_the_next_pass(WRITTEN_WITH_OLD_TIME);
    return true;
}

static void a_running_answer_ends_with_its_last_sound_token(void **state) {
    (void)state;
    open_copy();
    const chat c = golden_chat("hello");
    answer a = {0};
    moraine_request request = request_for(&c);
    request.user = &a;
    request.on_token = collect_and_alter;
    request.no_drafts = true;
    assert_int_equal(moraine_generate(engine, &request, NULL, NULL), MORAINE_ERROR_IO);
    assert_int_equal(a.count, 2);
}

static void a_change_before_the_engine_opens_is_refused(void **state) {
    (void)state;
    for (change how = 0; how < CHANGES; how++) {
        open_copy();
        close_engine();
        close(alter(paths[FIRST_SHARD].text, how));
        moraine_sampling sampling = MORAINE_SAMPLING_INIT;
        moraine_sampling_recommend(model, true, &sampling); /* servers call it at any time */
        assert_int_equal(sampling.top_k, 20);
        const moraine_options options = {.size = sizeof options, .devices = "cpu"};
        assert_int_equal(moraine_engine_open(model, &options, &engine, NULL), MORAINE_ERROR_IO);
    }
}

static void new_names_and_rights_are_no_change(void **state) {
    (void)state;
    open_copy();
    const chat c = golden_chat("hello");
    assert_int_equal(chmod(paths[SECOND_SHARD].text, 0400), 0);
    assert_int_equal(link(paths[DRAFT].text, scratch_path("linked")), 0);
    assert_int_equal(rename(paths[ENCODER].text, scratch_path("moved")), 0);
    assert_int_equal(rename(scratch_write("new", "GGUF", 4), paths[FIRST_SHARD].text), 0);
    assert_golden_reply(engine, &c);
    close(alter(scratch_path("linked"), WRITTEN_WITH_OLD_TIME));
    assert_int_equal(moraine_engine_check(engine, NULL), MORAINE_ERROR_IO);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_change_of_any_file_stops_the_engine),
        cmocka_unit_test(a_change_during_a_pass_gives_no_logits_and_no_signal),
        cmocka_unit_test(a_running_answer_ends_with_its_last_sound_token),
        cmocka_unit_test(a_change_before_the_engine_opens_is_refused),
        cmocka_unit_test(new_names_and_rights_are_no_change),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
