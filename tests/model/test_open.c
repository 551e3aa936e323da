/* Opening models: the built-in one, the real releases' headers, and damaged ones. */
#include "base/hash.h"
#include "format/gguf.h"
#include "model/model.h"
#include "support/contains.h"
#include "support/scratch.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define PICO MR_SOURCE_DIR "/models/pico"
#define RELEASES MR_SOURCE_DIR "/models/tables/releases"

static void the_built_in_model_is_pico(void **state) {
    (void)state;
    static const mr_dims expected = {.layers = 4,
                                     .hidden_size = 256,
                                     .vocabulary = 1280,
                                     .context = 262144,
                                     .hc_rank = 32,
                                     .heads = 4,
                                     .kv_heads = 2,
                                     .index_heads = 4,
                                     .index_blocks = 64,
                                     .key_heads = 2,
                                     .value_heads = 6,
                                     .experts = 16,
                                     .experts_used = 4,
                                     .expert_width = 64,
                                     .shared_width = 64,
                                     .ngram_heads = 4,
                                     .ngram_width = 64,
                                     .ngram_layer = 1,
                                     .attention_layers = 1,
                                     .delta_layers = 3,
                                     .epsilon = 1e-6F,
                                     .rope_base = 1e7F,
                                     .hc_count = MR_HC_STREAMS};
    mr_model *built_in, *files;
    assert_ok(mr_model_open(NULL, &built_in, &error));
    assert_ok(mr_model_open(PICO, &files, &error));
    assert_memory_equal(&built_in->weights.dims, &expected, sizeof expected);
    assert_int_equal(built_in->weights.embedding.file->descriptor, -1);
    assert_int_equal(built_in->fingerprint, files->fingerprint);
    assert_int_equal(built_in->file_bytes, files->file_bytes);
    assert_false(mr_gguf_has(built_in->gguf, "tokenizer.chat_template"));
    mr_model_close(files);
    mr_model_close(built_in);
}

/* ---- Real headers ---- */

/* Returns the folder. */
static const char *write_sparse(const char *release) {
    char table[1024];
    snprintf(table, sizeof table, RELEASES "/%s.json", release);
    const char *folder = scratch_path(release);
    assert_true(run_tool("sparse_model.py", table, folder));
    return folder;
}

static uint64_t expert_bytes(const mr_weights *weights) {
    uint64_t bytes = 0;
    for (uint32_t layer = 0; layer < weights->dims.layers; layer++)
        for (int part = 0; part < MR_PARTS; part++)
            bytes += weights->dims.experts * weights->layers[layer].moe.stride[part];
    return bytes;
}

static void every_release_opens(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint64_t expert_bytes; /* as published */
    } releases[] = {{"gsq-rco-q2_0", 33973862400},
                    {"gsq-rco-iq3_s", 50292326400},
                    {"gsq-rco-coder-iq1_m", 25146163200},
                    {"unsloth-ud-iq4_xs", 59519795200},
                    {"unsloth-ud-q4_k_xl", 77017907200}};
    for (size_t i = 0; i < MR_COUNT(releases); i++) {
        const char *folder = write_sparse(releases[i].name);
        mr_model *model;
        assert_ok(mr_model_open(folder, &model, &error));
        const mr_weights *weights = &model->weights;
        assert_int_equal(expert_bytes(weights), releases[i].expert_bytes);
        assert_int_equal(mr_matrix_bytes(&weights->ngram.table), 28800138240);
        assert_int_equal(weights->dims.attention_layers, 12);
        assert_true(weights->layers[47].attention.sparse && weights->layers[47].kind_index == 11);
        assert_true(!weights->layers[46].attends && weights->layers[46].kind_index == 35);
        assert_int_equal(model->hash.multipliers[0], 23703573157769);
        assert_int_equal(model->hash.end_token, 248044);
        assert_int_equal(model->hash.image_token, 248056);
        mr_model_close(model);
    }
}

static void the_published_mtp_layer_fits(void **state) {
    (void)state;
    char path[1024];
    mr_model *model;
    assert_ok(mr_model_open(write_sparse("gsq-rco-q2_0"), &model, &error));
    snprintf(path, sizeof path, "%s/mtp-Qwen3.8-Flash-Next-shared-Q4_K_M.gguf",
             write_sparse("unsloth-mtp-shared-q4_k_m"));
    assert_ok(mr_model_add_mtp(model, path, &error));
    const mr_layer *layer = &model->weights.layers[48];
    assert_true(layer->attends && layer->kind_index == 12);
    assert_true(layer->moe.routed[MR_GATE].type == MR_Q4_K && layer->moe.routed[MR_DOWN].type == MR_Q8_0);
    assert_int_equal(model->weights.mtp.eh_proj.cols, 5120);
    mr_model_close(model);
}

/* ---- Damage ---- */

