/* The prefix cache, in RAM and on disk, through an engine with the built-in model on the CPU. */
#include "base/os_process.h"
#include "base/os_shared.h"
#include "base/os_write.h"
#include "engine/fixture.h"
#include "prefix_cache/disk_cache.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define QUESTION "What is the code for apple?"
#define ANSWER "The code for apple is 4821."

static void ask_unrelated(size_t count) {
    static const char *const names[] = {"hello", "sum", "capital"};
    for (size_t i = 0; i < count; i++) {
        chat c = golden_chat(names[i]);
        assert_golden_reply(engine, &c);
    }
}

/* The stop token was sampled and not processed, and a newline follows it. */
static void assert_prefills_only_the_new(moraine_tokens *tokens) {
    const size_t old = tokens->count;
    assert_int_equal(take_turn(tokens, QUESTION, ANSWER).reused_tokens, old - 2);
}

static moraine_tokens begin(size_t length) {
    moraine_tokens tokens = system_prompt(length, "4821");
    take_turn(&tokens, "The code for river is 906.", "Noted.");
    return tokens;
}

static moraine_status load_page_slowly(mr_backend *backend, mr_state *state, uint32_t page, const void *from,
                                       moraine_error *error) {
    mr_sleep(0.015);
    return spy_page_load(backend, state, page, from, error);
}

static bool keep_first_progress(void *user, size_t done, size_t total) {
    (void)total;
    answer *a = user;
    a->result.reused_tokens = a->result.reused_tokens ? a->result.reused_tokens : done + 1;
    return true;
}

/* The conversation has six pages, and is in no slot. */
static void assert_is_restored_between_passes(moraine_tokens *tokens) {
    const chat c = golden_chat("hello");
    answer other = {0}, own = {0};
    moraine_request running = request_for(&c);
    running.ignore_stop = running.no_drafts = true;
    running.user = &other;
    running.on_token = collect_token;
    moraine_job *jobs[2];
    assert_ok(moraine_job_start(engine, &running, &jobs[0], &error));
    while (other.count == 0)
        moraine_engine_step(engine);

    const size_t old = tokens->count, before = other.count;
    add_question(tokens, QUESTION);
    moraine_request request = request_of(tokens);
    request.user = &own;
    request.on_token = collect_token;
    request.progress = keep_first_progress;
    spy = (spy_counts){0};
    spy_ops.page_load = load_page_slowly;
    assert_ok(moraine_job_start(engine, &request, &jobs[1], &error));
    moraine_engine_step(engine);
    assert_true(spy.pages_loaded == 4 && spy.checkpoints_loaded == 0 && other.count == before + 1);
    moraine_job_free(jobs[0]);
    while (moraine_engine_step(engine))
        continue;
    assert_true(spy.pages_loaded == 6 && spy.checkpoints_loaded == 1);
    assert_int_equal(moraine_job_result(jobs[1])->reused_tokens, old - 2);
    assert_int_equal(own.result.reused_tokens - 1, old - 2);
    moraine_job_free(jobs[1]);

    request = request_of(tokens);
    request.no_cache = true;
    const answer cold = ask(engine, request, 0);
    assert_memory_equal(own.tokens, cold.tokens, sizeof own.tokens);
}

/* ---- In RAM ---- */

static void a_long_conversation_comes_back_between_the_passes_of_others(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    moraine_tokens tokens = begin(5 * MR_PAGE_TOKENS + 10);
    assert_true(mr_slots_evict_idle(&engine->slots));
    assert_is_restored_between_passes(&tokens);
    moraine_tokens_free(&tokens);
}

static moraine_status save_page_slowly(mr_backend *backend, mr_state *state, uint32_t page, void *to,
                                       moraine_error *error) {
    mr_sleep(0.05);
    return spy_page_save(backend, state, page, to, error);
}

