/* The prefix cache's files. Each gets the name that its bytes call for, so no checksum stops it. */
#include "base/os_shared.h"
#include "engine/engine.h"
#include "fuzz.h"
#include "prefix_cache/disk_cache.h"
#include "prefix_cache/disk_write.h"
#include "prefix_cache/identity.h"
#include "support/scratch.h"

#include <stdio.h>

#define FOLDER "cache/conversations-1"

enum { MOST_TOKENS = 3 * MR_PAGE_TOKENS, CHECKPOINT_BYTES = 11, PAGE_BYTES = 7 };

static const mr_identity made_up = {{1, 2}, 3, CHECKPOINT_BYTES, PAGE_BYTES};

static moraine_status discard(void *folder, const char *name, moraine_error *error) {
    (void)error;
    mr_file_discard(mr_path_of("%s/%s", (const char *)folder, name).text);
    return MORAINE_OK;
}

static mr_disk_index empty_index(mr_identity identity) {
    static mr_path folder;
    folder = mr_path_of("%s", scratch_path(FOLDER));
    const mr_disk_index index = {
        .folder = folder.text,
        .form = {identity.checkpoint_bytes, identity.page_bytes, (uint32_t)identity.layout},
        .weights = {identity.weights, identity.weights},
        .provisional = {identity.weights, identity.weights}};
    for (int blobs = 0; blobs < 2; blobs++) {
        mr_disk_path path =
            mr_disk_index_locate(&index, blobs ? MR_DISK_CACHE_BLOBS : MR_DISK_CACHE_ENTRIES, NULL);
        require_ok(mr_folder_create_private(path.text, &error));
        require_ok(mr_folder_list(path.text, discard, path.text, &error));
    }
    return index;
}

static mr_digest shelve(const char *kind, const void *bytes, size_t size) {
    const mr_digest name = mr_digest_of(bytes, size);
    write_file(mr_disk_index_locate(&(mr_disk_index){.folder = FOLDER}, kind, &name).text,
               (mr_text){bytes, size});
    return name;
}

static uint32_t take_count(mr_text *input) {
    const uint32_t low = take_byte(input);
    return 1 + (low + 256 * take_byte(input)) % MOST_TOKENS;
}

/* All ones, but for a two at `fork`. */
static void fill(moraine_token *tokens, uint32_t count, uint32_t fork) {
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = 1 + (i == fork);
}

static mr_entry_file *new_entry(mr_identity identity, uint32_t count, uint32_t fork, uint32_t purpose) {
    mr_entry_file *file = calloc(1, mr_entry_bytes(count));
    *file = (mr_entry_file){
        .version = MR_DISK_CACHE_VERSION, .identity = identity, .count = count, .purpose = purpose};
    memcpy(file->magic, MR_DISK_CACHE_MAGIC, sizeof file->magic);
    fill((moraine_token *)mr_entry_tokens(file), count, fork);
    return file;
}

/* ---- The disk index, with a made-up back end ---- */

static void read_entries(mr_disk_index *index, const moraine_token *tokens, uint32_t count) {
    require_ok(mr_disk_index_refresh(index, &error));
    for (mr_disk_entry *entry = index->entries; entry; entry = entry->next) {
        const uint32_t shared = mr_disk_index_common_prefix(index, entry, tokens, count);
        require(shared <= count && (!shared || shared <= entry->file->count));
        for (uint32_t i = 0; shared && entry->file && i < mr_entry_blobs(entry->file->count); i++) {
            void *blob = malloc(i ? PAGE_BYTES : CHECKPOINT_BYTES);
            require(mr_disk_index_read_blob(index, entry, i, blob) == (entry->file != NULL));
            free(blob);
        }
    }
}

/* Whatever lies there, a conversation can be added within the cap, and is then found. */
static void add_conversation(mr_disk_index *index, moraine_token *tokens, uint32_t count, uint64_t cap) {
    char bytes[CHECKPOINT_BYTES] = {1};
    mr_kv_page page = {.bytes = bytes};
    mr_snapshot *snapshot = malloc(sizeof *snapshot + mr_pages_of(count) * sizeof(mr_kv_page *));
    *snapshot = (mr_snapshot){.count = count, .checkpoint = bytes, .tokens = tokens};
    for (uint32_t i = 0; i < mr_pages_of(count); i++)
        snapshot->pages[i] = &page;
    uint64_t taken = 0;
    require_ok(mr_disk_index_refresh(index, &error));
    bool known = false; /* then it is only touched */
    for (const mr_disk_entry *entry = index->entries; entry; entry = entry->next)
        known |=
            mr_disk_index_common_prefix(index, entry, tokens, count) == count && entry->file->count == count;
    require_ok(mr_disk_index_write(index, snapshot, MR_FOR_NEXT_TURN, cap, &taken, &error));
    free(snapshot);
    require_ok(mr_disk_index_refresh(index, &error));
    uint64_t listed = 0;
    for (const mr_disk_entry *entry = index->entries; entry; entry = entry->next) {
        listed += mr_entry_bytes(entry->file->count);
        known |= mr_disk_index_common_prefix(index, entry, tokens, count) == count;
    }
    require(known && listed <= taken && taken <= cap);
}

static void use(mr_disk_index *index, mr_text *input) {
    moraine_token tokens[MOST_TOKENS];
    const uint32_t count = take_count(input), order = take_byte(input);
    const uint64_t cap = mr_entry_bytes(count) + 40 + 64 * (uint64_t)take_byte(input);
    fill(tokens, count, MOST_TOKENS);
    if (order % 2)
        read_entries(index, tokens, count);
    add_conversation(index, tokens, count, cap);
    read_entries(index, tokens, count);
    mr_disk_index_clear(index);
}