typedef struct victim {
    const char *path;
    int descriptor;
    mr_file original;
    size_t keys_end, tensors_start, data_start; /* the vocabulary lies between the first two */
} victim;

static size_t offset_of(const mr_file *file, const char *text) {
    const uint8_t *found = memmem(file->data, file->size, text, strlen(text));
    assert_non_null(found);
    return (size_t)(found - file->data);
}

/* A copy of pico whose first shard may be changed. */
static victim copy_pico(void) {
    mr_model *model;
    assert_ok(mr_model_open(NULL, &model, &error));
    const mr_file *first = model->weights.output.file, *second = model->weights.ngram.table.file;
    scratch_write("copy-00002-of-00002.gguf", second->data, second->size);
    victim v = {.path = scratch_write("copy-00001-of-00002.gguf", first->data, first->size),
                .keys_end = offset_of(first, "tokenizer.ggml.tokens") + 64,
                .tensors_start = offset_of(first, "tokenizer.ggml.eos_token_id"),
                .data_start = (size_t)(model->weights.output.data - first->data)};
    mr_model_close(model);
    assert_true(v.keys_end < v.tensors_start && v.tensors_start < v.data_start);
    assert_ok(mr_file_open(&v.original, PICO "/pico-IQ3_S-00001-of-00002.gguf", &error));
    v.descriptor = open(v.path, O_WRONLY | O_CLOEXEC);
    assert_true(v.descriptor >= 0);
    return v;
}

static void release(victim *v) {
    close(v->descriptor);
    mr_file_close(&v->original);
}

/* Whatever opens has all its tensors inside their files; whatever does not is named. */
static bool opens(const victim *v) {
    mr_model *model;
    moraine_error error;
    if (mr_model_open(v->path, &model, &error) != MORAINE_OK) {
        assert_null(model);
        assert_true(error.status == MORAINE_ERROR_FORMAT || error.status == MORAINE_ERROR_UNSUPPORTED);
        assert_contains(error.message, "-of-00002.gguf");
        return false;
    }
    size_t count;
    const mr_tensor *tensors = mr_gguf_tensors(model->gguf, &count);
    for (const mr_tensor *t = tensors; t < tensors + count; t++)
        assert_true(t->data >= t->file->data && t->data + t->bytes <= t->file->data + t->file->size);
    mr_model_close(model);
    return true;
}

static void changed_headers_open_or_are_refused(void **state) {
    (void)state;
    enum { TRIALS = 6000 };
    victim v = copy_pico();
    uint32_t opened = 0;
    for (uint64_t trial = 0; trial < TRIALS; trial++) {
        uint64_t place = mr_random_at(1, trial), noise = mr_random_at(2, trial);
        size_t at =
            trial % 2 ? place % v.keys_end : v.tensors_start + place % (v.data_start - v.tensors_start);
        const uint64_t patches[] = {v.original.data[at] ^ 1U << noise % 8, noise, 0, UINT64_MAX};
        size_t kind = trial / 2 % MR_COUNT(patches), size = kind == 0 ? 1 : 1 + (noise >> 8) % 8;
        assert_int_equal(pwrite(v.descriptor, &patches[kind], size, (off_t)at), size);
        opened += opens(&v);
        assert_int_equal(pwrite(v.descriptor, v.original.data + at, size, (off_t)at), size);
    }
    assert_in_range(opened, 1, TRIALS / 2);
    release(&v);
}

static void truncated_files_are_refused(void **state) {
    (void)state;
    victim v = copy_pico();
    assert_true(opens(&v));
    for (size_t size = v.original.size; size > 0;) {
        size -= size > 2 * v.data_start ? MR_MIN(size - v.data_start, 99991) : size > v.keys_end ? 23 : 1;
        assert_int_equal(ftruncate(v.descriptor, (off_t)size), 0);
        assert_false(opens(&v));
    }
    release(&v);
}

/* A sanitiser cannot see past the end of a mapping, but can past the end of an allocation. */
static void no_byte_is_read_beyond_a_short_header(void **state) {
    (void)state;
    victim v = copy_pico();
    for (size_t size = 1; size < v.data_start; size += size < v.keys_end ? 1 : 29) {
        uint8_t *bytes = allocate(size, 1);
        memcpy(bytes, v.original.data, size);
        mr_gguf_image image = {"short", bytes, size};
        mr_gguf *gguf;
        assert_int_equal(mr_gguf_open_memory(&image, 1, &gguf, NULL), MORAINE_ERROR_FORMAT);
        free(bytes);
    }
    release(&v);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_built_in_model_is_pico),
        cmocka_unit_test(every_release_opens),
        cmocka_unit_test(the_published_mtp_layer_fits),
        cmocka_unit_test(changed_headers_open_or_are_refused),
        cmocka_unit_test(truncated_files_are_refused),
        cmocka_unit_test(no_byte_is_read_beyond_a_short_header),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