static void a_long_conversation_is_evicted_between_the_passes_of_others(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    moraine_tokens tokens = begin(3 * MR_PAGE_TOKENS + 10);
    const chat c = golden_chat("hello");
    moraine_request request = request_for(&c);
    request.ignore_stop = request.no_drafts = true;
    moraine_job *jobs[2];
    assert_ok(moraine_job_start(engine, &request, &jobs[0], &error));
    ((mr_seq_slot *)engine->slots.snapshots.seqs[0])->idle_since -= 1000; /* too long ago to stay */
    request.prompt++;
    request.prompt_count--;
    request.max_new = 1;
    assert_ok(moraine_job_start(engine, &request, &jobs[1], &error));
    spy_ops.page_save = save_page_slowly;
    spy = (spy_counts){0};
    for (int step = 0; step < 20 && spy.pages_saved < 4; step++) {
        const spy_counts before = spy;
        moraine_engine_step(engine);
        assert_true(spy.passes == before.passes + 1 && spy.pages_saved <= before.pages_saved + 1);
    }
    assert_int_equal(spy.pages_saved, 4);
    moraine_job_free(jobs[0]);
    moraine_job_free(jobs[1]);
    assert_prefills_only_the_new(&tokens);
    moraine_tokens_free(&tokens);
}

/* Each copy of a checkpoint, and each new buffer for one, takes milliseconds with the real model. */
static void no_copy_precedes_a_first_token(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    for (moraine_token first = 0; first < 6; first++) {
        const moraine_token prompt[20] = {100 + first};
        answer a = {0};
        const moraine_request request = {.size = sizeof request,
                                         .prompt = prompt,
                                         .prompt_count = MR_COUNT(prompt),
                                         .max_new = 3,
                                         .ignore_stop = true,
                                         .no_drafts = true,
                                         .user = &a,
                                         .on_token = collect_token};
        moraine_job *job;
        spy = (spy_counts){0};
        assert_ok(moraine_job_start(engine, &request, &job, &error));
        while (a.count == 0)
            moraine_engine_step(engine);
        assert_true(spy.checkpoints_saved == 0 && spy.pages_saved == 0 && spy.passes == 1);
        assert_int_equal(engine->slots.snapshots.spares.count, first ? MR_SPARES : 0);
        while (moraine_engine_step(engine))
            continue;
        assert_int_equal(spy.checkpoints_saved, first > MR_IDLE_SLOTS ? 2 : 1);
        moraine_job_free(job);
    }
}

static void a_follow_up_finds_its_state_in_place(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    moraine_tokens tokens = begin(600);
    for (size_t side_requests = 0; side_requests < 4; side_requests += 3) {
        ask_unrelated(side_requests);
        spy = (spy_counts){0};
        assert_prefills_only_the_new(&tokens);
        assert_int_equal(spy.checkpoints_loaded + spy.pages_loaded + spy.pages_saved, 0);
        assert_int_equal(spy.checkpoints_saved, 1);
    }
    assert_int_equal(moraine_engine_stats(engine)->conversations, 4);
    moraine_tokens_free(&tokens);
}

static void a_conversation_comes_back_after_longer_ones(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    moraine_tokens tokens = begin(300);
    static const char *const codes[] = {"11", "22", "33"};
    for (size_t i = 0; i < MR_COUNT(codes); i++) {
        moraine_tokens other = system_prompt(400, codes[i]);
        assert_int_equal(take_turn(&other, "What is 17 + 25?", "17 + 25 = 42").reused_tokens, 0);
        moraine_tokens_free(&other);
    }
    spy = (spy_counts){0};
    assert_prefills_only_the_new(&tokens);
    assert_true(spy.checkpoints_loaded == 1 && spy.pages_loaded == 2);
    moraine_tokens_free(&tokens);
}

static void dropping_the_thinking_or_asking_again_loses_nothing(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    moraine_tokens tokens = system_prompt(300, "4821");
    say(&tokens, "<|im_start|>user\nWhat is 17 + 25?<|im_end|>\n<|im_start|>assistant\n");
    const size_t opening = tokens.count;
    say(&tokens, "<think>\n");
    answer first = ask(engine, request_of(&tokens), 0), again = ask(engine, request_of(&tokens), 0);
    assert_memory_equal(first.tokens, again.tokens, sizeof first.tokens);
    assert_int_equal(again.result.reused_tokens, opening);

    tokens.count = opening;
    say(&tokens, "17 + 25 = 42<|im_end|>\n");
    assert_int_equal(take_turn(&tokens, QUESTION, ANSWER).reused_tokens, opening);
    assert_int_equal(spy.pages_loaded + spy.pages_saved, 0);
    moraine_tokens_free(&tokens);
}