/* Four bytes for `use`, and an entry's file. */
static void any_entry(mr_text input) {
    mr_disk_index index = empty_index(made_up);
    const mr_text file = mr_text_skip(input, MR_MIN(input.length, 4));
    shelve(MR_DISK_CACHE_ENTRIES, file.data, file.length);
    use(&index, &input);
}

/* Four bytes for `use`; then for each entry its count, its fork, its purpose and a byte for each blob. */
static void many_entries(mr_text input) {
    mr_disk_index index = empty_index(made_up);
    mr_text rest = mr_text_skip(input, MR_MIN(input.length, 4));
    for (int i = 0; i < 16 && rest.length; i++) {
        const uint32_t count = take_count(&rest), fork = take_count(&rest) - 1, purpose = take_byte(&rest);
        mr_entry_file *file = new_entry(made_up, count, fork, purpose % 4);
        file->identity.weights.high += purpose / 128;
        for (uint32_t blob = 0; blob < mr_entry_blobs(count); blob++) {
            const uint8_t bytes[CHECKPOINT_BYTES] = {take_byte(&rest)};
            file->blobs[blob] = bytes[0] >= 128
                                    ? (mr_digest){0, bytes[0] - 128U} /* it is missing */
                                    : shelve(MR_DISK_CACHE_BLOBS, bytes,
                                             !blob == (bytes[0] < 120) ? CHECKPOINT_BYTES : PAGE_BYTES);
        }
        shelve(MR_DISK_CACHE_ENTRIES, file, mr_entry_bytes(count));
        free(file);
    }
    use(&index, &input);
}

/* ---- An engine that restores any numbers ---- */

static mr_digest shelve_pattern(mr_text pattern, size_t size) {
    char *bytes = calloc(size, 1);
    size_t done = MR_MIN(pattern.length, size);
    memcpy(bytes, pattern.data, done);
    for (; done && done < size; done *= 2)
        memcpy(bytes + done, bytes, MR_MIN(done, size - done));
    const mr_digest name = shelve(MR_DISK_CACHE_BLOBS, bytes, size);
    free(bytes);
    return name;
}

static bool on_token(void *user, moraine_token token) {
    (void)user;
    require((uint32_t)token < moraine_model_describe(pico())->vocabulary);
    return true;
}

/* A count and a byte of options; then what the checkpoint repeats, a bar, and what the pages repeat. */
static void any_state(mr_text input) {
    const uint32_t count = take_count(&input), bits = take_byte(&input);
    const mr_path directory = mr_path_of("%s", scratch_path("cache"));
    const moraine_options options = {.size = sizeof options,
                                     .devices = "cpu",
                                     .threads = 1,
                                     .kv = bits % 2,
                                     .batch = 1,
                                     .prefill = 16,
                                     .max_context = MOST_TOKENS + 16,
                                     .cache_directory = directory.text};
    moraine_engine *engine;
    empty_index(made_up);
    require_ok(moraine_engine_open(pico(), &options, &engine, &error));
    mr_disk_cache_wait(engine->slots.disk);
    const mr_saved_format form = engine->backend->saved;
    mr_weights_id id;
    atomic_bool cancelled = false;
    require(mr_identity_by_content(&engine->files, 0, directory.text, UINT64_MAX, &cancelled, &id));
    const mr_identity identity = {id.text, form.layout, form.checkpoint_bytes, form.page_bytes};
    mr_entry_file *file = new_entry(identity, count, 0, MR_FOR_NEXT_TURN);
    file->blobs[0] = shelve_pattern(take_until(&input, '|'), form.checkpoint_bytes);
    for (uint32_t i = 1; i < mr_entry_blobs(count); i++)
        file->blobs[i] = i == 1 ? shelve_pattern(input, form.page_bytes) : file->blobs[1];
    shelve(MR_DISK_CACHE_ENTRIES, file, mr_entry_bytes(count));
    free(file);

    moraine_token tokens[MOST_TOKENS + 9];
    fill(tokens, MR_COUNT(tokens), 0);
    moraine_sampling sampling = MORAINE_SAMPLING_INIT;
    sampling.temperature = bits & 2 ? 1 : 0;
    sampling.top_k = bits & 4 ? 20 : 0;
    sampling.top_p = bits & 8 ? 0.9f : 1;
    const moraine_request request = {.size = sizeof request,
                                     .prompt = tokens,
                                     .prompt_count = count + (bits & 16 ? 9 : 1),
                                     .sampling = &sampling,
                                     .max_new = 3,
                                     .on_token = on_token};
    const moraine_result *result;
    moraine_error error = {0};
    if (accepted(moraine_generate(engine, &request, &result, &error), &error))
        require(result->reused_tokens == count);
    moraine_engine_close(engine);
}

static void generate(fuzz_seeds *seeds) {
    mr_entry_file *file = new_entry(made_up, 3, 9, MR_FOR_SHARING);
    mr_buffer seed = {0};
    put_number(&seed, 0x10010008, 4);
    mr_buffer_append(&seed, (mr_text){(const char *)file, mr_entry_bytes(3)});
    seeds_add(seeds, '0', mr_buffer_text(&seed));
    mr_buffer_free(&seed);
    free(file);
}

const fuzz_target cache_target = {"cache", {any_entry, many_entries, any_state}, generate, 60};
