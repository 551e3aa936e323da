/* Making GGUF files from a recipe. */
#include "recipe.h"

#include "base/os_shared.h"
#include "format/quant.h"
#include "support/scratch.h"
#include "writer.h"

#include <ctype.h>
#include <stdio.h>
#include <unistd.h>

enum { MOST_TENSORS = 1500, MOST_TOKENS = 2000, MOST_DECODED = 1 << 22, ALIGNMENT = 32 };

static const char *const names[] = {RECIPE_FOLDER "/a.gguf",
                                    RECIPE_FOLDER "/a-00001-of-00002.gguf",
                                    RECIPE_FOLDER "/a-00002-of-00002.gguf",
                                    RECIPE_FOLDER "/mtp-a.gguf",
                                    RECIPE_FOLDER "/mmproj-a.gguf",
                                    RECIPE_VECTOR,
                                    RECIPE_FOLDER "/mtp-b.gguf",
                                    RECIPE_FOLDER "/mmproj-b.gguf"};

typedef struct file {
    const char *name;
    mr_text prefix;
    mr_buffer keys, tensors;
    uint64_t key_count, tensor_count, data_bytes, patch_at, patch;
    uint64_t first, step, end; /* of # */
} file;

typedef struct cook {
    recipe *recipe;
    file file;
    uint64_t decoded; /* values that opening the model reads */
} cook;

static uint64_t take_number(const cook *c, mr_text *line) {
    uint64_t sum = 0;
    for (mr_text word = take_until(line, ' '); word.length;) {
        mr_text term = take_until(&word, '+');
        uint64_t product = !term.length || !isdigit((uint8_t)term.data[0]);
        while (term.length) {
            const uint8_t byte = take_byte(&term);
            product =
                isdigit(byte) ? 10 * product + (byte - '0') : product * c->recipe->variables[byte % 128];
        }
        sum += product;
    }
    return sum;
}

static void expand(mr_text name, char mark, mr_text replacement, mr_buffer *out) {
    for (size_t i = 0; i < name.length; i++)
        mr_buffer_append(out, name.data[i] == mark ? replacement : (mr_text){name.data + i, 1});
}

static void put_value(const cook *c, mr_gguf_type type, mr_text *line, mr_buffer *out) {
    if (type == MR_GGUF_STRING) {
        put_text(out, take_until(line, ' '));
        return;
    }
    uint64_t bits = take_number(c, line);
    if (type == MR_GGUF_F32)
        memcpy(&bits, &(float){(float)bits}, sizeof(float));
    put_number(out, bits, mr_gguf_type_bytes[type]);
}

static void add_key(cook *c, mr_text line) {
    file *f = &c->file;
    mr_buffer name = {0}, values = {0};
    expand(take_until(&line, ' '), '~', f->prefix, &name);
    const mr_gguf_type type = take_number(c, &line) % MR_GGUF_TYPES;
    const bool listed = mr_text_starts(line, mr_text_of("["));
    size_t count = 0;
    for (line = mr_text_skip(line, listed); line.length; count++)
        put_value(c, type, &line, &values);
    if (listed || count != 1)
        put_array(&f->keys, mr_buffer_text(&name), type, count);
    else
        put_key(&f->keys, mr_buffer_text(&name), type);
    mr_buffer_append(&f->keys, mr_buffer_text(&values));
    f->key_count++;
    mr_buffer_free(&name);
    mr_buffer_free(&values);
}

static void add_vocabulary(cook *c, uint64_t more) {
    static const char *const added[] = {"3<|im_end|>\n", "3<|vision_start|>\n", "3<|image_pad|>\n",
                                        "3<|vision_end|>\n"};
    mr_buffer tokens = {0};
    for (size_t i = 0; i < MR_MIN(more, MOST_TOKENS); i++)
        mr_buffer_add(&tokens, i < MR_COUNT(added) ? added[i] : "5\n");
    put_vocabulary(&c->file.keys, mr_buffer_text(&tokens), mr_text_of(""));
    c->file.key_count += VOCABULARY_KEYS;
    mr_buffer_free(&tokens);
}