static void conversations_share_the_pages_of_their_system_prompt(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    for (int i = 0; i < 3; i++) {
        moraine_tokens tokens = system_prompt(800, "4821");
        const size_t shared = tokens.count;
        char message[32];
        snprintf(message, sizeof message, "The code for door is %d.", i + 5);
        assert_int_equal(take_turn(&tokens, message, "Noted.").reused_tokens, i ? shared : 0);
        moraine_tokens_free(&tokens);
    }
    while (mr_slots_evict_idle(&engine->slots))
        continue;
    assert_int_equal(spy.pages_saved, 3 + 3); /* the three full ones, and the last of each conversation */
}

static void a_prompt_gets_a_checkpoint_at_the_page_where_it_leaves_another(void **state) {
    (void)state;
    open_engine((moraine_options){0});
    for (size_t i = 0; i < 3; i++) {
        moraine_tokens tokens = system_prompt(400, "4821");
        tokens.count -= 2;
        say(&tokens, (const char *[]){" one", " two", " three"}[i]);
        for (size_t sentence = 0; sentence < 8; sentence++)
            say(&tokens, " The river is long.");
        say(&tokens, "<|im_end|>\n");
        moraine_result result = take_turn(&tokens, QUESTION, ANSWER);
        assert_int_equal(result.known_tokens, i ? MR_PAGE_TOKENS : 0);
        assert_int_equal(result.reused_tokens, i == 2 ? MR_PAGE_TOKENS : 0);
        moraine_tokens_free(&tokens);
    }
}

static bool only_one_chunk(void *user, size_t done, size_t total) {
    (void)total;
    *(size_t *)user = done;
    return done == 0;
}

static void a_cancelled_prompt_serves_only_those_that_agree_to_the_end_of_the_page(void **state) {
    (void)state;
    for (int round = 0; round < 4; round++) {
        const bool evicts = round & 1, agrees = round & 2;
        open_engine((moraine_options){.prefill = 64});
        moraine_tokens tokens = system_prompt(400, "4821");
        add_question(&tokens, QUESTION);
        size_t read = 0;
        moraine_request request = request_of(&tokens), cancelled = request;
        cancelled.untrusted = request.untrusted = true;
        cancelled.progress = only_one_chunk;
        cancelled.user = &read;
        assert_ok(moraine_generate(engine, &cancelled, NULL, &error));
        assert_in_range(read, 1, 64);
        if (evicts)
            mr_slots_evict_idle(&engine->slots);
        tokens.ids[agrees ? MR_PAGE_TOKENS : MR_PAGE_TOKENS - 1]++;
        assert_int_equal(ask(engine, request, 1).result.reused_tokens, agrees ? read : 0);
        moraine_tokens_free(&tokens);
    }
}

static void a_small_budget_holds_and_costs_only_time(void **state) {
    (void)state;
    for (uint64_t mib = 1; mib <= 16; mib *= 4) {
        open_engine((moraine_options){.cache_ram = mib * MR_MIB});
        moraine_tokens tokens = begin(300);
        ask_unrelated(3);
        assert_prefills_only_the_new(&tokens);
        tokens.count -= 40;
        ask(engine, request_of(&tokens), 1);
        assert_true(moraine_engine_stats(engine)->cache_ram <= mib * MR_MIB);
        moraine_tokens_free(&tokens);
    }
    open_engine((moraine_options){.no_cache = true});
    moraine_tokens tokens = begin(20);
    assert_int_equal(take_turn(&tokens, QUESTION, ANSWER).known_tokens + spy.checkpoints_saved, 0);
    moraine_tokens_free(&tokens);
}

/* ---- On disk ---- */

static char folder[512];

typedef struct listing {
    const char *kind;
    char paths[64][640];
    size_t count;
    uint64_t bytes;
} listing;

static moraine_status list_file(void *user, const char *name, moraine_error *error) {
    (void)error;
    listing *l = user;
    if (name[0] == '.')
        return MORAINE_OK;
    char *path = l->paths[l->count++];
    snprintf(path, sizeof l->paths[0], "%s/conversations-1/%s/%s", folder, l->kind, name);
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    assert_int_equal(status.st_mode & 0777, 0600);
    l->bytes += (uint64_t)status.st_size;
    return MORAINE_OK;
}

