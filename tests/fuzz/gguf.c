/* GGUF files: any bytes, and whole models as far as their plan and first tokens. */
#include "format/quant.h"
#include "recipe.h"
#include "support/scratch.h"
#include "writer.h"

#include <math.h>

/* ---- Any bytes ---- */

static bool lies_in(const void *start, uint64_t size, const mr_file *file) {
    const uint64_t offset = (uintptr_t)start - (uintptr_t)file->data;
    return offset <= file->size && size <= file->size - offset;
}

static void read_key(const mr_gguf *gguf, const char *name) {
    const mr_file *file = &gguf->shards[0].file;
    moraine_error error = {0};
    int64_t whole;
    float real;
    mr_text text;
    mr_gguf_integers integers;
    mr_gguf_texts texts;
    if (accepted(mr_gguf_get_integer(gguf, name, -5, 1000, &whole, &error), &error))
        require(whole >= -5 && whole <= 1000);
    if (accepted(mr_gguf_get_float(gguf, name, &real, &error), &error))
        require(isfinite(real));
    if (accepted(mr_gguf_get_text(gguf, name, &text, &error), &error))
        require(lies_in(text.data, text.length, file));
    if (accepted(mr_gguf_get_integers(gguf, name, &integers, &error), &error) && integers.count)
        mr_gguf_integer_at(&integers, integers.count - 1);
    if (!accepted(mr_gguf_get_texts(gguf, name, &texts, &error), &error))
        return;
    size_t left = texts.text_bytes;
    for (uint32_t i = 0, count = texts.count; i < count; i++, left -= text.length) {
        text = mr_gguf_next_text(&texts);
        require(lies_in(text.data, text.length, file));
    }
    require(!left);
}

static void read_all(const mr_gguf *gguf) {
    for (uint32_t i = 0; i < gguf->shards[0].key_count; i++) {
        char *name = string_of(gguf->shards[0].keys[i].name);
        read_key(gguf, name);
        free(name);
    }
    size_t count;
    const mr_tensor *tensors = mr_gguf_tensors(gguf, &count);
    for (size_t i = 0; i < count; i++) {
        const mr_tensor *t = &tensors[i];
        require(mr_gguf_tensor(gguf, t->name) == t && lies_in(t->data, t->bytes, t->file));
        const double values =
            (double)t->dims[0] * (double)t->dims[1] * (double)t->dims[2] * (double)t->dims[3];
        require(values <= 8. * (double)t->bytes && t->bytes == mr_type_bytes(t->type, (size_t)values));
        float *decoded = malloc(t->dims[0] * sizeof *decoded);
        mr_dequantize(t->type, t->data, t->dims[0], decoded);
        free(decoded);
    }
    require_ok(mr_gguf_fingerprint(gguf, &(uint64_t){0}, &error));
}

static void any_bytes(mr_text input) {
    const mr_gguf_image image = {"the input", exact_copy(input), input.length};
    mr_gguf *gguf;
    moraine_error error = {0};
    if (accepted(mr_gguf_open_memory(&image, 1, &gguf, &error), &error))
        read_all(gguf);
    mr_gguf_close(gguf);
    free((void *)image.data);
}

/* ---- Models. Variables in lower case are the options, and the PC in MiB. ---- */

static moraine_options options_of(const uint64_t *v) {
    return (moraine_options){.size = sizeof(moraine_options),
                             .devices = v['g'] ? "auto" : "cpu",
                             .threads = 1,
                             .max_context = (uint32_t)v['c'],
                             .prefill = (uint32_t)v['p'],
                             .batch = (uint32_t)v['b'],
                             .spec = (uint32_t)v['s'],
                             .kv = v['k'] % 2,
                             .kv_resident = (uint32_t)v['w'],
                             .limit_experts = v['e'],
                             .expert_cache = (uint32_t)v['e'] - 1,
                             .ram = v['l'] * MR_MIB,
                             .mode = v['m'] % 3
                                         ? (v['m'] % 3 == 1 ? MORAINE_MODE_RESIDENT : MORAINE_MODE_MAPPED)
                                         : MORAINE_MODE_AUTO};
}

