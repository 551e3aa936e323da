/* Opening a scene, logging its events, and cutting text into tokens. */
#include "scene.h"

#include "base/hash.h"
#include "chat/document.h"
#include "grammar/trie.h"

moraine_model *pico;
mr_vocab_trie *vocab;

int scene_set_up(void **state) {
    (void)state;
    return moraine_model_open(NULL, &pico, NULL) == MORAINE_OK &&
                   mr_vocab_trie_new(pico, &vocab, NULL) == MORAINE_OK
               ? 0
               : -1;
}

int scene_tear_down(void **state) {
    (void)state;
    mr_vocab_trie_free(vocab);
    moraine_model_close(pico);
    return 0;
}

json_object *loose_json(const char *text) {
    mr_buffer json = {0};
    for (; *text; text++)
        mr_buffer_append(&json, (mr_text){*text == '\'' ? "\"" : text, 1});
    json_object *value;
    assert_ok(mr_json_parse(mr_buffer_text(&json), "the test", &value, &error));
    mr_buffer_free(&json);
    return value;
}

mr_chat scene_client;
uint64_t scene_history_id;

static mr_chat chat_of(const mr_document *document) {
    mr_chat chat = *mr_document_chat(document);
    chat.answer_id = scene_client.answer_id;
    chat.session = scene_client.session;
    chat.cache_salt = scene_client.cache_salt;
    chat.no_cache = scene_client.no_cache;
    for (size_t i = 0; i < chat.message_count; i++)
        ((mr_message *)chat.messages)[i].answer_id = scene_history_id;
    return chat;
}

mr_prompt prompt_of(json_object *root, mr_token_memo *memo, bool keep_tools) {
    mr_document *document;
    mr_prompt prompt;
    assert_ok(mr_document_read(root, &document, &error));
    mr_chat chat = chat_of(document);
    chat.keep_tools = keep_tools;
    assert_ok(mr_prompt_make(pico, memo, &chat, &prompt, &error));
    mr_document_free(document);
    return prompt;
}

static void log_event(void *user, const mr_chat_event *event) {
    static const char *const marks[] = {"[R]", "[T]", "[C]", "[A]", "[END]", "[CUT]"};
    scene *s = user;
    bool ends_call = event->kind == MR_EVENT_CALL_END || event->kind == MR_EVENT_CALL_CUT;
    assert_int_equal(event->text.length == 0, ends_call);
    assert_int_equal(s->in_call, ends_call || event->kind == MR_EVENT_ARGUMENTS);
    s->calls += event->kind == MR_EVENT_CALL;
    if (event->kind >= MR_EVENT_CALL)
        assert_int_equal(event->call + 1, s->calls);
    for (mr_text rest = event->text; rest.length;) {
        int32_t code;
        rest = mr_text_skip(rest, mr_utf8_next(rest, &code));
        assert_in_range(code, 0, 0x10ffff);
    }
    if (!s->log.length || event->kind != s->last)
        mr_buffer_add(&s->log, marks[event->kind]);
    mr_buffer_append(&s->log, event->text);
    s->last = event->kind;
    s->in_call = event->kind == MR_EVENT_CALL || event->kind == MR_EVENT_ARGUMENTS;
}

moraine_status scene_open(scene *s, json_object *root, mr_rules rules, mr_token_memo *memo,
                          moraine_error *error) {
    *s = (scene){0};
    mr_turn_setup setup = {.vocab = vocab, .rules = rules, .memo = memo, .handler = log_event, .user = s};
    if (!root)
        return mr_turn_new(&setup, &s->turn, error);
    mr_document *document;
    MR_TRY(mr_document_read(root, &document, error));
    s->prompt = prompt_of(root, memo, true);
    const mr_chat chat = chat_of(document);
    setup.chat = &chat;
    setup.prompt = &s->prompt;
    setup.tokens = &s->prompt.tokens;
    moraine_status status = mr_turn_new(&setup, &s->turn, error);
    if (status != MORAINE_OK)
        mr_prompt_free(&s->prompt);
    mr_document_free(document);
    return status;
}

void scene_close(scene *s) {
    mr_turn_free(s->turn);
    mr_prompt_free(&s->prompt);
    mr_buffer_free(&s->log);
}

const char *scene_log(scene *s) {
    mr_buffer_append(&s->log, (mr_text){"", 1});
    s->log.length--;
    return s->log.data;
}

static void add_plain(moraine_tokens *tokens, mr_text text, uint64_t seed) {
    for (size_t size; text.length; text = mr_text_skip(text, size)) {
        size = seed == 0 ? text.length : seed == 1 ? 1 : 1 + mr_random_at(seed, tokens->count) % 9;
        size = size < text.length ? size : text.length;
        assert_ok(moraine_tokenize(pico, text.data, size, false, tokens, &error));
    }
}

static moraine_token added_token_at(const char *text) {
    char spelling[32] = "";
    const char *end = *text == '<' ? memchr(text, '>', strnlen(text, sizeof spelling - 1)) : NULL;
    return end ? moraine_token_find(pico, memcpy(spelling, text, (size_t)(end + 1 - text))) : -1;
}

moraine_tokens tokens_of(const char *text, uint64_t seed) {
    moraine_tokens tokens = {0};
    const char *plain = text;
    while (*text) {
        moraine_token added = added_token_at(text + (*text == '~'));
        if (added < 0) {
            text++;
            continue;
        }
        add_plain(&tokens, (mr_text){plain, (size_t)(text - plain)}, seed);
        if (*text == '~') {
            plain = text + 1;
            text += 2;
        } else {
            assert_ok(moraine_tokens_append(&tokens, &added, 1, &error));
            plain = text += mr_token_text(pico, added).length;
        }
    }
    add_plain(&tokens, mr_text_of(plain), seed);
    return tokens;
}

bool mask_has(const uint64_t *mask, moraine_token token) {
    return !mask || mask[token / 64] >> token % 64 & 1;
}
