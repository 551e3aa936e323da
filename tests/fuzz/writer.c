/* Writing GGUF headers, keys and tensors. */
#include "writer.h"

void put_text(mr_buffer *out, mr_text text) {
    put_number(out, text.length, 8);
    mr_buffer_append(out, text);
}

void put_start(mr_buffer *out, uint64_t tensors, uint64_t keys) {
    mr_buffer_add(out, "GGUF");
    put_number(out, 3, 4);
    put_number(out, tensors, 8);
    put_number(out, keys, 8);
}

void put_key(mr_buffer *out, mr_text name, mr_gguf_type type) {
    put_text(out, name);
    put_number(out, type, 4);
}

void put_array(mr_buffer *out, mr_text name, mr_gguf_type type, uint64_t count) {
    put_key(out, name, MR_GGUF_ARRAY);
    put_number(out, type, 4);
    put_number(out, count, 8);
}

static size_t count_lines(mr_text text) {
    size_t count = 0;
    for (; text.length; count++)
        take_until(&text, '\n');
    return count;
}

void put_vocabulary(mr_buffer *out, mr_text tokens, mr_text merges) {
    put_key(out, mr_text_of("tokenizer.ggml.model"), MR_GGUF_STRING);
    put_text(out, mr_text_of("gpt2"));
    put_key(out, mr_text_of("tokenizer.ggml.pre"), MR_GGUF_STRING);
    put_text(out, mr_text_of("qwen35"));

    mr_buffer types = {0};
    put_array(out, mr_text_of("tokenizer.ggml.tokens"), MR_GGUF_STRING, 256 + count_lines(tokens));
    for (unsigned byte = 0, unprintable = 0; byte < 256; byte++) {
        const unsigned code =
            (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : 256 + unprintable++;
        const char pair[] = {(char)(0xc0 | code >> 6), (char)(0x80 | (code & 63))}, single = (char)code;
        put_text(out, code < 128 ? (mr_text){&single, 1} : (mr_text){pair, 2});
        put_number(&types, 1, 1);
    }
    while (tokens.length) {
        mr_text line = take_until(&tokens, '\n');
        put_number(&types, (uint8_t)(take_byte(&line) - '0'), 1);
        put_text(out, line);
    }
    put_array(out, mr_text_of("tokenizer.ggml.token_type"), MR_GGUF_I8, types.length);
    mr_buffer_append(out, mr_buffer_text(&types));
    mr_buffer_free(&types);

    put_array(out, mr_text_of("tokenizer.ggml.merges"), MR_GGUF_STRING, count_lines(merges));
    while (merges.length)
        put_text(out, take_until(&merges, '\n'));
}