static void check_plan(const moraine_plan *p) {
    require(p->max_context && p->prefill && p->batch && p->spec);
    require(p->vram_driver + p->vram_dense + p->vram_work + p->vram_pool <= p->vram_limit);
    require(p->vram_bytes <= p->vram_total && p->vram_pool <= p->vram_limit && p->ram_bytes <= p->ram_limit);
    require(MR_MAX(p->experts_in_vram, MR_MAX(p->experts_in_ram, p->experts_on_disk)) <= p->experts);
    require(p->experts_in_vram + p->experts_in_ram + p->experts_on_disk >= p->experts);
    for (uint32_t i = 0; i < p->card_count; i++)
        require(p->cards[i]->layers && p->cards[i]->vram_bytes <= p->cards[i]->vram_total);
}

static void plan(const moraine_model *model, const uint64_t *v) {
    const moraine_options options = options_of(v);
    moraine_pc pc = {.size = sizeof pc, .ram = MR_MAX(v['r'] % MR_GIB, 1) * MR_MIB, .gpu_count = v['g'] % 4};
    for (uint32_t i = 0; i < pc.gpu_count; i++)
        pc.vram[i] = v[i ? 'u' : 'v'] % MR_GIB * MR_MIB;
    moraine_plan *made;
    moraine_error error = {0};
    if (accepted(moraine_plan_assess(model, &options, &pc, &made, &error), &error)) {
        check_plan(made);
        require(made->ram_bytes <= pc.ram);
    }
    moraine_plan_free(made);
}

/* Any shapes that are accepted can be computed. */
static void answer(const moraine_model *model, uint32_t tokens) {
    const moraine_options options = {.size = sizeof options,
                                     .devices = "cpu",
                                     .threads = 1,
                                     .no_cache = true,
                                     .max_context =
                                         MR_MIN(moraine_model_describe(model)->context_length, 16)};
    const moraine_request request = {.size = sizeof request,
                                     .prompt = (moraine_token[12]){1, 2, 255},
                                     .prompt_count = tokens,
                                     .max_new = 3};
    moraine_engine *engine;
    moraine_error error = {0};
    if (!accepted(moraine_engine_open(model, &options, &engine, &error), &error))
        return;
    const moraine_status status = moraine_generate(engine, &request, NULL, &error);
    require(accepted(status, &error) || status == MORAINE_ERROR_CONTEXT);
    moraine_engine_close(engine);
}

static void from_recipe(mr_text input) {
    recipe r;
    moraine_model *model;
    moraine_error error = {0};
    if (!recipe_follow(&r, input) ||
        !accepted(moraine_model_open(scratch_path(RECIPE_FOLDER), &model, &error), &error))
        return;
    const uint64_t *v = r.variables;
    const moraine_model_info *info = moraine_model_describe(model);
    if (!accepted(moraine_model_add_draft(model, NULL, &error), &error))
        require(!info->draft_path);
    if (!accepted(moraine_model_add_vision(model, NULL, &error), &error))
        require(!info->vision_path);
    const moraine_steering steering = {sizeof steering,
                                       (const char *[]){scratch_path(RECIPE_VECTOR)},
                                       NULL,
                                       1,
                                       (uint32_t)v['f'],
                                       (uint32_t)v['t'],
                                       v['j'],
                                       (uint32_t)v['o']};
    accepted(moraine_model_steer(model, &steering, &error), &error);
    plan(model, v);
    if (v['n'] % 13 && r.bytes < 2 * MR_MIB)
        answer(model, v['n'] % 13);
    moraine_model_close(model);
}

/* ---- Seeds ---- */