static void add_tensor(cook *c, mr_text line, uint64_t index) {
    static const char *const decoded[] = {"norm", "conv", "position", "patch", "bias", "ln", "direction"};
    file *f = &c->file;
    char digits[24];
    snprintf(digits, sizeof digits, "%u", (unsigned)index);
    mr_buffer name = {0}, sizes = {0};
    expand(take_until(&line, ' '), '#', mr_text_of(digits), &name);
    const uint32_t type = (uint32_t)take_number(c, &line);
    uint64_t values = 1;
    while (line.length) {
        const uint64_t size = take_number(c, &line);
        put_number(&sizes, size, 8);
        values = __builtin_mul_overflow(values, size, &values) ? 0 : values;
    }
    put_text(&f->tensors, mr_buffer_text(&name));
    put_number(&f->tensors, sizes.length / 8, 4);
    mr_buffer_append(&f->tensors, mr_buffer_text(&sizes));
    put_number(&f->tensors, type, 4);
    put_number(&f->tensors, f->data_bytes, 8);
    f->tensor_count++;
    if (mr_type_describe(type) && values < 64 * MR_GIB) { /* a larger one lies outside the file */
        f->data_bytes += mr_round_up(mr_type_bytes((mr_type)type, values), ALIGNMENT);
        for (size_t i = 0; i < MR_COUNT(decoded); i++)
            c->decoded += mr_text_find(mr_buffer_text(&name), decoded[i]) ? values : 0;
    }
    mr_buffer_free(&name);
    mr_buffer_free(&sizes);
}

static void finish_file(cook *c) {
    file *f = &c->file;
    mr_buffer header = {0};
    put_start(&header, f->tensor_count, f->key_count);
    mr_buffer_append(&header, mr_buffer_text(&f->keys));
    mr_buffer_append(&header, mr_buffer_text(&f->tensors));
    if (f->patch_at)
        header.data[f->patch_at % header.length] = (char)f->patch;
    const uint64_t size = mr_round_up(header.length, ALIGNMENT) + MR_MIN(f->data_bytes, 256 * MR_GIB);
    if (f->name) {
        require(!truncate(write_file(f->name, mr_buffer_text(&header)), (off_t)size));
        c->recipe->bytes += size;
    }
    mr_buffer_free(&header);
    mr_buffer_free(&f->keys);
    mr_buffer_free(&f->tensors);
}

static void follow_line(cook *c, mr_text line) {
    file *f = &c->file;
    mr_text verb = take_until(&line, ' '), name;
    switch (take_byte(&verb)) {
    case '=':
        name = take_until(&line, ' ');
        c->recipe->variables[take_byte(&name) % 128] = take_number(c, &line);
        break;
    case 'F':
        finish_file(c);
        *f = (file){.name = names[take_number(c, &line) % MR_COUNT(names)], .end = 1};
        f->prefix = line;
        break;
    case 'K':
        add_key(c, line);
        break;
    case 'V':
        add_vocabulary(c, take_number(c, &line));
        break;
    case '@':
        f->first = take_number(c, &line);
        f->step = take_number(c, &line);
        f->end = take_number(c, &line);
        break;
    case 'T':
        for (uint64_t i = f->first; i < f->end && f->tensor_count < MOST_TENSORS; i += MR_MAX(f->step, 1))
            add_tensor(c, line, i);
        break;
    case 'P':
        f->patch_at = take_number(c, &line);
        f->patch = take_number(c, &line);
        break;
    default:
        break;
    }
}

bool recipe_follow(recipe *r, mr_text lines) {
    *r = (recipe){0};
    require_ok(mr_folder_create_private(scratch_path(RECIPE_FOLDER), &error));
    for (size_t i = 0; i < MR_COUNT(names); i++)
        remove(scratch_path(names[i]));
    cook c = {.recipe = r};
    while (lines.length)
        follow_line(&c, take_until(&lines, '\n'));
    finish_file(&c);
    return c.decoded <= MOST_DECODED;
}
