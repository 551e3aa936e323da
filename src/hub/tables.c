/* Turns a table into a GGUF header. A table has "keys", "layouts" of names and shapes that layers share, and
 * "shards", whose "runs" each give a prefix, a layout and the types: see tests/tools/make_release_table.py.
 */
#include "hub/tables.h"

#include "base/numbers.h"
#include "format/gguf_shard.h"
#include "format/quant.h"
#include "json/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define EMBED(symbol, path)                                                                                  \
    __asm__(".pushsection .rodata\n" #symbol ":\n.incbin \"" MR_SOURCE_DIR "/" path                          \
            ".json\"\n.byte 0\n.popsection\n");                                                              \
    __attribute__((visibility("hidden"))) extern const char(symbol)[]

EMBED(mr_table_coder, "models/tables/releases/gsq-rco-coder-iq1_m");
EMBED(mr_table_q2_0, "models/tables/releases/gsq-rco-q2_0");
EMBED(mr_table_iq3_s, "models/tables/releases/gsq-rco-iq3_s");
EMBED(mr_table_iq4_xs, "models/tables/releases/unsloth-ud-iq4_xs");
EMBED(mr_table_q4_k_xl, "models/tables/releases/unsloth-ud-q4_k_xl");
EMBED(mr_table_mtp, "models/tables/releases/unsloth-mtp-shared-q4_k_m");
/* These two follow from the architectures, and not from the published files. */
EMBED(mr_table_qwen36, "models/tables/qwen3.6-35b-a3b-q8_0");
EMBED(mr_table_vision, "models/tables/mmproj-bf16");

static const struct {
    const char *release, *text;
} models[] = {{"coder-iq1_m", mr_table_coder},  {"q2_0", mr_table_q2_0},
              {"iq3_s", mr_table_iq3_s},        {"ud-iq4_xs", mr_table_iq4_xs},
              {"ud-q4_k_xl", mr_table_q4_k_xl}, {"qwen3.6-35b-a3b-q8_0", mr_table_qwen36}};

enum { ALIGNMENT = 32, MAX_TENSORS = 2048, FIRST_ADDED_TOKEN = 248044 };

typedef struct header {
    mr_buffer bytes;
    uint64_t keys, hidden_size;
    size_t count;
    mr_tensor tensors[MAX_TENSORS];
} header;

static json_object *item(json_object *list, size_t index) {
    return json_object_array_get_idx(list, index);
}

static void put(header *h, uint64_t value, size_t size) {
    mr_buffer_append(&h->bytes, (mr_text){(const char *)&value, size});
}

static void put_text(header *h, mr_text text) {
    put(h, text.length, 8);
    mr_buffer_append(&h->bytes, text);
}

/* ---- Keys ---- */

/* A table has only the vocabulary's size. This one has the bytes and the control tokens, and leaves the rest
 * unused. */
static void put_tokens(header *h, uint64_t count, bool types) {
    enum { ORDINARY = 1, CONTROL = 3, UNUSED = 5 };
    static const char *const added[] = {
        "<|endoftext|>",  "<|im_start|>",   "<|im_end|>",   [9] = "<|vision_start|>",
        "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>"};
    put(h, count, 8);
    for (uint64_t id = 0; id < count; id++) {
        const char *control = id - FIRST_ADDED_TOKEN < MR_COUNT(added) ? added[id - FIRST_ADDED_TOKEN] : NULL;
        const uint64_t code = id + (id < 94 ? 33 : id < 106 ? 67 : 68); /* GPT-2's alphabet for bytes */
        const char spelling[] = {(char)(code < 0x80 ? code : 0xc0 | code >> 6), (char)(0x80 | (code & 0x3f))};
        if (types)
            put(h, id < 256 ? ORDINARY : control ? CONTROL : UNUSED, 4);
        else
            put_text(h, id < 256 ? (mr_text){spelling, code < 0x80 ? 1 : 2} : mr_text_of(control));
    }
}

static void put_value(header *h, uint32_t type, json_object *value) {
    const float real = (float)json_object_get_double(value);
    if (type == MR_GGUF_STRING)
        put_text(h, mr_json_text(value));
    else if (json_object_is_type(value, json_type_double))
        mr_buffer_append(&h->bytes, (mr_text){(const char *)&real, sizeof real});
    else
        put(h, (uint64_t)json_object_get_int64(value), mr_gguf_type_bytes[type]);
}