#define SIZES                                                                                                \
    "= W 32\n= L 2\n= X 32\n= Y 32\n= E 4\n= U 2\n= H 1\n= G 1\n= D 1\n= C 1\n= R 32\n= I 1\n= N 32\n= Z "   \
    "4\n= Q 1\n= B 8\n"
#define PC                                                                                                   \
    "= r 16000\n= v 8000\n= u 6000\n= g 1\n= c 0\n= p 0\n= b 0\n= s 0\n= k 0\n= w 0\n= e 0\n= l 0\n= m "     \
    "0\n= n 0\n= f 0\n= t 0\n= j 0\n= o 0\n"
#define KEYS                                                                                                 \
    "K ~embedding_length 4 W\nK ~context_length 4 4096\nK ~attention.layer_norm_rms_epsilon 6 1\nK "         \
    "~rope.freq_base 6 10000\n"                                                                              \
    "K ~attention.head_count 4 HG\nK ~attention.head_count_kv 5 G G\nK ~attention.key_length 4 256\nK "      \
    "~attention.value_length 4 256\n"                                                                        \
    "K ~rope.dimension_count 4 64\nK ~ssm.state_size 4 128\nK ~ssm.conv_kernel 4 4\nK ~ssm.group_count 4 "   \
    "C\n"                                                                                                    \
    "K ~ssm.time_step_rank 4 CD\nK ~ssm.inner_size 4 128CD\nK ~full_attention_interval 4 2\nK "              \
    "~rope.scaling.type 8 none\n"
#define EXPERT_KEYS                                                                                          \
    "K ~expert_count 4 E\nK ~expert_used_count 4 U\nK ~expert_feed_forward_length 4 X\nK "                   \
    "~expert_shared_feed_forward_length 4 Y\n"
#define MAIN_KEYS                                                                                            \
    "K general.architecture 8 qwen4exp\nK ~hyper_connection.count 4 4\nK ~hyper_connection.low_rank 4 R\nK " \
    "~attention.indexer.key_length 4 128\n"                                                                  \
    "K ~attention.indexer.head_count 4 I\nK ~attention.indexer.top_k 4 8\nK ~attention.compress_ratios 4 "   \
    "4\nK ~ple.conv_kernel 4 4\n"                                                                            \
    "K ~ple.ngram_size 4 3\nK ~ple.layers 4 [0\nK ~embedding_length_per_layer_input 4 N\nK "                 \
    "~ple.heads_per_ngram 4 1\nK ~ple.eos_token_id 4 256\n"                                                  \
    "K ~ple.layer_multipliers 10 3 5 7\nK ~ple.head_offsets 10 0 7\nK ~ple.head_vocab_sizes 10 7 5\n" KEYS   \
        EXPERT_KEYS
#define TRUNK "V Z\nK general.name 8 a\nK general.sampling.temp 6 1\nT token_embd.weight Q W 256+Z\n"
#define HC(name) "T " name "norm.weight 0 4W\nT " name "down.weight Q 4W R\nT " name "up.weight Q R 4W\n"
#define LAYER_HC                                                                                             \
    HC("blk.#.hc_attn_")                                                                                     \
    HC("blk.#.hc_ffn_") "T blk.#.hc_attn_inject.weight 0 4W 4\nT blk.#.hc_ffn_inject.weight 0 4W 4\n"
#define NORMS "T blk.#.attn_norm.weight 0 W\nT blk.#.post_attention_norm.weight 0 W\n"
#define DELTA                                                                                                \
    "@ 0 2 L\nT blk.#.attn_qkv.weight Q W 256C+128CD\nT blk.#.attn_gate.weight Q W 128CD\nT "                \
    "blk.#.ssm_alpha.weight 0 W CD\n"                                                                        \
    "T blk.#.ssm_beta.weight 0 W CD\nT blk.#.ssm_out.weight Q 128CD W\nT blk.#.ssm_conv1d.weight 0 4 "       \
    "256C+128CD\n"                                                                                           \
    "T blk.#.ssm_a 0 CD\nT blk.#.ssm_dt.bias 0 CD\nT blk.#.ssm_norm.weight 0 128\n"
