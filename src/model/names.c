/* Reduces a file name to the words that identify its model, without quantisation, shard or kind of file. */
#include "model/names.h"

#include "base/numbers.h"

#define DIGITS "0123456789"

enum { HASH_DIGITS = 32, SHARD_DIGITS = 5 };

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

/* A dot is part of a version number only. */
static bool is_in_word(mr_text text, size_t at) {
    const char c = text.data[at];
    if (c == '.')
        return at > 0 && at + 1 < text.length && is_digit(text.data[at - 1]) && is_digit(text.data[at + 1]);
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (unsigned char)c >= 0x80;
}

typedef struct word {
    char text[64];
} word;

/* Takes the next word from `text`, in lower case. Empty at the end. */
static word next_word(mr_text *text) {
    word next = {0};
    size_t at = 0;
    while (at < text->length && !is_in_word(*text, at))
        at++;
    for (size_t length = 0; at < text->length && is_in_word(*text, at); at++) {
        const char c = text->data[at];
        if (length + 1 < sizeof next.text)
            next.text[length++] = (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c);
    }
    *text = mr_text_skip(*text, at);
    return next;
}

static bool is_among(const char *text, const char *const *list, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(text, list[i]) == 0)
            return true;
    return false;
}

/* The first word of a tensor type, such as "iq3" or "bf16". */
static bool starts_type(const char *text) {
    static const char *const families[] = {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};
    for (size_t i = 0; i < MR_COUNT(families); i++) {
        const size_t length = strlen(families[i]);
        if (strncmp(text, families[i], length) == 0 && text[length] &&
            !text[length + strspn(text + length, DIGITS)])
            return true;
    }
    return false;
}

static bool continues_type(const char *text) {
    static const char *const endings[] = {"0", "1", "k", "xxs", "xs", "s", "m", "l", "xl", "nl", "moe"};
    return is_among(text, endings, MR_COUNT(endings));
}

static bool is_method(const char *text) {
    static const char *const methods[] = {"ud", "gsq", "rco", "i1"};
    return is_among(text, methods, MR_COUNT(methods));
}

/* Words for the kind of a file, for its shard, and for a checkpoint's folder: the converter takes
 * general.name from that, so it may be a revision's hash. */
static bool is_filler(const char *text) {
    static const char *const fillers[] = {"gguf",  "ggml",   "mmproj", "vision",     "mtp",
                                          "draft", "shared", "model",  "checkpoint", "ckpt",
                                          "hf",    "of",     "imatrix"};
    const size_t length = strlen(text);
    return is_among(text, fillers, MR_COUNT(fillers)) ||
           (length == SHARD_DIGITS && strspn(text, DIGITS) == length) ||
           (length >= HASH_DIGITS && strspn(text, DIGITS "abcdef") == length);
}

/* Sets `*typed` if `text` names a tensor type. */
static mr_model_name read_name(mr_text text, bool *typed) {
    mr_model_name name = {0};
    size_t used = 0;
    bool in_type = false;
    for (word w = next_word(&text); w.text[0]; w = next_word(&text)) {
        in_type = starts_type(w.text) || (in_type && continues_type(w.text));
        *typed |= in_type;
        const size_t length = strlen(w.text);
        if (in_type || is_method(w.text) || is_filler(w.text) || used + length + 1 >= sizeof name.words)
            continue;
        memcpy(name.words + used, w.text, length);
        used += length;
        name.words[used++] = ' ';
    }
    return name;
}

mr_model_name mr_model_name_of(mr_text text) {
    return read_name(text, &(bool){false});
}

bool mr_is_quantisation_name(mr_text text) {
    bool typed = false;
    const mr_model_name name = read_name(text, &typed);
    return typed && !name.words[0];
}

mr_name_match mr_model_name_match(const mr_model_name *name, const mr_model_name *model) {
    if (!name->words[0] || !model->words[0])
        return MR_NAME_UNKNOWN;
    for (const char *at = model->words; *at; at += strcspn(at, " ") + 1)
        if (mr_text_starts(mr_text_of(at), mr_text_of(name->words)))
            return at == model->words ? MR_NAME_STARTS : MR_NAME_INSIDE;
    return MR_NAME_DIFFERS;
}