/* The shards become one file, and a companion needs no vocabulary. */
static void put_key(header *h, json_object *key, bool is_model) {
    static const char *const kinds[] = {"u8",  "i8",   "u16", "i16", "u32", "i32",
                                        "f32", "bool", "str", "",    "u64", "i64"};
    const mr_text name = mr_json_text(item(key, 0));
    const char *kind = json_object_get_string(item(key, 1));
    json_object *value = item(key, 2);
    if (mr_text_starts(name, mr_text_of("split.")) ||
        (!is_model && mr_text_starts(name, mr_text_of("tokenizer."))))
        return;
    uint32_t type = 0;
    while (type + 1 < MR_COUNT(kinds) && !mr_text_is((mr_text){kind, strcspn(kind, "[")}, kinds[type]))
        type++;
    h->keys++;
    put_text(h, name);
    if (strchr(kind, '['))
        put(h, MR_GGUF_ARRAY, 4);
    put(h, type, 4);
    if (mr_text_is(name, "clip.vision.projection_dim")) {
        put(h, h->hidden_size, 4);
    } else if (mr_text_starts(name, mr_text_of("tokenizer.ggml.token"))) {
        put_tokens(h, json_object_get_uint64(value), type != MR_GGUF_STRING);
    } else if (strchr(kind, '[')) {
        put(h, mr_json_count(value), 8);
        for (size_t i = 0; i < mr_json_count(value); i++)
            put_value(h, type, item(value, i));
    } else {
        put_value(h, type, value);
    }
}

/* ---- Tensors ---- */

static uint64_t bytes_as(const mr_tensor *tensor, mr_type type) {
    return mr_type_bytes(type, tensor->dims[0] * tensor->dims[1] * tensor->dims[2] * tensor->dims[3]);
}

static mr_type type_named(mr_text name) {
    for (uint32_t id = 0; id < MR_TYPE_LIMIT; id++)
        if (mr_type_describe(id) && mr_text_is(name, mr_type_describe(id)->name))
            return (mr_type)id;
    return MR_F32;
}

/* A dimension of 0 is the model's hidden size. */
static void read_run(header *h, json_object *run, json_object *layouts) {
    json_object *layout = item(layouts, json_object_get_uint64(item(run, 1)));
    const char *types = json_object_get_string(item(run, 2));
    for (size_t i = 0; i < mr_json_count(layout) && h->count < MAX_TENSORS; i++) {
        json_object *dims = item(item(layout, i), 1);
        const mr_text type = {types, strcspn(types, " ")};
        types += type.length + (types[type.length] != 0);
        mr_tensor *tensor = &h->tensors[h->count++];
        *tensor = (mr_tensor){.type = type_named(type), .dims = {1, 1, 1, 1}};
        snprintf(tensor->name, sizeof tensor->name, "%s%s", json_object_get_string(item(run, 0)),
                 json_object_get_string(item(item(layout, i), 0)));
        for (size_t d = 0; d < mr_json_count(dims); d++) {
            const uint64_t size = json_object_get_uint64(item(dims, d));
            tensor->dims[d] = size ? size : h->hidden_size;
        }
        if (!strcmp(tensor->name, "token_embd.weight"))
            h->hidden_size = tensor->dims[0];
    }
}

static bool is_in_class(const mr_tensor *tensor, bool experts) {
    return (strstr(tensor->name, "_exps.") != NULL) == experts &&
           !strstr(tensor->name, "per_layer_token_embd");
}

/* Changes the types of the quantised routed experts, or dense matrices, so that their class takes `target`
 * bytes. Each tensor makes up for the error of those before it. */
static void scale(header *h, bool experts, uint64_t target) {
    static const mr_type types[] = {MR_IQ1_S,  MR_IQ2_XXS, MR_Q2_0, MR_IQ2_S, MR_IQ3_XXS, MR_IQ3_S,
                                    MR_IQ4_XS, MR_IQ4_NL,  MR_Q5_0, MR_Q6_K,  MR_Q8_0};
    double fixed = 0, quantised = 0, owed = 0;
    for (const mr_tensor *t = h->tensors; t < h->tensors + h->count; t++)
        if (is_in_class(t, experts))
            *(mr_type_describe(t->type)->block_values > 1 ? &quantised : &fixed) +=
                (double)bytes_as(t, t->type);
    mr_type gate = MR_Q8_0;
    for (mr_tensor *t = h->tensors; t < h->tensors + h->count; t++) {
        if (!is_in_class(t, experts) || mr_type_describe(t->type)->block_values == 1)
            continue;
        owed += (double)bytes_as(t, t->type) * ((double)target - fixed) / quantised;
        for (const mr_type *type = types; type < types + MR_COUNT(types); type++)
            if (t->dims[0] % mr_type_describe(*type)->block_values == 0 &&
                fabs(owed - (double)bytes_as(t, *type)) < fabs(owed - (double)bytes_as(t, t->type)))
                t->type = *type;
        if (strstr(t->name, "ffn_gate_"))
            gate = t->type;
        else if (strstr(t->name, "ffn_up_"))
            t->type = gate;
        owed -= (double)bytes_as(t, t->type);
    }
}