#define ATTENTION                                                                                            \
    "T blk.#.attn_q.weight Q W 512HG\nT blk.#.attn_k.weight Q W 256G\nT blk.#.attn_v.weight Q W 256G\n"      \
    "T blk.#.attn_output.weight Q 256HG W\nT blk.#.attn_q_norm.weight 0 256\nT blk.#.attn_k_norm.weight 0 "  \
    "256\n"
#define INDEXER                                                                                              \
    "T blk.#.indexer.q_proj.weight Q W 128I\nT blk.#.indexer.k_proj.weight Q W 128\n"                        \
    "T blk.#.indexer.q_norm.weight 0 128\nT blk.#.indexer.k_norm.weight 0 128\n"
#define SHARED                                                                                               \
    "T blk.#.ffn_gate_inp.weight 0 W E\nT blk.#.ffn_gate_inp_shexp.weight 0 W\nT "                           \
    "blk.#.ffn_gate_shexp.weight Q W Y\n"                                                                    \
    "T blk.#.ffn_up_shexp.weight Q W Y\nT blk.#.ffn_down_shexp.weight Q Y W\nT blk.#.ffn_down_exps.weight "  \
    "B X W E\n"
#define EXPERTS SHARED "T blk.#.ffn_gate_exps.weight B W X E\nT blk.#.ffn_up_exps.weight B W X E\n"
#define DENSE "T blk.#.ffn_gate.weight Q W Y\nT blk.#.ffn_up.weight Q W Y\nT blk.#.ffn_down.weight Q Y W\n"
#define NGRAM                                                                                                \
    "T blk.0.ple_key.weight Q 2N 4W\nT blk.0.ple_value.weight Q 2N W\nT blk.0.ple_norm_key.weight 0 4W\n"    \
    "T blk.0.ple_norm_query.weight 0 4W\nT blk.0.ple_norm_conv.weight 0 4W\nT blk.0.ple_conv1d.weight 0 4 "  \
    "4W\n"
#define TABLE "T per_layer_token_embd.weight Q N 12\n"
#define MAIN                                                                                                 \
    "K ~block_count 4 L\n" MAIN_KEYS TRUNK HC("output_hc_") NGRAM "@ 0 1 L\n" LAYER_HC EXPERTS DELTA         \
                                                                  "@ 1 2 L\n" ATTENTION INDEXER "@ 0 1 1\n"
#define DRAFT(streams)                                                                                       \
    "K ~block_count 4 L+1\nK ~nextn_predict_layers 4 1\n@ L 1 L+1\nT blk.#.nextn.enorm.weight 0 W\n"         \
    "T blk.#.nextn.hnorm.weight 0 " streams "\nT blk.#.nextn.eh_proj.weight Q 2W W\n" ATTENTION
#define AFFINE(name, in, out) "T " name ".weight Q " in " " out "\nT " name ".bias 0 " out "\n"
#define NORM(name) "T " name ".weight 0 A\nT " name ".bias 0 A\n"
#define VISION                                                                                               \
    "= A 16\n= J 32\n= O 2\n= S 1\nF 4 clip.vision.\nK clip.projector_type 8 qwen3vl_merger\nK "             \
    "~projection_dim 4 W\nK ~patch_size 4 16\n"                                                              \
    "K ~spatial_merge_size 4 2\nK ~block_count 4 S\nK ~embedding_length 4 A\nK ~feed_forward_length 4 J\nK " \
    "~attention.head_count 4 2\n"                                                                            \
    "K ~image_size 4 16O\nK ~attention.layer_norm_epsilon 6 1\nT v.position_embd.weight 0 A OO\nT "          \
    "v.patch_embd.weight 1 16 16 3 A\n"                                                                      \
    "T v.patch_embd.weight.1 1 16 16 3 A\nT v.patch_embd.bias 0 A\n" NORM("v.post_ln")                       \
        AFFINE("mm.0", "4A", "4A") AFFINE("mm.2", "4A", "W") "@ 0 1 S\n" NORM("v.blk.#.ln1")                 \
            NORM("v.blk.#.ln2") AFFINE("v.blk.#.attn_qkv", "A", "3A") AFFINE("v.blk.#.attn_out", "A", "A")   \
                AFFINE("v.blk.#.ffn_up", "A", "J") AFFINE("v.blk.#.ffn_down", "J", "A")