static listing list(const char *kind) {
    listing l = {.kind = kind};
    char path[640];
    snprintf(path, sizeof path, "%s/conversations-1/%s", folder, kind);
    struct stat status;
    assert_true(stat(path, &status) == 0 && (status.st_mode & 0777) == 0700);
    assert_ok(mr_folder_list(path, list_file, &l, &error));
    return l;
}

static void restart(void) {
    open_engine((moraine_options){.cache_directory = folder});
}

static moraine_tokens begin_on_disk(const char *name, size_t length) {
    close_engine();
    snprintf(folder, sizeof folder, "%s", scratch_path(name));
    restart();
    return begin(length);
}

static void a_conversation_survives_a_restart_and_pages_are_written_once(void **state) {
    (void)state;
    moraine_tokens tokens = begin_on_disk("restart", 800);
    restart();
    const size_t blobs = list(MR_DISK_CACHE_BLOBS).count, entries = list(MR_DISK_CACHE_ENTRIES).count;
    assert_int_equal(entries, 3); /* the system prompt, the question and the answer */
    assert_prefills_only_the_new(&tokens);
    close_engine();
    assert_in_range(list(MR_DISK_CACHE_BLOBS).count, blobs,
                    blobs + 4); /* two checkpoints, each with a last page */
    assert_int_equal(notices.count, 0);

    open_engine((moraine_options){.cache_directory = folder, .kv = MORAINE_KV_INT8});
    assert_int_equal(take_turn(&tokens, QUESTION, ANSWER).known_tokens, 0);
    moraine_tokens_free(&tokens);
}

static void a_long_conversation_is_read_between_the_passes_of_others(void **state) {
    (void)state;
    moraine_tokens tokens = begin_on_disk("parts", 5 * MR_PAGE_TOKENS + 10);
    restart();
    assert_is_restored_between_passes(&tokens);
    moraine_tokens_free(&tokens);
}

static void dropped_thinking_survives_a_restart_and_answers_as_if_cold(void **state) {
    (void)state;
    moraine_tokens tokens = begin_on_disk("thinking", 20);
    say(&tokens, "<|im_start|>user\nWhat is 17 + 25?<|im_end|>\n<|im_start|>assistant\n");
    const size_t opening = tokens.count;
    say(&tokens, "<think>\n");
    ask(engine, request_of(&tokens), 0);
    tokens.count = opening;
    say(&tokens, "17 + 25 = 42<|im_end|>\n");
    add_question(&tokens, QUESTION);
    restart();
    const answer resumed = ask(engine, request_of(&tokens), 0);
    assert_int_equal(resumed.result.reused_tokens, opening);
    assert_says(&resumed, ANSWER);
    open_engine((moraine_options){.no_cache = true});
    const answer cold = ask(engine, request_of(&tokens), 0);
    assert_memory_equal(resumed.tokens, cold.tokens, sizeof cold.tokens);
    moraine_tokens_free(&tokens);
}

static void two_engines_share_a_folder_and_a_kill_loses_only_the_answer(void **state) {
    (void)state;
    moraine_tokens tokens = begin_on_disk("shared", 300);
    mr_disk_cache_wait(engine->slots.disk);
    moraine_engine *first = engine; /* it stays open, as a killed one would have left the folder */
    engine = NULL;
    restart();
    const size_t old = tokens.count;
    assert_in_range(take_turn(&tokens, QUESTION, ANSWER).reused_tokens, old - 16, old - 3);
    moraine_engine_close(first);
    restart();
    assert_prefills_only_the_new(&tokens);
    assert_int_equal(notices.count, 0);
    moraine_tokens_free(&tokens);
}

static void die(int number) {
    (void)number;
    raise(SIGKILL);
}

enum { BYTES_BEFORE_THE_KILL = 1000 };

/* Takes a turn, and is killed in the middle of its first file, with the lock held. */
static void be_killed_while_writing(moraine_tokens *tokens) {
    setenv("CMOCKA_TEST_ABORT", "1", 1); /* or a failure would run the other tests in this process too */
    restart();
    signal(SIGXFSZ, die);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){BYTES_BEFORE_THE_KILL, BYTES_BEFORE_THE_KILL}),
                     0);
    take_turn(tokens, "What is 17 + 25?", "17 + 25 = 42");
    close_engine();
    _exit(0);
}

