/* Adding an MTP layer: the forms that are published, refusals, and finding one beside the model. */
#include "model/inputs.h"
#include "support/contains.h"
#include "support/scratch.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PICO MR_SOURCE_DIR "/models/pico"

enum { PATH = 1024 };

static int write_forms(void **state) {
    return scratch_create(state) || !run_tool("mtp_forms.py", "b", scratch_path("forms"));
}

/* Valid until the next call. */
static const char *form(const char *name) {
    static char path[PATH];
    snprintf(path, sizeof path, "%s/%s.gguf", scratch_path("forms"), name);
    return path;
}

static mr_model *open_model(const char *path) {
    mr_model *model;
    assert_ok(mr_model_open(path, &model, &error));
    return model;
}

static void assert_same_matrix(const mr_matrix *a, const mr_matrix *b) {
    assert_true(a->rows > 0 && a->rows == b->rows && a->cols == b->cols && a->type == b->type);
    assert_memory_equal(a->data, b->data, mr_matrix_bytes(a));
}

static void assert_same_mtp(const mr_weights *a, const mr_weights *b) {
    const mr_layer *layer = &a->layers[a->dims.layers];
    assert_memory_equal(&a->dims, &b->dims, sizeof a->dims);
    assert_int_equal(a->dims.mtp_layers, 1);
    assert_true(layer->attends && !layer->attention.sparse && layer->kind_index == a->dims.attention_layers);
    const mr_layer *other = &b->layers[b->dims.layers];
    assert_same_matrix(&layer->attention.k, &other->attention.k);
    assert_same_matrix(&layer->attention_hc.down, &other->attention_hc.down);
    assert_same_matrix(&layer->attention_hc.inject, &other->attention_hc.inject);
    assert_same_matrix(&layer->moe_hc.down, &other->moe_hc.down);
    assert_same_matrix(&layer->moe_hc.inject, &other->moe_hc.inject);
    assert_same_matrix(&a->mtp.eh_proj, &b->mtp.eh_proj);
    assert_same_matrix(&a->mtp.output_hc.down, &b->mtp.output_hc.down);
    assert_same_matrix(&a->mtp.output_hc.up, &b->mtp.output_hc.up);
    assert_memory_equal(a->mtp.output_hc.norm, b->mtp.output_hc.norm,
                        sizeof(float[MR_HC_STREAMS]) * a->dims.hidden_size);
    assert_same_matrix(&a->output, &b->output);
}

static void every_form_gives_the_same_layer(void **state) {
    (void)state;
    static const char *const names[] = {"self-contained",  "short-ratios", "sparse",
                                        "no-indexer",      "old-hc",       "old-norm",
                                        "old-hc-and-norm", "joined",       "model-with-layer"};
    mr_model *expected = open_model(form("model")), *model = open_model(form("model"));
    assert_ok(mr_model_add_mtp(expected, form("shared"), &error));
    uint64_t fingerprint = model->fingerprint;
    for (size_t i = 0; i < MR_COUNT(names); i++) {
        assert_ok(mr_model_add_mtp(model, form(names[i]), &error));
        assert_string_equal(model->mtp_path, form(names[i]));
        assert_same_mtp(&model->weights, &expected->weights);
    }
    assert_int_equal(model->fingerprint, fingerprint);
    assert_int_not_equal(model->mtp_fingerprint, expected->mtp_fingerprint);
    mr_model_close(model);

    model = open_model(form("model-with-layer"));
    assert_int_equal(model->weights.dims.mtp_layers, 0);
    assert_ok(mr_model_add_mtp(model, NULL, &error));
    assert_string_equal(model->mtp_path, form("model-with-layer"));
    assert_same_mtp(&model->weights, &expected->weights);
    mr_model_close(model);
    mr_model_close(expected);
}

static void assert_refused(mr_model *model, const char *path, const char *cause) {
    mr_model before = *model;
    moraine_error error;
    assert_int_not_equal(mr_model_add_mtp(model, path, &error), MORAINE_OK);
    assert_contains(error.message, cause);
    if (path)
        assert_contains(error.message, path);
    assert_memory_equal(&model->weights.dims, &before.weights.dims, sizeof(mr_dims));
    assert_ptr_equal(model->weights.mtp.eh_proj.data, before.weights.mtp.eh_proj.data);
    assert_ptr_equal(model->mtp_path, before.mtp_path);
}

static void other_files_are_refused_and_change_nothing(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"strata", "Strata's private format"},
        {"qwen35", "\"qwen35moe\""},
        {"fewer-experts", "another model: its qwen4exp.expert_count is 12, not 13"},
        {"other-vocabulary", "another model: it has 7 tokens, not 301"},
        {"short-head", "cut-down head (7 of 301"},
        {"mapped-head", "cut-down head (tensor d2t)"},
        {"no-hc", "blk.5.nextn.hc_head_norm.weight is missing"},
        {"model-without-its-hc", "blk.5.nextn.hc_head_norm.weight is missing"},
        {"bias", "blk.5.attn_q.bias has no place"},
        {"other-base", "rope.freq_base is 1e+06, not 1e+07"},
        {"other-tokens", "tokenizer.ggml.tokens has 2 tokens, not 301"},
        {"other-gating", "expert_gating_func is 2"},
        {"second-layer", "blk.6.attn_q.weight has no place"},
        {"stray", "output.bias has no place"},
        {"model", "holds no MTP layer"},
        {"absent", "No such file"},
    };
    mr_model *model = open_model(form("model"));
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < MR_COUNT(cases); i++)
            assert_refused(model, form(cases[i][0]), cases[i][1]);
        assert_refused(model, PICO "/mtp-pico-shared-Q4_K_M.gguf", "block_count is 5, not 6");
        assert_refused(model, PICO "/mmproj-pico-BF16.gguf", "\"clip\"");
        assert_refused(model, PICO, "is a folder");
        assert_ok(mr_model_add_mtp(model, form("shared"), &error));
    }
    mr_model_close(model);
}