#define VECTOR                                                                                               \
    "F 5\nK general.architecture 8 controlvector\nK controlvector.model_hint 8 qwen35\n@ 1 1 L\nT "          \
    "direction.# 0 W\n"
#define SHARD(number) "K split.no 2 " number "\nK split.count 2 2\n"
#define LARGE "= W 2560\n= L 4\n= X 768\n= E 512\n= U 10\n= B 21\n= v 2500\n= u 2000\n= r 4000\n"

static void add_any_bytes(fuzz_seeds *seeds) {
    mr_buffer file = {0};
    put_start(&file, 2, 3);
    put_key(&file, mr_text_of("general.alignment"), MR_GGUF_U32);
    put_number(&file, 32, 4);
    put_array(&file, mr_text_of("a"), MR_GGUF_STRING, 1);
    put_text(&file, mr_text_of("text"));
    put_key(&file, mr_text_of("b"), MR_GGUF_F64);
    put_number(&file, 0, 8);
    for (uint64_t i = 0; i < 2; i++) {
        put_text(&file, mr_text_of(i ? "x" : "y"));
        put_number(&file, 2, 4);
        put_number(&file, i ? 256 : 8, 8);
        put_number(&file, 1, 8);
        put_number(&file, i ? MR_IQ3_S : MR_F32, 4);
        put_number(&file, 32 * i, 8);
    }
    while (file.length < 448)
        put_number(&file, 0, 1);
    seeds_add(seeds, '0', mr_buffer_text(&file));
    mr_buffer_free(&file);
}

static void generate(fuzz_seeds *seeds) {
    static const char *const recipes[] = {
        SIZES PC "= n 9\nF 0 qwen4exp.\n" MAIN TABLE "F 3 qwen4exp.\n" MAIN_KEYS DRAFT("4W")
            HC("blk.#.nextn.hc_head_") LAYER_HC EXPERTS,
        SIZES PC LARGE "= g 2\nF 1 qwen4exp.\n" SHARD("0") MAIN "F 2\n" SHARD("1") TABLE "P 0 0\n",
        SIZES PC LARGE "= w 512\nF 0 qwen4exp.\n" MAIN TABLE VISION,
        SIZES PC "= n 2\n= v 0\nF 0 qwen35moe.\nK general.architecture 8 qwen35moe\nK ~block_count 4 L\n" KEYS
            EXPERT_KEYS TRUNK "T output_norm.weight 0 W\nT output.weight Q W 256+Z\n@ 0 1 L\n" NORMS SHARED
                 "T blk.#.ffn_gate_up_exps.weight B W 2X E\n" DELTA "@ 1 2 L\n" ATTENTION VISION,
        SIZES PC "= n 1\n= j 1\nF 0 qwen35.\nK general.architecture 8 qwen35\nK ~feed_forward_length 4 Y\nK "
                 "~attention.recurrent_layers 7 1 0 0\n" KEYS TRUNK
                 "T output_norm.weight 0 W\n@ 0 1 L+1\n" NORMS DENSE DELTA
                 "@ 1 2 L\n" ATTENTION DRAFT("W") "T blk.#.nextn.shared_head_norm.weight 0 W\n" VECTOR};
    for (size_t i = 0; i < MR_COUNT(recipes); i++)
        seeds_add(seeds, '1', mr_text_of(recipes[i]));
    add_any_bytes(seeds);
}

const fuzz_target gguf_target = {"gguf", {any_bytes, from_recipe}, generate, 300};