static void a_kill_during_a_write_loses_only_that_turn(void **state) {
    (void)state;
    moraine_tokens tokens = begin_on_disk("killed", 20);
    close_engine();
    const listing before = list(MR_DISK_CACHE_BLOBS);
    const pid_t child = fork();
    if (child == 0)
        be_killed_while_writing(&tokens);
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    assert_int_equal(list(MR_DISK_CACHE_BLOBS).bytes, before.bytes + BYTES_BEFORE_THE_KILL);

    restart();
    mr_disk_cache_wait(engine->slots.disk);
    assert_int_equal(list(MR_DISK_CACHE_BLOBS).bytes, before.bytes);
    assert_prefills_only_the_new(&tokens);
    close_engine();
    assert_int_equal(notices.count, 0);
    moraine_tokens_free(&tokens);
}

static void damage(const char *path, int way) {
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    if (way == 0) {
        FILE *file = fopen(path, "r+b");
        fseek(file, status.st_size / 2, SEEK_SET);
        int byte = fgetc(file);
        fseek(file, -1, SEEK_CUR);
        fputc(byte ^ 1, file);
        fclose(file);
    } else {
        assert_int_equal(way == 3 ? unlink(path) : truncate(path, way == 1 ? status.st_size - 1 : 0), 0);
    }
}

static void a_damaged_entry_is_dropped_with_a_notice_and_written_anew(void **state) {
    (void)state;
    for (int round = 0; round < 7; round++) {
        moraine_tokens tokens = begin_on_disk((char[]){(char)('a' + round), 0}, 20);
        close_engine();
        listing files = list(round < 4 ? MR_DISK_CACHE_BLOBS : MR_DISK_CACHE_ENTRIES);
        for (size_t i = 0; i < files.count; i++)
            damage(files.paths[i], round % 4);
        restart();
        assert_int_equal(take_turn(&tokens, QUESTION, ANSWER).reused_tokens, 0);
        assert_mentions(notices.last, "is dropped");
        restart();
        assert_prefills_only_the_new(&tokens);
        assert_int_equal(notices.count, 0);
        moraine_tokens_free(&tokens);
    }
}

static void the_cap_holds_and_what_a_kill_left_is_swept(void **state) {
    (void)state;
    moraine_tokens tokens = begin_on_disk("cap", 20);
    const mr_saved_format form = engine->backend->saved;
    const uint64_t cap = 3 * (form.checkpoint_bytes + form.page_bytes) + 4096;
    close_engine();
    const char *left[] = {"cap/conversations-1/blobs/0123456789abcdef0123456789abcdef",
                          "cap/conversations-1/entries/0123456789abcdef0123456789abcdef.a1b2c3"};
    for (size_t i = 0; i < MR_COUNT(left); i++)
        scratch_write(left[i], "half", 4);
    scratch_write("cap/notes.txt", "mine", 4);

    open_engine((moraine_options){.cache_directory = folder, .cache_disk = cap});
    ask_unrelated(3);
    mr_disk_cache_wait(engine->slots.disk);
    assert_int_equal(list(MR_DISK_CACHE_BLOBS).bytes + list(MR_DISK_CACHE_ENTRIES).bytes,
                     moraine_engine_stats(engine)->cache_disk);
    assert_in_range(moraine_engine_stats(engine)->cache_disk, cap / 2, cap);
    assert_false(mr_path_exists(scratch_path(left[0])) || mr_path_exists(scratch_path(left[1])));
    assert_true(mr_path_exists(scratch_path("cap/notes.txt")));

    open_engine((moraine_options){.cache_directory = folder, .cache_disk = 1000});
    ask_unrelated(2);
    close_engine();
    assert_true(notices.count == 1 && list(MR_DISK_CACHE_BLOBS).count == 0);
    assert_mentions(notices.last, "raise --cache-disk");
    moraine_tokens_free(&tokens);
}