static void place(const char *name, const char *path) {
    const char *target = form(name);
    assert_int_equal(symlink(target, scratch_path(path)), 0);
}

/* `ending` is NULL if none should be found. */
static void assert_found(const char *path, const char *ending) {
    mr_model *model = open_model(path);
    assert_ok(mr_model_add_mtp(model, NULL, &error));
    assert_int_equal(model->weights.dims.mtp_layers, ending != NULL);
    if (ending)
        assert_contains(model->mtp_path, ending);
    else
        assert_null(model->mtp_path);
    mr_model_close(model);
}

static void the_nearest_and_smallest_is_found(void **state) {
    (void)state;
    static const char *const folders[] = {"release", "release/MTP", "release/Q4", "release/Q4/MTP"};
    for (size_t i = 0; i < MR_COUNT(folders); i++)
        assert_int_equal(mkdir(scratch_path(folders[i]), 0700), 0);
    char folder[PATH], start[PATH];
    snprintf(folder, sizeof folder, "%s", scratch_path("release/Q4"));
    place("model", "release/Q4/model.gguf");
    place("shared", "release/Q4/mtp-unfinished.gguf.part");
    place("qwen35", "release/Q4/mtp-qwen35.gguf");
    place("fewer-experts", "release/Q4/mtp-smaller.gguf");
    assert_found(folder, NULL);

    place("strata", "release/Q4/mtp-strata.gguf");
    mr_model *model = open_model(folder);
    assert_refused(model, NULL, "mtp-strata.gguf is an MTP layer in Strata's");
    mr_model_close(model);

    place("no-indexer", "release/MTP/mtp-above.gguf");
    assert_found(folder, "Q4/../MTP/mtp-above.gguf");
    place("shared", "release/Q4/MTP/mtp-below.gguf");
    assert_found(folder, "Q4/MTP/mtp-below.gguf");
    place("self-contained", "release/Q4/mtp-a.gguf");
    assert_found(folder, "Q4/mtp-a.gguf");
    place("shared", "release/Q4/mtp-c.gguf");
    place("shared", "release/Q4/mtp-b.gguf");
    assert_found(folder, "Q4/mtp-b.gguf");

    assert_non_null(getcwd(start, sizeof start));
    assert_int_equal(chdir(folder), 0);
    assert_found("model.gguf", "./mtp-b.gguf");
    assert_int_equal(chdir(start), 0);
}

static void the_built_in_model_has_its_layer(void **state) {
    (void)state;
    mr_model *built_in = open_model(NULL), *files = open_model(PICO);
    assert_ok(mr_model_add_mtp(built_in, NULL, &error));
    assert_ok(mr_model_add_mtp(files, NULL, &error));
    assert_string_equal(built_in->mtp_path, "built-in mtp-pico-shared-Q4_K_M.gguf");
    assert_same_mtp(&built_in->weights, &files->weights);
    assert_int_equal(built_in->mtp_fingerprint, files->mtp_fingerprint);
    mr_model_close(files);
    mr_model_close(built_in);
}

static void impossible_spans_are_refused(void **state) {
    (void)state;
    const moraine_token tokens[16] = {0};
    mr_model *model = open_model(NULL);
    mr_inputs *inputs;
    mr_batch batch = {0};
    assert_ok(mr_inputs_new(model, MR_COUNT(tokens), &inputs, &error));
    const mr_span good = {.tokens = tokens, .position = 1, .rows = 1};
    assert_int_equal(mr_inputs_build_draft(inputs, &good, 1, &batch, NULL), MORAINE_ERROR_ARGUMENT);
    assert_ok(mr_model_add_mtp(model, NULL, &error));
    assert_ok(mr_inputs_build_draft(inputs, &good, 1, &batch, &error));
    assert_true(batch.draft && !batch.ngram_rows);
    assert_ok(mr_inputs_build(inputs, &good, 1, &batch, &error));
    assert_true(!batch.draft && batch.ngram_rows);

    const mr_span drafts[] = {{.tokens = tokens, .rows = 1}, {.tokens = tokens, .position = 1, .rows = 2}};
    const mr_span passes[] = {{.tokens = tokens, .rows = 3, .speculative = 3},
                              {.tokens = tokens, .rows = 12, .speculative = MR_DECODE_ROWS}};
    for (size_t i = 0; i < 2; i++) {
        assert_int_equal(mr_inputs_build_draft(inputs, &drafts[i], 1, &batch, NULL), MORAINE_ERROR_ARGUMENT);
        assert_int_equal(mr_inputs_build(inputs, &passes[i], 1, &batch, NULL), MORAINE_ERROR_ARGUMENT);
    }
    mr_inputs_free(inputs);
    mr_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_gives_the_same_layer),
        cmocka_unit_test(other_files_are_refused_and_change_nothing),
        cmocka_unit_test(the_nearest_and_smallest_is_found),
        cmocka_unit_test(the_built_in_model_has_its_layer),
        cmocka_unit_test(impossible_spans_are_refused),
    };
    return cmocka_run_group_tests(tests, write_forms, scratch_remove);
}
