/* What the fuzz targets share. */
#include "fuzz.h"

#include "support/scratch.h"

#include <stdio.h>

const fuzz_target *const fuzz_targets[] = {&gguf_target,    &tokenizer_target, &request_target,
                                           &answer_target,  &schema_target,    &cache_target,
                                           &records_target, &config_target,    NULL};

static mr_text running;

/* ---- Seeds: one on each line, with %XX for any byte. Lines that start with # are comments. ---- */

void seeds_add(fuzz_seeds *seeds, char entry, mr_text rest) {
    seeds->items = realloc(seeds->items, (seeds->count + 1) * sizeof *seeds->items);
    require(seeds->items);
    mr_buffer *seed = &seeds->items[seeds->count++];
    *seed = (mr_buffer){0};
    put_number(seed, (uint8_t)entry, 1);
    mr_buffer_append(seed, rest);
}

static void add_line(fuzz_seeds *seeds, mr_text line) {
    seeds_add(seeds, (char)take_byte(&line), (mr_text){0});
    while (line.length) {
        uint8_t byte = take_byte(&line);
        if (byte == '%') {
            char digits[3] = {(char)take_byte(&line)}, *end;
            digits[1] = (char)take_byte(&line);
            byte = (uint8_t)strtoul(digits, &end, 16);
            require(end == digits + 2);
        }
        put_number(&seeds->items[seeds->count - 1], byte, 1);
    }
}

fuzz_seeds seeds_of(const fuzz_target *target) {
    char path[sizeof MR_SOURCE_DIR + 64];
    snprintf(path, sizeof path, "%s/tests/fuzz/seeds/%s.txt", MR_SOURCE_DIR, target->name);
    mr_buffer file = {0};
    read_file(path, &file);
    fuzz_seeds seeds = {0};
    for (mr_text rest = mr_buffer_text(&file); rest.length;) {
        mr_text line = take_until(&rest, '\n');
        if (line.length && line.data[0] != '#')
            add_line(&seeds, line);
    }
    mr_buffer_free(&file);
    if (target->generate)
        target->generate(&seeds);
    require(seeds.count);
    return seeds;
}

void seeds_free(fuzz_seeds *seeds) {
    for (size_t i = 0; i < seeds->count; i++)
        mr_buffer_free(&seeds->items[i]);
    free(seeds->items);
}

/* ---- Running ---- */

void fuzz_run(const fuzz_target *target, mr_text input) {
    size_t count = 1;
    while (target->entries[count])
        count++;
    char *copy = exact_copy(input);
    running = input = (mr_text){copy, input.length};
    const uint8_t entry = (uint8_t)(take_byte(&input) - '0');
    target->entries[entry % count](input);
    running = (mr_text){0};
    free(copy);
}

void fuzz_fail(const char *file, int line, const char *cause) {
    fprintf(stderr, "%s:%d: failed: %s\nThe input: ", file, line, cause);
    while (running.length) {
        const uint8_t byte = take_byte(&running);
        fprintf(stderr, byte < ' ' || byte > '~' || byte == '%' ? "%%%02x" : "%c", byte);
    }
    fputc('\n', stderr);
    abort();
}

bool accepted(moraine_status status, moraine_error *error) {
    require(status == MORAINE_OK || (error->status == status && error->message[0]));
    *error = (moraine_error){0};
    return status == MORAINE_OK;
}

/* ---- Bytes and files ---- */

uint8_t take_byte(mr_text *input) {
    if (!input->length)
        return 0;
    *input = mr_text_skip(*input, 1);
    return (uint8_t)input->data[-1];
}

mr_text take_until(mr_text *input, char separator) {
    const char *end = memchr(input->data, separator, input->length);
    const mr_text field = {input->data, end ? (size_t)(end - input->data) : input->length};
    *input = mr_text_skip(*input, field.length + (end != NULL));
    return field;
}

void *exact_copy(mr_text text) {
    void *copy = malloc(text.length ? text.length : 1);
    require(copy);
    return text.length ? memcpy(copy, text.data, text.length) : copy;
}

char *string_of(mr_text text) {
    char *string = calloc(text.length + 1, 1);
    require(string);
    return text.length ? memcpy(string, text.data, text.length) : string;
}

bool is_utf8(mr_text text) {
    int32_t code = 0;
    while (text.length && code >= 0)
        text = mr_text_skip(text, mr_utf8_next(text, &code));
    return code >= 0;
}

const char *write_file(const char *name, mr_text bytes) {
    const char *path = scratch_path(name);
    remove(path);
    FILE *file = fopen(path, "wb");
    require(file && (!bytes.length || fwrite(bytes.data, bytes.length, 1, file) == 1) && !fclose(file));
    return path;
}

void read_file(const char *path, mr_buffer *bytes) {
    FILE *file = fopen(path, "rb");
    require(file);
    char piece[4096];
    for (size_t size; (size = fread(piece, 1, sizeof piece, file)) > 0;)
        mr_buffer_append(bytes, (mr_text){piece, size});
    fclose(file);
}

void put_number(mr_buffer *out, uint64_t value, size_t bytes) {
    mr_buffer_append(out, (mr_text){(const char *)&value, bytes});
}

const moraine_model *pico(void) {
    static moraine_model *model;
    if (!model) {
        require_ok(moraine_model_open(NULL, &model, &error));
        require_ok(moraine_model_add_draft(model, NULL, &error));
        require_ok(moraine_model_add_vision(model, NULL, &error));
    }
    return model;
}