static void a_system_prompt_that_is_used_from_ram_stays_on_disk(void **state) {
    (void)state;
    moraine_tokens tokens = begin_on_disk("busy", 300);
    close_engine();
    const uint64_t cap = list(MR_DISK_CACHE_BLOBS).bytes + 8192; /* for the three entries that are there */
    moraine_tokens_free(&tokens);
    for (int i = 0; i < 6; i++) {
        if (i % 5 == 0)
            open_engine((moraine_options){.cache_directory = folder, .cache_disk = cap});
        tokens = system_prompt(300, "4821");
        const size_t shared = tokens.count;
        char message[32];
        snprintf(message, sizeof message, "The code for door is %d.", i + 2);
        assert_int_equal(take_turn(&tokens, message, "Noted.").reused_tokens, shared);
        mr_disk_cache_wait(engine->slots.disk);
        moraine_tokens_free(&tokens);
    }
}

static void a_folder_that_cannot_be_made_is_refused(void **state) {
    (void)state;
    moraine_options options = {
        .size = sizeof options, .devices = "cpu", .cache_directory = scratch_write("file", "", 0)};
    moraine_engine *refused;
    moraine_error error;
    assert_int_equal(moraine_engine_open(model, &options, &refused, &error), MORAINE_ERROR_IO);
    assert_mentions(error.message, options.cache_directory);
}

/* The files hold 300 tokens, 1000 to 1299, of a made-up back end whose blobs are short texts. */
static void files_of_version_1_still_open(void **state) {
    (void)state;
    mr_disk_index index = {.folder = MR_SOURCE_DIR "/tests/prefix_cache/conversations-1",
                           .form = {.checkpoint_bytes = 11, .page_bytes = 7, .layout = 9},
                           .weights.text = {0x1111222233334444, 0x5555666677778888}};
    assert_ok(mr_disk_index_refresh(&index, &error));
    moraine_token tokens[400];
    for (size_t i = 0; i < MR_COUNT(tokens); i++)
        tokens[i] = 1000 + (moraine_token)i;
    assert_non_null(index.entries);
    assert_int_equal(mr_disk_index_common_prefix(&index, index.entries, tokens, MR_COUNT(tokens)), 300);
    assert_int_equal(index.entries->file->purpose, MR_FOR_SHARING);
    static const char *const blobs[] = {"checkpoint\n", "page 0\n", "page 1\n"};
    for (uint32_t i = 0; i < MR_COUNT(blobs); i++) {
        char text[16] = "";
        assert_true(mr_disk_index_read_blob(&index, index.entries, i, text));
        assert_string_equal(text, blobs[i]);
    }
    mr_disk_index_clear(&index);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_follow_up_finds_its_state_in_place),
        cmocka_unit_test(a_conversation_comes_back_after_longer_ones),
        cmocka_unit_test(a_long_conversation_comes_back_between_the_passes_of_others),
        cmocka_unit_test(no_copy_precedes_a_first_token),
        cmocka_unit_test(a_long_conversation_is_evicted_between_the_passes_of_others),
        cmocka_unit_test(dropping_the_thinking_or_asking_again_loses_nothing),
        cmocka_unit_test(conversations_share_the_pages_of_their_system_prompt),
        cmocka_unit_test(a_prompt_gets_a_checkpoint_at_the_page_where_it_leaves_another),
        cmocka_unit_test(a_cancelled_prompt_serves_only_those_that_agree_to_the_end_of_the_page),
        cmocka_unit_test(a_small_budget_holds_and_costs_only_time),
        cmocka_unit_test(a_conversation_survives_a_restart_and_pages_are_written_once),
        cmocka_unit_test(a_long_conversation_is_read_between_the_passes_of_others),
        cmocka_unit_test(dropped_thinking_survives_a_restart_and_answers_as_if_cold),
        cmocka_unit_test(two_engines_share_a_folder_and_a_kill_loses_only_the_answer),
        cmocka_unit_test(a_kill_during_a_write_loses_only_that_turn),
        cmocka_unit_test(a_damaged_entry_is_dropped_with_a_notice_and_written_anew),
        cmocka_unit_test(the_cap_holds_and_what_a_kill_left_is_swept),
        cmocka_unit_test(a_system_prompt_that_is_used_from_ram_stays_on_disk),
        cmocka_unit_test(a_folder_that_cannot_be_made_is_refused),
        cmocka_unit_test(files_of_version_1_still_open),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