/* Returns the size of the file. */
static uint64_t put_tensors(header *h) {
    uint64_t offset = 0;
    for (const mr_tensor *t = h->tensors; t < h->tensors + h->count; t++) {
        put_text(h, mr_text_of(t->name));
        put(h, MR_TENSOR_RANK, 4);
        for (size_t d = 0; d < MR_TENSOR_RANK; d++)
            put(h, t->dims[d], 8);
        put(h, t->type, 4);
        put(h, offset, 8);
        offset += mr_round_up(bytes_as(t, t->type), ALIGNMENT);
    }
    return mr_round_up(h->bytes.length, ALIGNMENT) + offset;
}

/* `sizes` may be NULL, to keep the table's own. */
static moraine_status write_table(header *h, const char *text, const mr_release *sizes, const char *name,
                                  mr_stand_ins *stand_ins, mr_path *path, moraine_error *error) {
    json_object *table;
    MR_TRY(mr_json_parse(mr_text_of(text), "a tensor table", &table, error));
    json_object *shards = json_object_object_get(table, "shards"),
                *keys = json_object_object_get(table, "keys");
    h->count = h->keys = h->bytes.length = 0;
    for (size_t i = 0; i < mr_json_count(shards); i++) {
        json_object *runs = json_object_object_get(item(shards, i), "runs");
        for (size_t j = 0; j < mr_json_count(runs); j++)
            read_run(h, item(runs, j), json_object_object_get(table, "layouts"));
    }
    if (sizes)
        scale(h, true, sizes->expert_bytes);
    if (sizes && sizes->dense_bytes)
        scale(h, false, sizes->dense_bytes);
    mr_buffer_add(&h->bytes, "GGUF");
    put(h, 3, 4);
    put(h, h->count, 8);
    const size_t key_count_at = h->bytes.length;
    put(h, 0, 8);
    for (size_t i = 0; i < mr_json_count(keys); i++)
        put_key(h, item(keys, i), path == &stand_ins->model);
    json_object_put(table);
    const uint64_t size = put_tensors(h);
    if (h->bytes.failed)
        return mr_fail_memory(error, "a GGUF header");
    memcpy(h->bytes.data + key_count_at, &h->keys, sizeof h->keys);
    return mr_stand_in_write(stand_ins, name, mr_buffer_text(&h->bytes), size, path, error);
}

static double distance(const mr_release *a, const mr_release *b) {
    return fabs(log((double)a->expert_bytes / (double)b->expert_bytes)) +
           (a->dense_bytes ? 2 * fabs(log((double)a->dense_bytes / (double)b->dense_bytes)) : 0);
}

static moraine_status write_release(header *h, const mr_release *release, mr_stand_ins *stand_ins,
                                    bool *exact, moraine_error *error) {
    const mr_catalog builtin = mr_catalog_builtin();
    const mr_release *nearest = mr_catalog_find(&builtin, models[0].release);
    const char *text = models[0].text;
    for (size_t i = 1; i < MR_COUNT(models); i++) {
        const mr_release *other = mr_catalog_find(&builtin, models[i].release);
        if (distance(release, other) < distance(release, nearest))
            nearest = other, text = models[i].text;
    }
    const bool is_flash = text != mr_table_qwen36;
    *exact = is_flash && !strcmp(release->files[0].sha256, nearest->files[0].sha256);
    MR_TRY(write_table(h, text, *exact ? NULL : release, "model.gguf", stand_ins, &stand_ins->model, error));
    for (size_t i = 1; i < release->file_count; i++) {
        const char *name = mr_path_name(release->files[i].path);
        if (is_flash && !strncmp(name, "mtp-", 4))
            MR_TRY(write_table(h, mr_table_mtp, NULL, name, stand_ins, &stand_ins->mtp, error));
        else if (strstr(name, "mmproj"))
            MR_TRY(write_table(h, mr_table_vision, NULL, name, stand_ins, &stand_ins->vision, error));
    }
    return MORAINE_OK;
}

moraine_status mr_tables_write(const mr_release *release, mr_stand_ins *stand_ins, bool *exact,
                               moraine_error *error) {
    header *h = calloc(1, sizeof *h);
    if (!h)
        return mr_fail_memory(error, "a GGUF header");
    const moraine_status status = write_release(h, release, stand_ins, exact, error);
    mr_buffer_free(&h->bytes);
    free(h);
    return status;
}
